"""Interpret TorchScript in Python, so that torch function modes see its operations."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsegan.engine.fast_paths.operations import Model, Operation, call_model_code

_Values = dict[int, Any]  # by their unique number in the graph


def _run_traced_convolution(*args: Any) -> Any:
    *conv2d_args, is_transposed, _, groups = args[:9]
    if is_transposed or conv2d_args[1].ndim != 4:
        return call_model_code(torch.ops.aten.convolution, *args[:9])
    return call_model_code(torch.ops.aten.conv2d.default, *conv2d_args, groups)


def _append_item(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


_PYTHON_OPERATIONS: dict[str, Operation] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::ListUnpack": lambda items: items,
    "prim::TupleUnpack": lambda items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::NumToTensor": torch.tensor,
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::append": _append_item,
    "aten::len.t": len,
    "aten::list.t": list,
    "aten::add.t": operator.add,
    "aten::slice.t": lambda items, *bounds: items[slice(*bounds)],
    "aten::warn": lambda *_: None,
    "aten::_convolution": _run_traced_convolution,
}


def _resolve_operation(node: Any) -> Operation:
    kind = node.kind()
    if kind in _PYTHON_OPERATIONS:
        return _PYTHON_OPERATIONS[kind]
    if kind == "prim::Constant":
        return partial(lambda value: value, call_model_code(node.output().toIValue))
    if kind == "prim::GetAttr":
        return operator.attrgetter(node.s("name"))
    name, _, signature = node.schema().partition("(")
    if name in _PYTHON_OPERATIONS:
        return _PYTHON_OPERATIONS[name]
    lookup = operator.attrgetter(name.replace("::", ".") + ("" if "." in name else ".default"))
    keyword_signature = signature.split(") ->")[0].partition("*,")[2]
    keywords = re.findall(r" (\w+)(?:=[^,]*)?(?:,|$)", keyword_signature)

    def call_operation(*args: Any) -> Any:
        # The lookup is deferred because most branches of a graph never run.
        function, positional_count = call_model_code(lookup, torch.ops), len(args) - len(keywords)
        kwargs = dict(zip(keywords, args[positional_count:], strict=True))
        return call_model_code(function, *args[:positional_count], **kwargs)

    return call_operation


def _compile_node(node: Any) -> Callable[[_Values], None]:
    """Return a function that reads the node's inputs from the values, and adds its outputs."""
    inputs, outputs = ([v.unique() for v in side] for side in (node.inputs(), node.outputs()))
    kind, blocks = node.kind(), [_Block(block) for block in node.blocks()]
    if blocks and kind not in ("prim::If", "prim::Loop"):
        raise NotImplementedError(f"The TorchScript node {kind} is not supported.")
    operation = None if blocks else _resolve_operation(node)

    def run_node(values: _Values) -> None:
        args = [values[number] for number in inputs]
        if operation:
            result = call_model_code(operation, *args)
            results = [result] if len(outputs) == 1 and not kind.endswith("Unpack") else result
        elif kind == "prim::If":
            results = blocks[0 if args[0] else 1](values)
        else:
            (max_iterations, condition, *results), iteration = args, 0
            while condition and iteration < max_iterations:
                condition, *results = blocks[0](values, iteration, *results)
                iteration += 1
        values.update(zip(outputs, results or (), strict=False))

    return run_node


class _Block:
    def __init__(self, block: Any) -> None:
        self.inputs = [value.unique() for value in block.inputs()]
        self.outputs = [value.unique() for value in block.outputs()]
        self.nodes = [_compile_node(node) for node in block.nodes()]

    def __call__(self, values: _Values, *args: Any) -> list[Any]:
        values.update(zip(self.inputs, args, strict=True))
        for run_node in self.nodes:
            run_node(values)
        return [values[number] for number in self.outputs]


def find_script_modules(model: Model) -> list[torch.jit.ScriptModule]:
    """Return the outermost TorchScript modules of `model`."""
    if isinstance(model, torch.jit.ScriptModule):
        return [model]
    children = model.children() if isinstance(model, nn.Module) else ()
    return [script for child in children for script in find_script_modules(child)]


def create_interpreted_model(model: Model) -> Model:
    """Return a function that runs `model` with its TorchScript modules interpreted.

    Raises:
        NotImplementedError: Here or in the first call, if a graph has an unsupported construct.
    """

    def run_graph(graph: _Block, script: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or 1 + len(args) != len(graph.inputs):
            raise NotImplementedError("Keyword and default arguments are not supported.")
        return graph({}, script, *args)[0]

    forwards = [
        (
            script,
            partial(run_graph, _Block(call_model_code(getattr, script, "inlined_graph")), script),
        )
        for script in find_script_modules(model)
    ]

    def run_model(images: Tensor) -> Any:
        with ExitStack() as stack:
            for script, forward in forwards:
                stack.enter_context(_override_instance_forward(script, forward))
            return call_model_code(model, images)

    return run_model


@contextmanager
def _override_instance_forward(script: nn.Module, forward: Operation) -> Iterator[None]:
    """Write to the instance dictionary, because a ScriptModule rejects `setattr`."""
    attributes = vars(script)
    original = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        if original is not None:
            attributes["forward"] = original
