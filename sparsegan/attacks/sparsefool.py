"""SparseFool: Modas, Moosavi-Dezfooli and Frossard, CVPR 2019."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.base import Attack
from sparsegan.engine import Problem

_DEEPFOOL_OVERSHOOT = 1.02
_MAX_DEEPFOOL_STEPS = 50


@dataclass(kw_only=True)
class SparseFool(Attack):
    """Finds the nearest boundary with DeepFool, and crosses its tangent plane with few values.

    Args:
        lam: The paper's lambda, which shifts the plane beyond the boundary. A larger value
            converges faster and is less sparse.
        steps: Maximum number of linearizations.
        classes: Number of other classes that DeepFool considers.
    """

    lam: float = 3.0
    steps: int = 50
    classes: int = 9

    can_target = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("lam", 1)
        self._validate_range("classes", 1)

    def search(self, problem: Problem) -> None:
        images = problem.clean.clone()
        low, high = problem.threat_model.low, problem.threat_model.high
        for _ in range(self.steps):
            if not len(indices := problem.get_active_indices(gradient=True)):
                break
            x = images[indices]
            boundary, normal = self._run_deepfool(problem, indices, x)
            distance = self.lam * ((x - boundary) * normal).sum((1, 2))
            images[indices] = _solve_linear(x, normal, distance, low[indices], high[indices])
            problem.evaluate(indices, images[indices])

    def _run_deepfool(self, problem: Problem, indices: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a point just beyond the nearest boundary, and the normal towards the label."""
        criterion, error_bound = problem.criterion, problem.verifier.margin_error_bound
        boundaries = criterion.list_boundary_margins(self.classes)
        point, normal = x.clone(), torch.zeros_like(x)
        active = torch.arange(len(indices), device=indices.device)
        for _ in range(_MAX_DEEPFOOL_STEPS):
            # Linearize each boundary, or else the criterion's loss, and step to the nearest.
            batch, step = indices[active], torch.zeros_like(point[active])
            min_distance = torch.full_like(active, torch.inf, dtype=x.dtype)
            for objective in boundaries or [criterion.compute_losses]:
                outcome = problem.evaluate(batch, point[active], objective, record=False)
                margin = outcome.loss if boundaries else outcome.margin
                margin = margin + 2 * criterion.noise[batch] + error_bound[batch]
                norm = outcome.gradient.norm(dim=(1, 2)).clamp_min(1e-20)
                distance = margin / norm
                is_closer = (distance < min_distance) & (norm > 1e-20)
                min_distance = distance.where(is_closer, min_distance)
                step[is_closer] = (outcome.gradient * (distance / norm)[:, None, None])[is_closer]
                normal[active[is_closer]] = outcome.gradient[is_closer]
            point[active] -= _DEEPFOOL_OVERSHOOT * step

            if len(active := active[min_distance.isfinite()]):
                outcome = problem.evaluate(indices[active], point[active], True, record=False)
                normal[active[outcome.fooled]] = outcome.gradient[outcome.fooled]
                active = active[~outcome.fooled]
            if not len(active):
                break
        return point, normal


def _solve_linear(x: Tensor, normal: Tensor, distance: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Run the paper's LinearSolver: move values by descending |normal| to cover `distance`."""
    to_bound = (low.where(normal > 0, high) - x).flatten(1)
    slopes, order = normal.abs().flatten(1).sort(descending=True)
    max_steps = to_bound.gather(1, order).abs()
    covered = (slopes * max_steps).cumsum(1) - slopes * max_steps
    steps = ((distance[:, None] - covered).clamp(min=0) / slopes.clamp_min(1e-20)).ceil()
    steps = torch.zeros_like(to_bound).scatter_(1, order, steps.minimum(max_steps) * (slopes > 0))
    return x + (steps * to_bound.sign()).view_as(x)
