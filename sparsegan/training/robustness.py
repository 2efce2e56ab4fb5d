"""Evaluate a model's robustness during training."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsegan.attacks import Attack, GreedySwap, Result
from sparsegan.config import CHECK_BUDGET
from sparsegan.engine.fast_paths.operations import Model
from sparsegan.engine.problem.flags import InconclusiveAttackWarning

_UNEVALUATED_SIZE = 0.5  # correctly classified, but robust at no size


def build_check_attack(
    at: Sequence[int], budget: int = CHECK_BUDGET, eps: int = 255, unit: str = "pixels"
) -> GreedySwap:
    """Return the attack that measures robust accuracy at the sizes `at` during training."""
    return GreedySwap(budget=budget, at=tuple(at), eps=eps, unit=unit)


def run_attack_quietly(attack: Attack, model: Model, images: Tensor, labels: Tensor) -> Result:
    """Suppress the warning on unevaluated images, which `get_adversarial_sizes` handles."""
    with warnings.catch_warnings(action="ignore", category=InconclusiveAttackWarning):
        return attack(model, images, labels)


def get_adversarial_sizes(result: Result) -> Tensor:
    """Return each image's perturbation size: 0 if misclassified, infinite if the attack failed.

    An image that could not be evaluated counts as not robust: it gets 0 if its logits are not
    finite, and `_UNEVALUATED_SIZE` otherwise.
    """
    sizes = result.size.float().where(result.success, torch.inf)
    is_correct = result.clean_logits.amax(1).isfinite() & ~result.misclassified
    return sizes.where(~result.error, _UNEVALUATED_SIZE).where(is_correct, 0)
