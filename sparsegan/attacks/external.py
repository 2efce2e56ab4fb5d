"""Adapters that count and verify third-party attack functions and Foolbox's attacks."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsegan.attacks.base import Attack, FlagMasks
from sparsegan.attacks.sizes import NO_SIZE
from sparsegan.engine import Flag, Problem
from sparsegan.engine.problem.counting_model import PassCountingModel
from sparsegan.engine.problem.randomness import seed_global_generators
from sparsegan.utils.errors import ConfigError, import_optional_dependency, reraise_as_user_error
from sparsegan.utils.usercode import import_object


@dataclass(kw_only=True)
class _Adapter(Attack):
    """Projects the output of third-party code onto the threat model, and evaluates it."""

    needs_class_logits = True
    termination_reason = Flag.FUNCTION_FAILED

    @abstractmethod
    def run_attack(
        self, model: nn.Module, images: Tensor, labels: Tensor, **targets: Tensor
    ) -> Tensor:
        """Return adversarial examples for `images`, floats of shape (N, C, H, W) in [0, 1]."""

    def search(self, problem: Problem) -> FlagMasks:
        all_indices = problem.get_active_indices(gradient=self.white_box)

        def attack_chunk(chunk: slice) -> tuple[Tensor]:
            indices = all_indices[chunk]
            model = PassCountingModel(problem, indices).eval()
            clean, criterion = model.clean, problem.criterion
            targets = {} if criterion.targets is None else {"targets": criterion.targets[indices]}
            content_key = int(problem.random.keys[indices].sum())
            with seed_global_generators(self.seed, content_key), torch.enable_grad():
                output = self.run_attack(model, clean.clone(), criterion.labels[indices], **targets)
            if not (isinstance(output, Tensor) and output.shape == clean.shape):
                actual = tuple(output.shape) if isinstance(output, Tensor) else type(output)
                raise ConfigError(
                    f"The attack function must return images of {tuple(clean.shape)}, got {actual}."
                )
            scale = 1 if output.dtype == torch.uint8 else 255
            images = output.detach().flatten(2).float() * scale
            images = images.where(images.isfinite(), problem.clean[indices])
            problem.evaluate(indices, problem.project(indices, images))
            return (model.vanished_mask,)

        # Third-party code holds the autograd graph of its whole input, so it receives one chunk at
        # a time. `map_chunks` retries with half the size after an out-of-memory error.
        vanished_mask = torch.zeros_like(problem.attackable_mask)
        if count := len(all_indices):
            vanished_mask[all_indices] = problem.runner.victim.map_chunks(count, attack_chunk)[0]
        return {
            Flag.GRADIENT_VANISHED: vanished_mask | problem.diagnostics.vanished,
            # One returned image cannot show that the logits are constant.
            Flag.CONSTANT_OUTPUT: torch.zeros_like(vanished_mask),
        }


@dataclass(kw_only=True)
class External(_Adapter):
    """Your own function(model, images, labels) -> images, on floats in [0, 1].

    The images have shape (N, C, H, W). A targeted run also passes `targets=`.

    Args:
        function: The function, or file.py:name, or package.module:name.
        options: Its keyword arguments, such as {steps: 50}.
    """

    function: Any
    options: dict[str, Any] | None = None

    white_box = False

    def __post_init__(self) -> None:
        super().__post_init__()
        function = import_object(self.function) if isinstance(self.function, str) else self.function
        self.call: Callable[..., Tensor] = function

    def run_attack(
        self, model: nn.Module, images: Tensor, labels: Tensor, **targets: Tensor
    ) -> Tensor:
        with reraise_as_user_error("The attack function failed"):
            return self.call(model, images, labels, **targets, **(self.options or {}))


@dataclass(kw_only=True)
class Foolbox(_Adapter):
    """One of Foolbox's attacks (Rauber et al., 2020)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        import_optional_dependency("foolbox", "dense")

    def get_tested_sizes(self) -> range:
        return NO_SIZE

    @abstractmethod
    def create_attack(self, attacks: Any) -> tuple[Any, float | None]:
        """Return an attack from `foolbox.attacks`, and its epsilon or None for minimum norm."""

    def run_attack(
        self, model: nn.Module, images: Tensor, labels: Tensor, **targets: Tensor
    ) -> Tensor:
        foolbox = import_optional_dependency("foolbox", "dense")
        criterion = foolbox.TargetedMisclassification(targets["targets"]) if targets else labels
        attack, epsilon = self.create_attack(foolbox.attacks)
        foolbox_model = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
        delta = attack(foolbox_model, images, criterion, epsilons=epsilon)[1] - images
        if epsilon is None:
            # A minimum-norm perturbation is mostly below one 8-bit step. Stochastic rounding
            # preserves its mean, and an overshoot of 1.5 covers the rounding noise.
            generator = torch.Generator(images.device).manual_seed(self.seed)
            dither = torch.rand(images.shape[1:], generator=generator, device=images.device)
            delta = (1.5 * 255 * delta + dither).floor() / 255
        return images + delta
