"""Convert an attack run's settings to and from config.yaml."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from sparsegan.attacks import Attack
from sparsegan.config import AttackSettings, HardenSettings, WandbConfig
from sparsegan.config.parser import is_plain_value, to_plain_value
from sparsegan.criteria import Criterion, Misclassification
from sparsegan.utils.errors import ConfigError

PYTHON_OBJECT = "a Python object"  # stored instead of the spec of a model, dataset or transform


def parse_settings(config: Mapping[str, Any]) -> AttackSettings:
    """Return the settings in an attack run's config.yaml."""
    names = {field.name for field in fields(AttackSettings)} - {"wandb"}
    options = {name: value for name, value in config.items() if name in names}
    return AttackSettings(**options, wandb=WandbConfig(**config["wandb"]))


def _serialize_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_serialize_value, value))
    if isinstance(value, dict):
        return {str(key): _serialize_value(item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    return f"{getattr(value, '__module__', '')}:{getattr(value, '__name__', type(value).__name__)}"


def _get_class_path(cls: type, package: str) -> str:
    """Return the `file.py:Name` of a class, or its import path. A built-in one is in `package`."""
    module = package if cls.__module__.startswith("sparsegan.") else cls.__module__
    return str(vars(cls).get("spec", f"{module}.{cls.__name__}"))


def serialize_attack(attack: Attack) -> dict[str, Any]:
    """Return the `class_path` and `init_args` that describe `attack` in a config file."""
    arguments = {x.name: _serialize_value(getattr(attack, x.name)) for x in fields(attack)}
    if arguments.get("hidden") is False and not arguments.get("distortion"):
        # These stay unset, so that adding a map to the config makes the attack imperceptible.
        arguments |= {"hidden": None, "eps": None if attack.eps == 255 else attack.eps}
    return {
        "class_path": _get_class_path(type(attack), "sparsegan.attacks"),
        "init_args": arguments,
    }


def serialize_criterion(criterion: Criterion) -> dict[str, Any]:
    """Return its `class_path` and `init_args`. Raise if those would not identify `criterion`."""
    cls = type(criterion)
    arguments = {x.name: to_plain_value(getattr(criterion, x.name)) for x in fields(cls) if x.init}
    for name in inspect.signature(cls).parameters:
        if name not in arguments or not is_plain_value(arguments[name]):
            raise ConfigError(
                f"A run stores the option {name} of {cls.__name__}, so it must be a dataclass "
                "field that holds a number, a string, None, or a list or dict of those."
            )
    return {"class_path": _get_class_path(cls, "sparsegan.criteria"), "init_args": arguments}


def build_config(
    settings: AttackSettings | HardenSettings,
    attack: Attack,
    trainer: dict[str, Any],
    criterion: Criterion | None = None,
) -> dict[str, Any]:
    if not isinstance(settings.transform, str | None):
        settings = replace(settings, transform=PYTHON_OBJECT)
    components = {"attack": serialize_attack(attack)}
    if isinstance(settings, AttackSettings):
        components["criterion"] = serialize_criterion(criterion or Misclassification())
    return {**asdict(settings), "out": None, **components, "trainer": trainer}
