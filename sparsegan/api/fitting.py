"""`sparsegan.harden` and `sparsegan.train`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from sparsegan.api.components import (
    build_attack,
    build_component,
    build_trainer_options,
    exit_unless_rank_zero,
)
from sparsegan.api.inputs import DataLike, build_job_settings, convert_to_dataset
from sparsegan.api.options import HardenKeywords, TrainKeywords
from sparsegan.api.results import Hardening, Training
from sparsegan.attacks import Attack
from sparsegan.config import HardenSettings, TrainSettings
from sparsegan.config.parser import is_plain_value, to_plain_value
from sparsegan.jobs.harden import HardenJob
from sparsegan.jobs.train import TrainingJob
from sparsegan.models.specs import copy_module
from sparsegan.reporting.hardening import write_hardening_report
from sparsegan.runs.settings import build_config
from sparsegan.training import TrainingModule
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.progress import suppress_lightning_messages


def harden(
    model: nn.Module | str | Path,
    data: DataLike,
    attack: Attack | str | Mapping[str, Any] | None = None,
    *,
    trainer: Mapping[str, Any] | None = None,
    distributed: bool = False,
    command: str = "sparsegan.harden",
    **options: Unpack[HardenKeywords],
) -> Hardening:
    """Fine-tune a model against sparse attacks, and evaluate it before and after.

    Args:
        model: A module from float images `(N, C, H, W)` in [0, 1] to scores `(N, classes)`, or a
            spec. A copy is trained; pass `weights=result.weights` to `evaluate` to use it.
        data: Labelled training data, in any form that `evaluate` accepts.
        attack: The attack that evaluates both models, as in `evaluate`.
        trainer: Keyword arguments of Lightning's Trainer, such as `{"max_steps": 500}`.
        distributed: As in `evaluate`.
        command: Stored in the metadata of the weights, as their provenance.
        **options: The fields of `sparsegan.config.HardenSettings`, such as `pixels=10` or
            `out="runs/hard"`. W&B is disabled unless `wandb` is passed.

    Returns:
        The summary, with the path of the hardened weights.
    """
    if not isinstance(model, nn.Module | str | Path):
        raise ConfigError(f"model: expected a module or a spec, got {type(model).__name__}.")
    settings = build_job_settings(HardenSettings, options, model=model, data=data)
    dataset, attack = convert_to_dataset(data, settings), build_attack(attack)
    module = copy_module(model) if isinstance(model, nn.Module) else None
    trainer_options, stored_trainer = build_trainer_options(trainer, distributed, module)
    with suppress_lightning_messages():
        summary = HardenJob(
            settings,
            attack,
            build_config(settings, attack, stored_trainer),
            trainer_options,
            command,
            write_hardening_report,
            model=module,
            dataset=dataset,
        ).run()
    return Hardening(exit_unless_rank_zero(summary))


def train(
    model: TrainingModule | str | Mapping[str, Any],
    data: DataLike,
    *,
    trainer: Mapping[str, Any] | None = None,
    distributed: bool = False,
    command: str = "sparsegan.train",
    **options: Unpack[TrainKeywords],
) -> Training:
    """Train a distortion map or a classifier, and export its weights.

    Args:
        model: A `DistortionGAN` or an `ImageClassifier`, its name, or a mapping with `class_path`
            and `init_args`. A new module with its hyperparameters is trained.
        data: Training data, in any form that `evaluate` accepts.
        trainer: Keyword arguments of Lightning's Trainer, such as `{"max_epochs": 30}`.
        distributed: As in `evaluate`.
        command: Stored in the metadata of the weights, as their provenance.
        **options: The fields of `sparsegan.config.TrainSettings`, such as `batch_size=64` or
            `out="runs/map"`. W&B is disabled unless `wandb` is passed.

    Returns:
        The held-out metrics, with the path of the weights.
    """
    settings = build_job_settings(TrainSettings, options, data=data)
    dataset = convert_to_dataset(data, settings)
    if isinstance(model, TrainingModule):
        module, spec = model, _serialize_module(model)
    else:
        module, spec = build_component("model", model)
    trainer_options, stored_trainer = build_trainer_options(trainer, distributed)
    config = {**asdict(settings), "model": spec, "trainer": stored_trainer}
    with suppress_lightning_messages():
        job = TrainingJob(module, settings, config, trainer_options, command, dataset=dataset)
        return Training(exit_unless_rank_zero(job.run()))


def _serialize_module(module: TrainingModule) -> dict[str, Any]:
    package = type(module).__module__
    package = "sparsegan.training" if package.startswith("sparsegan.") else package
    hyperparameters = to_plain_value(module.hparams)
    return {
        "class_path": f"{package}.{type(module).__name__}",
        "init_args": {name: x for name, x in hyperparameters.items() if is_plain_value(x)},
    }
