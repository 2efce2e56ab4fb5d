"""Run the attack of adversarial training on a model, sharing passes with the training loss."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsegan.engine.fast_paths.precision import has_fast_bfloat16
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.engine.surrogates import TRUE_GRADIENT, Surrogate
from sparsegan.training import perturbation
from sparsegan.training.batches import BatchValidator
from sparsegan.utils.errors import ConfigError, ModelError


class AttackOutput(NamedTuple):
    clean_logits: Tensor  # (N, classes), with an autograd graph
    adversarial_logits: Tensor  # (N, classes), with an autograd graph
    labels: Tensor  # (N,), validated


@dataclass(eq=False)
class TrainingAttack:
    """Images are on the 0-255 scale. `AdversarialTraining` documents the options."""

    model: nn.Module
    validator: BatchValidator
    pixels: int
    pixel_factor: int
    step_count: int
    eps: int
    unit: str
    allow_fast: bool

    def __post_init__(self) -> None:
        self._is_fast = None if self.allow_fast else False  # None until the model has been probed
        self._surrogate: Surrogate = TRUE_GRADIENT  # replaced if the true gradient is zero
        self._has_gradient = False
        self.reset_caches()

    def reset_caches(self) -> None:
        self._victim: VictimModel | None = None
        self._is_surrogate_selected = False

    def discard_failed_surrogate(self) -> None:
        """Repeat the surrogate selection in the next call if it found no nonzero gradient."""
        self._is_surrogate_selected &= self._has_gradient

    def __call__(
        self, images: Tensor, labels: Tensor, rng: torch.Generator, noise_pixels: int = 0
    ) -> AttackOutput:
        threat = ThreatModel.from_images(images, self.eps, None, self.unit)
        max_size = threat.units.total // 2
        if self.pixels > max_size:
            raise ConfigError(f"pixels must be <= {max_size} (half an image), got {self.pixels}.")
        if noise_pixels:
            threat = replace(threat, clean=perturbation.add_sparse_noise(threat, noise_pixels, rng))
            images = threat.clean.view(images.shape)
        fast = self._probe_fast_path(images, labels)
        with _enter_autocast(images.device, fast):  # one context, so the weights are cast once
            clean_logits, labels, gradient = self._compute_gradient(images, labels, fast)
            adversarial_images = perturbation.perturb_images(
                threat,
                gradient,
                lambda perturbed: self._compute_gradient(perturbed, labels, fast)[2],
                min(self.pixel_factor * self.pixels, max_size),
                self.step_count,
                rng,
            )
            return AttackOutput(clean_logits, self.compute_logits(adversarial_images, fast), labels)

    def compute_logits(self, images: Tensor, fast: bool = False) -> Tensor:
        if self._victim is None or self._victim.shape != images.shape[1:]:
            self._victim = VictimModel(self.model, images.shape[1:])
        layout = torch.channels_last if fast else torch.contiguous_format
        images = images.contiguous(memory_format=layout)
        return self._victim(images, lambda x: self._surrogate(self.model, x, 0))

    def _probe_fast_path(self, images: Tensor, labels: Tensor) -> bool:
        """A `view` may reject channels-last, and an operation outside torch may reject bfloat16."""
        if self._is_fast is None:
            try:
                with _enter_autocast(images.device, True):
                    self._compute_gradient(images, labels, True)
                self._is_fast = True
            except ModelError, RuntimeError:
                self._is_fast = False
            self._is_surrogate_selected = False
        return self._is_fast

    def _compute_gradient(
        self, images: Tensor, labels: Tensor, fast: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits with their graph, the validated labels and the input gradient.

        The first call selects the first surrogate with a nonzero gradient, which synchronises.
        """
        candidates = perturbation.iter_surrogate_gradients(self.model, images)
        for surrogate in chain([self._surrogate], candidates, [self._surrogate]):
            self._surrogate, inputs = surrogate, images.detach().float().requires_grad_()
            logits = self.compute_logits(inputs, fast)
            labels = self.validator.convert_labels(labels, inputs, logits.shape[1])
            gradient = perturbation.compute_attack_gradient(logits, labels, inputs)
            if not self._is_surrogate_selected:
                self._has_gradient = bool(gradient.any())
            if self._is_surrogate_selected or self._has_gradient:
                break
        self._is_surrogate_selected = True
        return logits, labels, gradient


def _enter_autocast(device: torch.device, fast: bool) -> AbstractContextManager[Any]:
    if fast and has_fast_bfloat16(device) and not torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()
