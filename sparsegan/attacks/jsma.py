"""The Jacobian saliency map attack: Papernot et al., EuroS&P 2016, one value at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.base import Attack
from sparsegan.engine import Problem


@dataclass(kw_only=True)
class JSMA(Attack):
    """Perturbs the value that most increases the target logit and decreases the other logits.

    Without targets, the target is the class with the second largest clean logit.

    Args:
        theta: The step size, as a fraction of eps.
        steps: Maximum number of steps, of four passes each.
    """

    theta: float = 1.0
    steps: int = 1000

    needs_class_logits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("theta", 0, 1, exclude_low=True)

    def search(self, problem: Problem) -> None:
        criterion = problem.criterion
        other_logits = criterion.clean_logits.scatter(1, criterion.labels[:, None], -torch.inf)
        targets = other_logits.argmax(1) if criterion.targets is None else criterion.targets

        def get_target_logit(logits: Tensor, indices: Tensor) -> Tensor:
            return logits.gather(1, targets[indices, None])[:, 0]

        def sum_other_logits(logits: Tensor, indices: Tensor) -> Tensor:
            return logits.sum(1) - get_target_logit(logits, indices)

        images, is_stalled = problem.clean.clone(), ~problem.attackable_mask
        previous_signs = torch.zeros_like(images)  # no value reverses, so the search cannot cycle
        for _ in range(self.steps):
            if not len(indices := (problem.active(4, gradient=True) & ~is_stalled).nonzero()[:, 0]):
                break
            # The forward derivatives: alpha of the target logit, and beta of the others.
            alpha = problem.evaluate(indices, images[indices], get_target_logit).gradient
            is_active = problem.active(2)[indices]
            indices, alpha = indices[is_active], alpha[is_active]
            if not len(indices):
                break
            x = images[indices]
            beta = problem.evaluate(indices, x, sum_other_logits, record=False).gradient

            # The saliency map, weighted by the distance that each value can move.
            signs = (alpha - beta).sign()
            stepped = problem.project(indices, x + signs * max(self.theta * self.eps, 1))
            distance = (stepped - x).abs() * (previous_signs[indices] * signs >= 0)
            saliency = ((-alpha * beta).relu() * distance).flatten(1)
            # If no value passes the paper's sign test, rank by |alpha - beta|.
            fallback = ((alpha - beta).abs() * distance).flatten(1)
            max_saliency, position = saliency.where(saliency.any(1, keepdim=True), fallback).max(1)

            selected = torch.arange(len(indices), device=indices.device), position
            images.flatten(1)[indices, position] = stepped.flatten(1)[selected]
            previous_signs.flatten(1)[indices, position] = signs.flatten(1)[selected]
            is_stalled[indices] = max_saliency <= 0
        if len(indices := (problem.active() & ~is_stalled).nonzero()[:, 0]):
            problem.evaluate(indices, images[indices])
