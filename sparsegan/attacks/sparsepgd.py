"""Sparse-PGD: Zhong, Huang and Liu, ICML 2024."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.base import Attack
from sparsegan.attacks.sizes import make_single_size_range
from sparsegan.criteria import Outputs
from sparsegan.engine import Problem

_MARGIN_LOSS_THRESHOLD = 0.5  # below this margin the loss is the margin, else the cross-entropy


@dataclass(kw_only=True)
class SparsePGD(Attack):
    """Optimizes a dense perturbation, and the scores of a top-k mask that makes it sparse.

    Args:
        pixels: Number of perturbed pixels, or of perturbed units with another `unit`.
        steps: Number of steps, of two passes each.
        projected: Update only the entries inside the mask. If false, update all entries.
        step_size: For the perturbation, as a fraction of eps. For the scores, the root mean
            square of a step.
        patience: Number of steps with an unchanged mask after which the scores are reinitialized.
    """

    pixels: int = 10
    steps: int = 500
    projected: bool = False
    step_size: float = 0.25
    patience: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("step_size", 0, exclude_low=True)
        self._validate_range("patience", 1)

    def get_tested_sizes(self) -> range:
        return make_single_size_range(self.pixels)

    def estimate_passes(self) -> int:
        return 2 * self.steps

    def search(self, problem: Problem) -> None:
        criterion, random, units = problem.criterion, problem.random, problem.threat_model.units
        low, high = problem.threat_model.delta_bounds
        all_indices = torch.arange(len(low), device=low.device)
        immutable_mask = units.sum_values(high - low) == 0
        delta = (2 * random.draw_uniform(all_indices, *low.shape[1:]) - 1) * self.eps
        delta, scores = delta.clamp_(low, high), random.draw_normal(all_indices, units.total)
        previous_mask, stalled_steps = torch.zeros_like(scores), torch.zeros_like(all_indices)

        def compute_loss(outputs: Outputs, indices: Tensor) -> Tensor:
            is_near = criterion.compute_margins(outputs, indices) < _MARGIN_LOSS_THRESHOLD
            tempered = criterion.compute_tempered_losses(outputs, indices)
            return criterion.compute_losses(outputs, indices).where(is_near, tempered)

        for _ in range(self.steps):
            if not len(indices := problem.get_active_indices(2, gradient=True)):
                break
            # Reinitialize stalled scores, and project the scores onto a top-k mask.
            stalled = indices[stalled_steps[indices] >= self.patience]
            scores[stalled], stalled_steps[stalled] = random.draw_normal(stalled, units.total), 0
            valid_scores = scores[indices].masked_fill(immutable_mask[indices], -torch.inf)
            selected = valid_scores.topk(min(self.pixels, units.total)).indices
            mask = torch.zeros_like(valid_scores).scatter_(1, selected, 1)
            is_unchanged = (mask == previous_mask[indices]).all(1)
            stalled_steps[indices] = (stalled_steps[indices] + 1) * is_unchanged
            previous_mask[indices] = mask

            value_mask = units.broadcast_to_values(mask)
            images = problem.project(indices, problem.clean[indices] + delta[indices] * value_mask)
            gradient = problem.evaluate(indices, images, compute_loss).gradient

            # An L2-normalized step on the scores, with a straight-through estimator for the mask.
            sigmoid = scores[indices].sigmoid()
            score_gradient = units.sum_values(gradient * delta[indices]) * sigmoid * (1 - sigmoid)
            norm = score_gradient.norm(dim=1, keepdim=True).clamp_min(1e-30)
            scores[indices] -= self.step_size * units.total**0.5 * score_gradient / norm

            # A sign step on the perturbation.
            signs = gradient.sign() * value_mask if self.projected else gradient.sign()
            stepped = delta[indices] - self.step_size * self.eps * signs
            delta[indices] = stepped.clamp_(low[indices], high[indices])
