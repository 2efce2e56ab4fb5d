"""Parse the commands that have a config file, class options and a Trainer."""

import inspect
import json
import logging
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args, get_type_hints

import yaml
from jsonargparse import get_loader, set_dumper, set_loader
from pytorch_lightning import Trainer

from sparsegan.api.components import ClassSpec, get_base_class, resolve_class
from sparsegan.config.commands import COMMANDS, DEFAULT_COMPONENTS, build_parser
from sparsegan.config.parser import (
    Parser,
    build_settings,
    find_config,
    load_yaml_if_type,
    merge_requirements,
    reject_unknown_option,
)
from sparsegan.utils.errors import ConfigError, reraise_as_user_error
from sparsegan.utils.files import read_text

log = logging.getLogger("sparsegan")


@dataclass
class JobArguments:
    settings: Any
    components: dict[str, ClassSpec]  # by option, such as "attack"
    trainer: dict[str, Any]  # only the options that differ from the Trainer's defaults

    def to_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of the command's API function."""
        keywords = asdict(self.settings) | self.components
        return {**keywords, "trainer": self.trainer, "distributed": True}


def parse_job_arguments(command: str, arguments: list[str]) -> JobArguments:
    settings_class, options = COMMANDS[command].settings, COMMANDS[command].components
    assert settings_class
    parser = _build_job_parser(command)
    arguments = _merge_require_options(_resolve_config_paths(arguments))
    for option in options:
        arguments = _normalize_class_options(arguments, option, parser)
    try:
        config = yaml.safe_load(parser.dump(parser.parse_args(arguments), "yaml", skip_unset=False))
    except ConfigError:
        _reject_misspelled_class_option(arguments, options, parser)
        raise
    types = {**get_type_hints(settings_class), **dict.fromkeys((*options, "trainer"), dict)}
    for name, annotation in types.items():
        is_optional = annotation is Any or type(None) in get_args(annotation)
        if name in config and config[name] is None and not is_optional:
            raise ConfigError(f"The config key `{name}` is empty. Set a value, or remove the key.")
    defaults = parser.get_defaults()["trainer"]
    return JobArguments(
        build_settings(settings_class, {x.name: config[x.name] for x in fields(settings_class)}),
        {option: config[option] for option in options},
        {name: value for name, value in config["trainer"].items() if value != defaults.get(name)},
    )


def _build_job_parser(command: str) -> Parser:
    options = COMMANDS[command].components

    def load_config(text: str) -> Any:
        """Load YAML, and resolve its class names."""
        config = get_loader("yaml")(text.removeprefix("\ufeff"))
        for option in options if isinstance(config, dict) else ():
            spec = config.get(option)
            if isinstance(spec, str):
                config[option] = resolve_class(option, spec)
            elif isinstance(spec, dict) and isinstance(spec.get("class_path"), str):
                spec["class_path"] = resolve_class(option, spec["class_path"])["class_path"]
        return config

    set_loader(command, load_config, exceptions=(yaml.YAMLError,))
    set_dumper(command, lambda config: yaml.safe_dump(config, sort_keys=False))
    parser = build_parser(command)
    parser.parser_mode = command
    for option in options:
        default = resolve_class(option, DEFAULT_COMPONENTS[option])
        parser.add_subclass_arguments(
            get_base_class(option), option, default=default, as_group=False
        )
    parser.add_class_arguments(Trainer, "trainer", as_group=False, instantiate=False)
    return parser


def _resolve_config_paths(arguments: list[str]) -> list[str]:
    """Rewrite each `--config` option as one token, with the path of the file."""
    resolved = []
    tokens = iter(arguments)
    for token in tokens:
        name, _, value = token.partition("=")
        if name == "--config" and (value := value or next(tokens, "")):
            token = f"--config={find_config(value)}"
        resolved.append(token)
    return resolved


def _merge_require_options(arguments: list[str]) -> list[str]:
    """Replace the `--require` options by one, with their conditions and those of every config.

    jsonargparse keeps only the last value, which would drop a gate.

    >>> _merge_require_options(["--require", "a>1", "--limit", "2", "--require=[b<2, c<3]"])
    ['--limit', '2', '--require=["a>1", "b<2", "c<3"]']
    """
    remaining, values = [], []
    tokens = iter(arguments)
    for token in tokens:
        name, separator, value = token.partition("=")
        if len(name) >= len("--req") and "--require+".startswith(name):
            if not separator and not (value := next(tokens, "")):
                raise ConfigError("--require expects a condition, got none.")
            values.append(value or [value])  # an empty condition is rejected later
            continue
        if name == "--config" and value:
            config = load_yaml_if_type(read_text(Path(value)), dict) or {}
            values += [config["require"]] if config.get("require") else []
        remaining.append(token)
    if values:
        remaining.append(f"--require={json.dumps(merge_requirements(values), ensure_ascii=False)}")
    return remaining


def _normalize_class_options(arguments: list[str], option: str, parser: Parser) -> list[str]:
    """Resolve the class names of `--OPTION`, and move all `--OPTION.X` to the end.

    jsonargparse discards a class's options when the class changes, and a discarded `eps` would
    change the results. For the same reason, a new class inherits the options of earlier configs.
    """
    flag, remaining, class_options = f"--{option}", list[str](), list[str]()
    tokens = iter(arguments)
    for token in tokens:
        name, separator, value = token.partition("=")
        if name.partition(".")[0] != flag or not (separator or (value := next(tokens, ""))):
            remaining.append(token)
        elif name == f"{flag}.help":
            remaining += [name, resolve_class(option, value)["class_path"]]
        elif name != flag:
            class_options.append(f"{name}={value}")
        elif value.startswith("{"):
            remaining += [name, value]
        else:
            spec = resolve_class(option, value)
            if configs := [x for x in remaining if x.startswith("--config=")]:
                spec = _merge_init_args(parser.parse_args(configs)[option].as_dict(), spec)
            remaining += [name, json.dumps(spec)]
    return remaining + class_options


def _reject_misspelled_class_option(
    arguments: list[str], options: tuple[str, ...], parser: Parser
) -> None:
    """Raise ConfigError with a suggestion if a `--OPTION.X` is not a parameter of the class."""
    for option in options:
        class_options = [x for x in arguments if x.startswith(f"--{option}.")]
        config = parser.parse_args([x for x in arguments if x not in class_options])
        known_names = [f"--{option}.{name}" for name in _get_parameters(config[option].as_dict())]
        for name in (
            token.partition("=")[0].replace(".init_args.", ".") for token in class_options
        ):
            if name.count(".") == 1 and name.rstrip("+") not in known_names:
                reject_unknown_option(name, known_names, f"See --{option}.help NAME.")


def _get_parameters(spec: ClassSpec) -> dict[str, inspect.Parameter]:
    with reraise_as_user_error(f"Cannot import {spec['class_path']}"):
        return dict(inspect.signature(resolve_name(spec["class_path"])).parameters)


def _merge_init_args(earlier: ClassSpec, later: ClassSpec) -> ClassSpec:
    """Return `later` with the `init_args` of `earlier` that differ from their defaults."""
    earlier_parameters, later_parameters = _get_parameters(earlier), _get_parameters(later)
    inherited = {}
    for name, value in earlier.get("init_args", {}).items():
        if name in earlier_parameters and value == earlier_parameters[name].default:
            continue
        if name in later_parameters:
            inherited[name] = value
        else:
            log.warning("The config's %s does not apply to %s.", name, later["class_path"])
    return {**later, "init_args": inherited | later.get("init_args", {})}
