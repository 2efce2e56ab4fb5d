"""Resolve the module, the batch size and the evaluation attack of a hardening run."""

from copy import copy

import torch

from sparsegan.attacks import Attack
from sparsegan.attacks.sizes import get_default_sizes, select_reported_sizes
from sparsegan.config import HardenSettings, parse_sizes
from sparsegan.engine.problem.units import Units
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.jobs.harden_data import is_augmentation_invariant
from sparsegan.models import Classifier
from sparsegan.models.onnx import OnnxModel
from sparsegan.training import AdversarialTraining
from sparsegan.training.loader_defaults import (
    BASE_BATCH_SIZE,
    choose_cuda_batch_size,
    measure_activation_bytes,
)
from sparsegan.utils.errors import ConfigError, ModelSetupError


def configure_evaluation_attack(
    attack: Attack, settings: HardenSettings, shape: torch.Size
) -> Attack:
    """Return a copy of `attack` with the run's seed and reported sizes."""
    attack, pixels = copy(attack), settings.pixels
    unit_count = Units(attack.unit, shape).total
    if not 1 <= pixels <= unit_count / 2:
        raise ConfigError(f"--pixels must be in [1, {unit_count // 2}], got {pixels}.")
    smaller_sizes = [size for size in get_default_sizes(unit_count) if size < pixels]
    attack.at = parse_sizes(settings.at or attack.at or [*smaller_sizes, pixels])
    attack.at = select_reported_sizes(attack.at, attack.get_tested_sizes())
    if not attack.at:
        raise ConfigError(f"{type(attack).__name__} tests no size. Set another --attack.")
    attack.seed += settings.seed
    return attack


def build_module(
    task: EvaluationTask, settings: HardenSettings, attack: Attack, fast: bool
) -> AdversarialTraining:
    """Return the training module. `shift` and `flip` are inferred from the model if None."""
    _make_trainable(task.model)
    shift, flip = settings.shift, settings.flip
    if shift is None:
        shift = max(min(task.shape[1:]) // 16, 1)
        shift = shift if is_augmentation_invariant(task, shift, False) else 0
    module = AdversarialTraining(
        task.model,
        pixels=settings.pixels,
        lr=settings.lr,
        tradeoff=settings.tradeoff,
        attack_steps=settings.attack_steps,
        shift=shift,
        flip=is_augmentation_invariant(task, 0, True) if flip is None else flip,
        eps=attack.eps,
        unit=attack.unit,
        fast=fast,
        pixel_factor=settings.pixel_factor,
        noise_pixels=settings.noise_pixels,
        balance_classes=False,  # the DataModule balances the batches
        check_budget=settings.check_budget,
    )
    module.seed = settings.seed
    return module


def choose_default_batch_size(task: EvaluationTask, attack_steps: int, images_per_rank: int) -> int:
    if task.device.type != "cuda":
        return BASE_BATCH_SIZE
    graph_bytes = measure_activation_bytes(task.model, task.first_image.to(task.device))
    return choose_cuda_batch_size(
        task.shape[1:].numel(),
        images_per_rank,
        (2 if attack_steps == 1 else 3) * graph_bytes,
        torch.cuda.get_device_properties(task.device).total_memory,
    )


def _make_trainable(model: Classifier) -> None:
    """Unfreeze a model whose parameters are all frozen. A partly frozen model is unchanged."""
    parameters = [x for x in model.parameters() if x.is_floating_point()]
    is_quantized = any("quantized" in type(module).__module__ for module in model.modules())
    if not parameters or is_quantized or isinstance(model.net, OnnxModel):
        raise ModelSetupError(
            "The model has no trainable torch parameters. Instead of an ONNX, frozen or quantized "
            "model, set --model to the torch model that it was exported from."
        )
    if not any(parameter.requires_grad for parameter in parameters):
        for parameter in parameters:
            parameter.requires_grad_()
