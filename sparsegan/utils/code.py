"""Hash the user's source code that an object reaches, ignoring comments, layout and file paths."""

import ast
import hashlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from sparsegan.utils.errors import is_library_file

type _Members = list[tuple[str, Any]]  # pairs of a name, or "" if there is none, and a value

_HASH_SCHEME = f"source-{sys.version_info.major}.{sys.version_info.minor}"
_SCALARS = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (list, dict, set, frozenset)
_MUTATING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "popitem",
                     "remove", "discard", "clear", "move_to_end"}  # fmt: skip
_STATELESS_METHODS = {"__init__", "__post_init__", "__eq__", "__hash__", "__repr__"}
# Each function is parsed once, so that a later edit of its file does not change its hash.
_definitions: WeakKeyDictionary[FunctionType, list[ast.AST]] = WeakKeyDictionary()


def hash_code(root: Any) -> str | None:
    """Return `SCHEME:HASH` of the user's functions that `root` reaches, and of their constants.

    Variables that those functions modify, such as counters and caches, are excluded. So is library
    code, which an upgrade changes. The result is None if there is nothing to hash.
    """
    members = list(_iter_reachable([("", root)], {}, set()))
    functions = (value for _, value in members if _is_user_function(value))
    state_names = {name for function in functions for name in _iter_mutated_names(function)}
    state = {id(x): x for name, x in members if name in state_names and isinstance(x, _CONTAINERS)}
    tokens: list[object] = []
    for _, value in _iter_reachable([("", root)], dict(state), state_names):
        if isinstance(value, _SCALARS):
            tokens.append(value)
        elif isinstance(value, _CONTAINERS) and id(value) not in state:
            tokens.append(len(value))
        elif _is_user_function(value):
            tokens.append(_format_source(value))
    digest = hashlib.sha256(repr(tokens).encode()).hexdigest()[:16]
    return f"{_HASH_SCHEME}:{digest}" if tokens else None


def is_same_code(first: str | None, second: str | None) -> bool:
    """Return False only if both hashes are known, have the same scheme, and differ."""
    is_comparable = first and second and first.rpartition(":")[0] == second.rpartition(":")[0]
    return first == second or not is_comparable


def list_referenced_objects(function: Any) -> list[Any]:
    """Return the objects that a callable uses. Stored weight hashes depend on their order."""
    if isinstance(function, FunctionType | MethodType | partial):
        return [value for _, value in _list_references(function)]
    return list(getattr(function, "__dict__", {}).values())


def _is_user_function(value: Any) -> bool:
    if not isinstance(value, FunctionType):
        return False
    file = value.__code__.co_filename
    if file.startswith("<"):  # generated, as a dataclass's methods are, or interactive
        file = value.__globals__.get("__file__") or file
    return not is_library_file(file)


@lru_cache(16)
def _index_definitions(source: str) -> defaultdict[tuple[str, int], list[ast.AST]]:
    """Return the functions in `source`, without docstrings, by name and first line number."""
    index = defaultdict[tuple[str, int], list[ast.AST]](list)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            index["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef):
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
            index[node.name, min([node.lineno, *(x.lineno for x in node.decorator_list)])].append(
                node
            )
    return index


def _find_definitions(function: FunctionType) -> list[ast.AST]:
    """Return the function's AST node: none without source, several if lambdas share its line."""
    if function not in _definitions:
        _definitions[function], code = [], function.__code__
        with suppress(OSError, SyntaxError):
            index = _index_definitions("".join(inspect.findsource(function)[0]))
            _definitions[function] = index[code.co_name, code.co_firstlineno]
    return _definitions[function]


def _iter_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants in the order of evaluation."""
    for node in nodes:
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp):
            children.sort(key=lambda child: not isinstance(child, ast.comprehension))
        yield from _iter_nodes(children)


def _list_code_objects(code: CodeType) -> list[CodeType]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(descendant for child in nested for descendant in _list_code_objects(child))]


def _list_names(function: FunctionType) -> list[str]:
    """Return the names of the globals and attributes that the function uses."""
    return [name for code in _list_code_objects(function.__code__) for name in code.co_names]


def _format_source(function: FunctionType) -> str:
    """Return the normalized source. Without source, the compiled code is an opaque substitute."""
    if len(definitions := _find_definitions(function)) == 1:
        return ast.unparse(definitions[0])
    codes = _list_code_objects(function.__code__)
    constants = [x for code in codes for x in code.co_consts if not isinstance(x, CodeType)]
    ordered = [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in constants]
    return repr(([code.co_code for code in codes], _list_names(function), ordered))


def _iter_mutated_names(function: FunctionType) -> Iterator[str]:
    """Yield the variables and attributes that the function modifies. Without source, any may be."""
    if function.__name__ in _STATELESS_METHODS:
        return
    if not (definitions := _find_definitions(function)):
        code = function.__code__
        yield from (*_list_names(function), *code.co_freevars, *code.co_varnames)
    for node in _iter_nodes(definitions):
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                yield from names
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield name
            case ast.Subscript(target, ctx=ast.Store() | ast.Del()):
                yield from _list_path_names(target)
            case ast.Attribute(target, method) if method in _MUTATING_METHODS:
                yield from _list_path_names(target)


def _list_path_names(node: ast.expr) -> list[str]:
    """Return `["a", "b"]` for `a.b[key]`."""
    if isinstance(node, ast.Attribute):
        return [*_list_path_names(node.value), node.attr]
    if isinstance(node, ast.Subscript | ast.Call):
        return _list_path_names(node.func if isinstance(node, ast.Call) else node.value)
    return [node.id] if isinstance(node, ast.Name) else []


def _list_references(function: FunctionType | MethodType | partial[Any]) -> _Members:
    """Return a callable's bound arguments, or its globals, closure variables and defaults."""
    if isinstance(function, partial):
        return [*(("", x) for x in (function.func, *function.args)), *function.keywords.items()]
    if isinstance(function, MethodType):
        return [("", function.__self__), ("", function.__func__)]
    code, names = function.__code__, _list_names(function)
    nodes = list(_iter_nodes(_find_definitions(function)))
    # `names` includes attributes, and the AST includes locals. Globals are in both.
    variables = [node.id for node in nodes if isinstance(node, ast.Name)] if nodes else names
    global_names = function.__globals__.keys() & set(names) - {*code.co_varnames, *code.co_cellvars}
    values = {name: function.__globals__[name] for name in variables if name in global_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            values[name] = cell.cell_contents
    rebound = [x.names for x in nodes if isinstance(x, ast.Global | ast.Nonlocal)]
    excluded = {"__file__", "__name__"}.union(*rebound)
    members = [(name, value) for name, value in values.items() if name not in excluded]
    for module in values.values():
        file = isinstance(module, ModuleType) and vars(module).get("__file__")
        if file and not is_library_file(file):
            members += [(x, vars(module)[x]) for x in dict.fromkeys(names) if x in vars(module)]
    defaults = function.__defaults__ or ()
    members += zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    return [*members, *(function.__kwdefaults__ or {}).items()]


def _list_class_members(cls: type) -> _Members:
    """Return the methods and public constants of `cls` and of the bases that the user defined."""
    members: _Members = []
    for base in reversed(cls.__mro__):
        namespace = {k: v for k, v in vars(base).items() if k not in ("spec", "__annotate_func__")}
        methods = {name for name, value in namespace.items() if _is_user_function(_unwrap(value))}
        if methods or (members and base is cls):
            members += [(x, namespace[x]) for x in sorted(namespace) if x in methods or x[0] != "_"]
    return members


def _unwrap(member: Any) -> Any:
    """Return the function inside a descriptor, or under a library's decorator such as no_grad."""
    if isinstance(member, staticmethod | classmethod):
        return _unwrap(member.__func__)
    if isinstance(member, property):
        return _unwrap(member.fget)
    is_wrapper = isinstance(member, FunctionType) and not _is_user_function(member)
    return _unwrap(member.__wrapped__) if is_wrapper and "__wrapped__" in vars(member) else member


def _list_members(value: Any) -> _Members:
    """Return the objects that `value` refers to directly."""
    if isinstance(value, (tuple, *_CONTAINERS)):
        items = value.items() if isinstance(value, dict) else value
        is_unordered = isinstance(value, set | frozenset)
        return [("", item) for item in (sorted(items, key=repr) if is_unordered else items)]
    if isinstance(value, partial | MethodType) or _is_user_function(value):
        return _list_references(value)
    if isinstance(value, type):
        return _list_class_members(value)
    is_user_object = bool(_list_class_members(type(value)))
    if not (is_user_object or isinstance(value, nn.Module)):
        return []
    attributes = getattr(value, "__dict__", {})
    members: _Members = [("", type(value))]
    for name, attribute in sorted(attributes.items()):
        if name != "training" and name[0] != "_" and (is_user_object or callable(attribute)):
            members.append((name, attribute))
    if isinstance(value, nn.Module):
        hooks = [attributes.get(name, {}) for name in ("_forward_pre_hooks", "_forward_hooks")]
        members += [("", x) for x in (*value.children(), *hooks[0].values(), *hooks[1].values())]
    return members


def _iter_reachable(
    members: _Members, visited: dict[int, Any], state_names: set[str]
) -> Iterator[tuple[str, Any]]:
    """Yield `members` and theirs, depth first, except the non-callables in `state_names`."""
    for name, member in members:
        value = _unwrap(member)
        if isinstance(value, ModuleType) or (name in state_names and not callable(value)):
            continue
        yield name, value
        if not isinstance(value, _SCALARS) and id(value) not in visited:
            if not isinstance(value, tuple):  # whether equal tuples are one object varies
                visited[id(value)] = value
            yield from _iter_reachable(_list_members(value), visited, state_names)
