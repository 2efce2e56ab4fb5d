"""Build attacks, criteria, training modules and Trainer options from names and plain values."""

import inspect
import json
from collections.abc import Mapping
from contextlib import nullcontext
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import yaml
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from sparsegan.attacks import Attack
from sparsegan.config.commands import DEFAULT_COMPONENTS
from sparsegan.config.parser import Parser, is_plain_value, reject_unknown_option, to_plain_value
from sparsegan.criteria import Criterion, Misclassification
from sparsegan.engine.runtime.model_state import get_model_device
from sparsegan.models.specs import Model, as_classifier
from sparsegan.utils.errors import ConfigError, reraise_as_user_error
from sparsegan.utils.usercode import import_object

type ClassSpec = dict[str, Any]  # `class_path`, and optionally `init_args`

# For each option that selects a class: the package that exports the classes, and their base.
_BASE_CLASSES = {
    "attack": "sparsegan.attacks:Attack",
    "criterion": "sparsegan.criteria:Criterion",
    "model": "sparsegan.training:TrainingModule",
}


def get_base_class(option: str) -> type:
    return resolve_name(_BASE_CLASSES[option])


def resolve_class(option: str, name: str) -> ClassSpec:
    """Resolve a class name in any letter case, an import path, or `file.py:name`."""
    base, package = get_base_class(option), _BASE_CLASSES[option].partition(":")[0]
    if ":" in name:
        user_object = import_object(name)
        if inspect.isclass(user_object) and issubclass(user_object, base):
            user_object.spec = name  # type: ignore[attr-defined]  # config.yaml stores it
            return {"class_path": f"{user_object.__module__}.{user_object.__name__}"}
        if base is not Attack:
            raise ConfigError(f"{option}: expected a subclass of {base.__name__}, got {name}.")
        return {"class_path": "sparsegan.attacks.External", "init_args": {"function": name}}
    if "." in name:
        return {"class_path": name}
    class_names = {
        class_name.lower(): class_name
        for class_name, value in inspect.getmembers(import_module(package), inspect.isclass)
        if issubclass(value, base) and value is not base
    }
    if class_name := class_names.get(name.lower().replace("-", "").replace("_", "")):
        return {"class_path": f"{package}.{class_name}"}
    raise ConfigError(f"{option}: expected one of {', '.join(class_names.values())}, got {name!r}.")


def build_component(option: str, value: str | Mapping[str, Any] | None) -> tuple[Any, ClassSpec]:
    """Instantiate a name, or a mapping as in config.yaml. Also return the complete spec."""
    base = get_base_class(option)
    if isinstance(value, str | None):
        value = {"class_path": value or DEFAULT_COMPONENTS[option]}
    if not isinstance(value, Mapping) or not isinstance(value.get("class_path"), str):
        raise ConfigError(
            f"{option}: expected a name or an instance such as {DEFAULT_COMPONENTS[option]}(), "
            f"got {value!r:.80}."
        )
    spec = resolve_class(option, value["class_path"])
    spec["init_args"] = spec.get("init_args", {}) | to_plain_value(value.get("init_args") or {})
    parser = Parser()
    parser.add_subclass_arguments(base, option, as_group=False)
    config = parser.parse_object({option: spec})
    is_builtin = spec["class_path"].startswith("sparsegan.")
    with nullcontext() if is_builtin else reraise_as_user_error(f"Cannot create the {option}"):
        component = parser.instantiate(config)[option]
    return component, yaml.safe_load(parser.dump(config, "yaml", skip_unset=False))[option]


def build_attack(attack: Attack | str | Mapping[str, Any] | None) -> Attack:
    return attack if isinstance(attack, Attack) else build_component("attack", attack)[0]


def build_criterion(criterion: Criterion | str | Mapping[str, Any] | None) -> Criterion:
    if isinstance(criterion, Criterion):
        return criterion
    return Misclassification() if criterion is None else build_component("criterion", criterion)[0]


def build_trainer_options(
    options: Mapping[str, Any] | None, distributed: bool, model: Model | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the Trainer's keyword arguments, and the plain ones that config.yaml stores.

    Unless `distributed`, the default is one process, on the device of `model`.
    """
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"trainer: expected a dict of options, got {type(options).__name__}.")
    values = to_plain_value(options or {})
    objects = {name: value for name, value in values.items() if not is_plain_value(value)}
    parameters = set(inspect.signature(Trainer).parameters)
    names = dict.fromkeys(name.partition(".")[0].rstrip("+") for name in values)
    for name in names.keys() - parameters:
        reject_unknown_option(f"trainer.{name}", (f"trainer.{known}" for known in parameters))
    stored = {name: value for name, value in values.items() if name not in objects}
    instantiated = {}
    if plain_names := [name for name in names if name not in objects]:
        parser = Parser()
        parser.add_class_arguments(
            Trainer, as_group=False, skip={*parameters.difference(plain_names)}
        )
        config = parser.parse_args(
            [
                f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
                for name, value in stored.items()
            ]
        )
        with reraise_as_user_error("Invalid trainer options"):
            instantiated = vars(parser.instantiate(config))
    stored |= {name: value for name, value in instantiated.items() if is_plain_value(value)}
    defaults = {} if distributed else _get_single_process_options(model, "accelerator" in names)
    return defaults | instantiated | objects, stored


def _get_single_process_options(model: Model | None, has_accelerator: bool) -> dict[str, Any]:
    """LightningEnvironment makes the Trainer ignore Slurm, also inside a task of srun."""
    options: dict[str, Any] = {"devices": 1, "plugins": [LightningEnvironment()]}
    if model is not None and not has_accelerator:
        device = get_model_device(as_classifier(model))
        options["accelerator"] = device.type if device else "cpu"
        options["devices"] = [device.index] if device and device.type == "cuda" else 1
    return options


def exit_unless_rank_zero[Output](output: Output | None) -> Output:
    """Return a job's output on rank 0. Other ranks have none, and exit with status 0."""
    if output is None:
        raise SystemExit(0)
    return output
