"""The per-image state that the phases share, and the loop that runs them.

Perturbations and gradients have the shape (images, values per unit, units).
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from sparsegan.engine import SIZE_NOT_FOUND, Outcome, Problem
from sparsegan.engine.runtime.model_runner import Objective


def _convert_to_indices(selection: Tensor) -> Tensor:
    """Convert a mask once, because indexing with it is a host sync for every tensor."""
    return selection.nonzero()[:, 0] if selection.dtype == torch.bool else selection


@dataclass
class BatchedState:
    """Tensors whose first dimension is a set of images. A mask or indices select images."""

    def _get_batched_fields(self) -> dict[str, Tensor | BatchedState]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: x for name, x in values.items() if isinstance(x, Tensor | BatchedState)}

    def __getitem__(self, selection: Tensor) -> Self:
        indices = _convert_to_indices(selection)
        return replace(self, **{name: x[indices] for name, x in self._get_batched_fields().items()})

    def __setitem__(self, selection: Tensor, other: Self) -> None:
        indices = _convert_to_indices(selection)
        for name, value in self._get_batched_fields().items():
            value[indices] = getattr(other, name)


@dataclass
class SearchSpace(BatchedState):
    """The perturbations that a subset of a problem's images allows."""

    problem: Problem
    target_size: int  # an image with a success of this size needs no more search
    indices: Tensor  # into the problem's batch
    clean: Tensor  # (images, C, pixels)
    lower_delta: Tensor
    upper_delta: Tensor
    weights: Tensor  # (images, units): the preference for each unit, and 0 if it is immutable
    margin: Tensor  # of the clean image

    @classmethod
    def from_problem(
        cls, problem: Problem, pixel_weights: Tensor | None = None, target_size: int = 1
    ) -> SearchSpace:
        threat_model, clean = problem.threat_model, problem.clean
        group_values = threat_model.units.group_values
        weights = (threat_model.mutable_mask.float() if pixel_weights is None else pixel_weights)[
            :, None
        ]
        lower, upper = (group_values(bound * (weights > 0)) for bound in threat_model.delta_bounds)
        weights = (group_values(weights.expand_as(clean)) * (upper > lower)).amax(1)
        indices = torch.arange(len(clean), device=clean.device)
        return cls(problem, target_size, indices, clean, lower, upper, weights, problem.margin)

    def __setitem__(self, selection: Tensor, other: Self) -> None:
        """Do nothing: a search space is immutable."""

    @property
    def best_size(self) -> Tensor:
        return self.problem.history.sizes[self.indices]

    @property
    def is_fooled(self) -> Tensor:
        return self.best_size < SIZE_NOT_FOUND

    def get_active_mask(self, cost: int) -> Tensor:
        """Return which images are above `target_size` and have `cost` passes left."""
        return self.problem.active(cost, self.target_size)[self.indices]

    def get_clean_gradient(self) -> Tensor:
        return self.problem.threat_model.units.group_values(self.problem.gradient[self.indices])

    def get_best_delta(self) -> Tensor:
        delta = self.problem.history.images[self.indices] - self.clean
        return self.problem.threat_model.units.group_values(delta)

    def clamp_delta(self, delta: Tensor) -> Tensor:
        """Clamp `delta` to the bounds, in place."""
        return delta.clamp_(self.lower_delta, self.upper_delta)

    def compute_corners(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return each value's bound against `gradient`, and each unit's weighted gain there."""
        delta = self.clamp_delta(gradient.sign().mul_(-255))
        return delta, (delta * gradient).sum(1).neg_().mul_(self.weights)

    def evaluate_delta(
        self, delta: Tensor, gradient: bool | Objective = True, *, record: bool = True
    ) -> Outcome:
        """Like `Problem.evaluate`, for one perturbation per image. A NaN margin becomes inf."""
        units = self.problem.threat_model.units
        images = units.ungroup_values(delta) + self.clean
        outcome = self.problem.evaluate(self.indices, images, gradient, record)
        outcome.margin = outcome.margin.nan_to_num(torch.inf)
        if gradient:
            outcome.gradient = units.group_values(outcome.gradient)
        return outcome

    def draw_uniform(self, *shape: int) -> Tensor:
        return self.problem.random.draw_uniform(self.indices, *shape)

    def draw_normal(self, *shape: int) -> Tensor:
        return self.problem.random.draw_normal(self.indices, *shape)


def run_steps[State: BatchedState](
    run_step: Callable[[State, int], None],
    state: State,
    get_active_mask: Callable[[State], Tensor],
    step_count: int,
) -> None:
    """Run up to `step_count` steps, each on the images that are still active. Updates `state`."""
    indices = get_active_mask(state).nonzero()[:, 0]
    active_state = state[indices]
    for step in range(step_count):
        if not len(indices):
            return
        run_step(active_state, step)
        if len(finished := (~(active_mask := get_active_mask(active_state))).nonzero()[:, 0]):
            state[indices[finished]] = active_state[finished]
            remaining = active_mask.nonzero()[:, 0]
            indices, active_state = indices[remaining], active_state[remaining]
    state[indices] = active_state


def normalize_gradient(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's gradient with an L2 norm of 1, and its original norm."""
    norm = gradient.flatten(1).norm(dim=1) + 1e-30
    return gradient / norm[:, None, None], norm


def create_top_k_mask(scores: Tensor, counts: Tensor, max_count: int) -> Tensor:
    """Return 1.0 at the `counts[i]` largest scores of row i. No count exceeds `max_count`."""
    indices = scores.topk(min(max_count, scores.shape[1])).indices
    ranks = torch.arange(indices.shape[1], device=scores.device)
    return torch.zeros_like(scores).scatter_(1, indices, (ranks < counts[:, None]).float())
