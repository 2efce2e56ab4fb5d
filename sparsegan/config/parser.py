"""The argument parser of all commands, which also validates the Python API's options."""

import argparse
import re
import shlex
import textwrap
from collections.abc import Container, Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter

from sparsegan.utils.errors import ConfigError, UserError
from sparsegan.utils.files import RESOURCE_DIRECTORY, read_text

_MAX_MESSAGE_LENGTH = 600
_PREFIX_HINT = "Some options need a prefix, as in --attack.budget or --trainer.max_steps."
_HINTS = {  # by a pattern of jsonargparse's message
    r'key "(mean|std)"': "Write the list as [0.485,0.456,0.406].",
    r'key "eps"': "eps is an integer in 8-bit intensity steps: 8, not 8/255.",
    r"is not accepted": "See --help, and --attack.help NAME or --model.help NAME.",
}


class _HelpFormatter(DefaultHelpFormatter):
    """Omits type signatures, and keeps the line breaks of the description."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        invocation = super()._format_action_invocation(action)
        is_boolean = "{true,false" in invocation
        has_choices = "{" in invocation and not is_boolean
        if len(invocation) <= 20 or has_choices or not action.option_strings:
            return invocation
        metavar = " BOOL" if is_boolean else "" if action.nargs == "?" else " X"
        return action.option_strings[0] + metavar

    def _expand_help(self, action: argparse.Action) -> str:
        if action.option_strings == ["--print_config"]:
            return "Print the complete configuration, and exit."
        is_scalar = isinstance(action.default, str | int | float)
        suffix = f" [{action.default}]" if is_scalar and action.default != argparse.SUPPRESS else ""
        return (action.help or "").replace("%%", "%") + suffix

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "".join(indent + line for line in text.splitlines(keepends=True))


class Parser(ArgumentParser):
    """Raises ConfigError with a one-line message instead of exiting."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"formatter_class": _HelpFormatter, **options})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        cause: BaseException | None = ex
        while cause and not isinstance(cause, UserError):
            cause = cause.__cause__ or cause.__context__
        if cause:
            raise cause
        text = " ".join(message.split())[:_MAX_MESSAGE_LENGTH].rstrip(".")
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, text)), "")
        raise ConfigError(f"{text}. {hint}".strip())

    def abbreviate_help(self, names: Container[str]) -> None:
        """Replace the descriptions of the options `names` by a list of their names."""
        actions = [action for action in self._actions if action.dest in names]
        for action in actions:
            action.help = argparse.SUPPRESS
        options = ", ".join(action.option_strings[0] for action in actions)
        listing = textwrap.fill(f"--help_all also describes {options}.", 100)
        self.epilog = f"{listing}\n{self.epilog}"

    def validate_option_names(self, arguments: list[str], prefixes: tuple[str, ...] = ()) -> None:
        """Raise ConfigError for an unknown option, unless it starts with one of `prefixes`."""
        known_names = [name for action in self._actions for name in action.option_strings]
        for name in (argument.partition("=")[0] for argument in arguments):
            is_known = any(known_name.startswith(name) for known_name in known_names)
            if name.startswith("--") and not is_known and not name.startswith(prefixes):
                _reject_criterion_option(name)
                reject_unknown_option(name, known_names, f"See --help. {_PREFIX_HINT}")


def _reject_criterion_option(name: str) -> None:
    """Explain an unknown option that only `attack` and `evaluate` have."""
    if name.lstrip("-").partition(".")[0] in ("criterion", "annotations"):
        raise ConfigError(
            f"This command supports only classifiers, and has no option {name}. Other tasks need "
            "`sparsegan attack` or `sparsegan.evaluate`."
        )


def reject_unknown_option(name: str, known_names: Iterable[str], hint: str = "") -> NoReturn:
    """Raise ConfigError with the most similar of `known_names`, or with `hint` if none is."""
    group, _, key = name.rpartition(".")
    siblings = [x.rpartition(".")[2] for x in known_names if x.rpartition(".")[0] == group]
    if matches := get_close_matches(key, siblings, 1, 0.8):
        hint = f"Did you mean {name.removesuffix(key)}{matches[0]}?"
    raise ConfigError(f"Unknown option {name}. {hint}".strip())


def to_plain_value(value: Any) -> Any:
    """Convert paths to strings, and tuples, ranges and 1-D arrays to lists, recursively."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {key: to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | range):
        return [to_plain_value(item) for item in value]
    return value.tolist() if getattr(value, "ndim", None) in (0, 1) else value


def is_plain_value(value: Any) -> bool:
    """Return whether YAML can store `value`."""
    if isinstance(value, list | dict):
        return all(map(is_plain_value, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


@cache
def _build_settings_parser(settings_class: type) -> Parser:
    parser = Parser()
    parser.add_class_arguments(settings_class, as_group=False)
    return parser


def build_settings[Settings](
    settings_class: type[Settings], options: Mapping[str, Any]
) -> Settings:
    """Validate the names and types of `options`. Nested keys may be dotted, as in `wandb.mode`."""
    dataclass_type: Any = settings_class
    names = [entry.name for entry in fields(dataclass_type)]
    for name in options:
        if str(name).partition(".")[0] not in names:
            _reject_criterion_option(str(name))
            reject_unknown_option(str(name), names)
    plain_options = to_plain_value(options)
    objects = {}
    if not isinstance(options.get("transform"), str | Path | None):  # jsonargparse would copy it
        objects["transform"] = options["transform"]
        del plain_options["transform"]
    for name, value in plain_options.items():
        if not is_plain_value(value):
            raise ConfigError(
                f"{name}: expected a plain value, got {type(options[name]).__name__}."
            )
    parser = _build_settings_parser(dataclass_type)
    values = parser.instantiate(parser.parse_object(plain_options))
    return settings_class(**{name: values[name] for name in names} | objects)


def load_yaml_if_type(text: str, expected_type: type) -> Any:
    """Return None unless `text` is YAML of `expected_type`. The parser reports invalid input."""
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return None
    return value if isinstance(value, expected_type) else None


def merge_requirements(values: Iterable[Any]) -> list[str] | None:
    """Concatenate the values of several `require` options. "null" discards the earlier ones.

    >>> merge_requirements(["a>1", "null", "[b<2, c<3]", None, ["d>4"]])
    ['b<2', 'c<3', 'd>4']
    """
    conditions: list[Any] = []
    for value in filter(None, values):
        if value == "null":
            conditions = []
        elif isinstance(value, list):
            conditions += value
        else:
            conditions += load_yaml_if_type(str(value), list) or [value]
    return list(map(str, conditions)) or None


def find_config(name: str | Path) -> Path:
    """Return the path `name` if it is a file, else the packaged config of that name."""
    candidates = Path(name), RESOURCE_DIRECTORY / name, RESOURCE_DIRECTORY / "configs" / name
    path = next((path for path in candidates if path.is_file()), candidates[0])
    if not read_text(path).strip():
        raise ConfigError(f"{path} is empty.")
    return path


def split_command(line: str) -> list[str]:
    r"""Split `line` at whitespace outside quotes. Backslashes are kept, for Windows paths.

    >>> split_command(r'verify --data "my data" --model C:\nets\a.onnx')
    ['verify', '--data', 'my data', '--model', 'C:\\nets\\a.onnx']
    """
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.escape = lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise ConfigError(f"Cannot parse the command {line!r}: {error}.") from error
