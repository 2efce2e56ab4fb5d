"""The state and the moves of the gradient-guided local search, for the grow and swap phases."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import BatchedState, SearchSpace, normalize_gradient
from sparsegan.engine import Outcome


class StepNoise(NamedTuple):
    """The random numbers of one step, for each image."""

    swap_count: Tensor  # uniform
    step_size: Tensor  # uniform
    current_units: Tensor  # normal, for each slot of the current set
    new_units: Tensor  # normal, for each entry of the candidate pool

    @classmethod
    def draw_noise(cls, space: SearchSpace, max_size: int) -> StepNoise:
        """Draw all at once. The values do not depend on `max_size`, and so not on the batch."""
        uniform = space.draw_uniform(1 + SETTINGS.swap.pool_size + 2 * max_size, 2)
        return cls(*uniform[:, 0].unbind(1), *torch.special.ndtri(uniform[:, 1:]).unbind(2))


@dataclass
class LocalSearchState(BatchedState):
    """The current set of perturbed units of each image."""

    space: SearchSpace
    delta: Tensor
    size: Tensor  # the number of non-zero units in `delta`
    margin: Tensor  # at `delta`
    gradient: Tensor  # at `delta`, normalized
    gradient_ema: Tensor  # of normalized gradients, including those of rejected candidates
    gradient_norm: Tensor  # of the latest candidate
    step_size: Tensor  # in (0, 1]
    penalty: Tensor  # (images, units): decaying, on units of rejected candidates
    stalled_steps: Tensor  # at the current size

    @classmethod
    def from_clean(cls, space: SearchSpace) -> LocalSearchState:
        gradient, gradient_norm = normalize_gradient(space.get_clean_gradient())
        return cls(
            space,
            delta=torch.zeros_like(gradient),
            size=torch.zeros_like(space.indices),
            margin=space.margin.clone(),
            gradient=gradient.clone(),
            gradient_ema=gradient,
            gradient_norm=gradient_norm,
            step_size=torch.ones_like(gradient_norm),
            penalty=torch.zeros_like(space.weights),
            stalled_steps=torch.zeros_like(space.indices),
        )

    @classmethod
    def from_delta(
        cls, space: SearchSpace, delta: Tensor, gradient_ema: Tensor | None = None
    ) -> LocalSearchState:
        """Start at `delta`, which takes one forward and one backward pass."""
        state = cls.from_clean(space)
        state.gradient_ema = state.gradient_ema if gradient_ema is None else gradient_ema
        state.step_size *= SETTINGS.swap.restart_step_size
        accepted = torch.ones_like(space.indices, dtype=torch.bool)
        state.apply_outcome(delta, space.evaluate_delta(delta), accepted)
        return state

    def estimate_required_size(self) -> Tensor:
        """Return the size at which the margin would be zero, by linear extrapolation."""
        clean_margin = self.space.margin
        decrease = (clean_margin - self.margin).maximum(1e-3 * clean_margin + 1e-9)
        return self.size.clamp(min=1) * clean_margin / decrease

    def compute_alignment(self) -> Tensor:
        """Return 1 if enlarging every unit's perturbation lowers the margin, and -1 if none."""
        contributions = -(self.delta * self.gradient).sum(1)
        return contributions.sum(1) / (contributions.abs().sum(1) + 1e-30)

    def propose_delta(
        self,
        sizes: Tensor,
        swap_counts: Tensor,
        max_size: int,
        noise_scale: float,
        noise: StepNoise,
    ) -> tuple[Tensor, Tensor]:
        """Return a perturbation of `sizes` units, and the mask (images, units) of its new units.

        `swap_counts` of the least useful units are replaced. No size exceeds `max_size`.
        """
        # The estimation errors of a large set average out, so it needs less exploration.
        scale = (noise_scale * sizes**-0.25 * self.step_size.sqrt())[:, None]
        magnitudes = self.delta.abs().sum(1)
        slots = magnitudes.topk(min(max_size, magnitudes.shape[1])).indices
        is_occupied = magnitudes.gather(1, slots) > 0
        slots = slots[:, None].expand(-1, self.delta.shape[1], -1)
        delta = self.delta.gather(2, slots)
        gradient = self.gradient.gather(2, slots).lerp_(self.gradient_ema.gather(2, slots), 0.5)
        gradient *= is_occupied[:, None]

        kept_counts = self.size.minimum(sizes - swap_counts)
        drop_noise = scale * (swap_counts > 0)[:, None] * noise.current_units
        is_kept = self._select_kept_slots(delta, gradient, is_occupied, kept_counts, drop_noise)
        ranges = self.space.upper_delta.gather(2, slots) - self.space.lower_delta.gather(2, slots)
        delta = self._update_values(delta, gradient, ranges, noise.step_size) * is_kept[:, None]
        corners, gains = self.space.compute_corners(self.gradient_ema)
        gains *= (1 - self.penalty).masked_fill_(magnitudes > 0, 0)
        new_mask = _select_new_units(gains, sizes - kept_counts, scale * noise.new_units)
        proposal = corners.mul_(new_mask[:, None]).scatter_add_(2, slots, delta)
        return self.space.clamp_delta(proposal), new_mask

    def _select_kept_slots(
        self, delta: Tensor, gradient: Tensor, is_occupied: Tensor, counts: Tensor, noise: Tensor
    ) -> Tensor:
        """Return the mask (images, slots) of the `counts` largest noisy contributions."""
        scores = -(delta * gradient).sum(1)
        mean_score = scores.abs().sum(1, keepdim=True) / self.size.clamp(min=1)[:, None]
        scores.addcmul_(noise[:, : scores.shape[1]], mean_score, value=SETTINGS.swap.drop_noise)
        return _compute_ranks(scores.masked_fill_(~is_occupied, -torch.inf)) < counts[:, None]

    def _update_values(
        self, delta: Tensor, gradient: Tensor, ranges: Tensor, step_fraction: Tensor
    ) -> Tensor:
        """Return the slots' values after a descent step of `step_fraction` * `step_size`."""
        mean_gradient = gradient.abs().mean(1).sum(1) / self.size.clamp(min=1) + 1e-30
        rate = (self.step_size * step_fraction / mean_gradient)[:, None, None]
        ranges = ranges.clamp_(max=self.space.problem.threat_model.eps)
        return (delta - gradient * ranges * rate).round_()

    def apply_outcome(self, delta: Tensor, outcome: Outcome, accepted: Tensor) -> None:
        """Update the gradient average from the candidate `delta`, and move there if `accepted`."""
        gradient, self.gradient_norm = normalize_gradient(outcome.gradient)
        self.gradient_ema.lerp_(gradient, 1 - SETTINGS.swap.ema_decay)
        self.delta = delta.where(accepted[:, None, None], self.delta)
        self.gradient = gradient.where(accepted[:, None, None], self.gradient)
        self.size = self.delta.abs().sum(1).count_nonzero(1)
        # A negative margin within the logit noise is not a success.
        margin = outcome.margin.where(outcome.fooled, outcome.margin.clamp(min=0))
        self.margin = margin.where(accepted, self.margin)


def _select_new_units(gains: Tensor, counts: Tensor, noise: Tensor) -> Tensor:
    """Return 1.0 at the `counts` units with the largest noisy gains, shape (images, units)."""
    pool_gains, pool = gains.topk(min(noise.shape[1], gains.shape[1]))
    ranks = torch.arange(pool.shape[1], device=pool.device)
    pool_gains *= ranks < SETTINGS.swap.pool_size + 2 * counts[:, None]
    pool_gains *= (SETTINGS.swap.add_noise * noise[:, : pool.shape[1]]).exp_()
    is_selected = (_compute_ranks(pool_gains) < counts[:, None]) & (pool_gains > 0)
    return torch.zeros_like(gains).scatter_(1, pool, is_selected.float())


def _compute_ranks(scores: Tensor) -> Tensor:
    """Return 0 for the largest score of each row, 1 for the next, and so on."""
    return scores.argsort(dim=1, descending=True, stable=True).argsort(1)
