"""Detect the images whose gradients or logits carry no information for an attack."""

from typing import Any

import torch
from torch import Tensor

from sparsegan.criteria import Criterion
from sparsegan.engine.fast_paths.operations import Model
from sparsegan.engine.problem.criterion_binding import bind_criterion
from sparsegan.engine.problem.search_history import SearchHistory
from sparsegan.engine.runtime.errors import format_error_cause
from sparsegan.engine.runtime.model_runner import ModelRunner
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.utils.errors import ModelError


class GradientDiagnostics:
    """Bool tensors of shape (N,), updated from every pass."""

    def __init__(self, image_count: int, device: torch.device) -> None:
        self.not_finite = torch.zeros(image_count, dtype=torch.bool, device=device)  # at any step
        self.vanished = torch.zeros_like(self.not_finite)  # at the clean image
        self.masked = torch.zeros_like(self.not_finite)  # preprocessing zeroes part of it
        self.responsive = torch.zeros_like(self.not_finite)  # a perturbation has moved the margin

    @property
    def usable(self) -> Tensor:
        return ~(self.not_finite | self.vanished)

    def record_responses(self, indices: Tensor, margin_changed: Tensor) -> None:
        self.responsive.index_put_((indices,), margin_changed, accumulate=True)

    def sanitize_gradient(self, indices: Tensor, gradient: Tensor) -> Tensor:
        """Record the non-finite entries of `gradient`, and set them to zero in place."""
        self.not_finite.index_put_((indices,), (0 * gradient.sum((1, 2))).isnan(), accumulate=True)
        return gradient.nan_to_num_(0, 0, 0)


def diagnose_gradients(
    model: Model, images: Tensor, labels: Any, criterion: Criterion | None = None
) -> tuple[str, str]:
    """Classify the true gradient of the criterion's loss at the uint8 `images`.

    Returns:
        One of "usable", "zero", "not finite" and "unavailable", and the error for the last.
    """
    victim = VictimModel(model, images.shape[1:], criterion=criterion)
    with victim.enter_evaluation_mode():
        clean = images.to(victim.device or images.device).flatten(2).float()
        runner = ModelRunner(victim, SearchHistory(clean))
        indices = torch.arange(len(clean), device=clean.device)
        try:
            objective = bind_criterion(runner, clean, labels).compute_losses
            gradient = runner.compute_gradients(indices, clean, lambda *_: (), objective)[-1]
        except ModelError as error:
            return "unavailable", format_error_cause(error)
    if not gradient.flatten(1).isfinite().all(1).any():
        return "not finite", ""
    return "usable" if gradient.any() else "zero", ""
