"""GreedyFool: Dong et al., NeurIPS 2020, section 2.1."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sparsegan.attacks.guided import MapGuided
from sparsegan.engine import SIZE_NOT_FOUND, Flag, Outcome, Problem
from sparsegan.utils.errors import ConfigError

_MAX_STALLED_STEPS = 30  # of the increase stage, without a pixel to add
_AMPLITUDE_COUNT = 12  # per removal in the paper's reduce stage, as in the authors' code

# The constants of the gradient-based reduce stage.
_INITIAL_K = 8  # the increase stage may overshoot, because this stage removes the surplus
_REMOVAL_FRACTION = 0.3  # of the perturbed pixels, per step
_MIN_REMOVALS_FOR_RETRY = 5  # a failed removal of this many pixels is retried with half as many
_STEP_SIZE = 0.3  # as a fraction of eps
_MOMENTUM = 0.6
_MAX_FAILURES = 2  # consecutive steps without a success
_GRADIENT_EXPONENT = 0.3  # a pixel's importance is |delta| * |gradient| ** this


@dataclass(kw_only=True)
class GreedyFool(MapGuided):
    """Adds the pixels with the largest gradient until the model is fooled, then prunes them.

    By default it adds and removes several pixels per step, which is about as sparse as the paper's
    algorithm in far fewer passes. With `reduce` false or paper, every step is the paper's.

    Args:
        k: Number of pixels added in the first step. If None, 8 with the gradient-based reduce
            stage, else 1.
        k_growth: The increment of k per step. If None, 1, except for the paper's 0 when eps is at
            least 128 and there is no gradient-based reduce stage.
        steps: Maximum number of steps of the increase stage.
        reduce: true for the gradient-based reduce stage, paper for the paper's slower one, or
            false. If None, true when kappa is 0.
        sign: The percentage of each step's largest entries that are saturated: 0 keeps the
            gradient's direction, and 100 is its sign.
        budget: Maximum number of passes per image. If None, there is no limit.
    """

    k: int | None = None
    k_growth: int | None = None
    steps: int = 2000
    reduce: bool | Literal["paper"] | None = None
    sign: float = 0
    budget: int | None = None

    termination_reason = Flag.STEPS_OR_PIXELS_EXHAUSTED

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("sign", 0, 100)
        self._validate_range("k", 1)
        self._validate_range("k_growth", 0)
        if self.reduce not in (None, True, False, "paper"):
            raise ConfigError(f"reduce must be true, false or paper, got {self.reduce!r}.")

    def estimate_passes(self) -> int:
        return min(self.get_max_passes(), 500 if self.reduce == "paper" else 50)

    def search_stage(self, problem: Problem, rho: Tensor | None, passes: int) -> None:
        reduce = self.kappa == 0 if self.reduce is None else self.reduce
        reduces_by_gradient = bool(reduce) and reduce != "paper"
        k, k_growth = self.k or (_INITIAL_K if reduces_by_gradient else 1), self.k_growth
        if k_growth is None:
            k_growth = int(reduces_by_gradient or problem.threat_model.eps < 128)
        weights = self.compute_weights(problem.threat_model, rho)
        gradient = self.increase(problem, weights, k, k_growth)
        if reduces_by_gradient:
            self._reduce_by_gradient(problem, gradient)
        elif reduce:
            self.reduce_by_amplitudes(problem)

    def increase(self, problem: Problem, weights: Tensor, initial_k: int, k_growth: int) -> Tensor:
        """Run the increase stage, and return the gradient at each image's last iterate.

        `weights`, of shape (N, pixels), is updated in place to the paper's p (1 - m).
        """
        threat_model, mask = problem.threat_model, torch.zeros_like(weights)  # m
        images, gradient = problem.clean.clone(), problem.gradient.clone()
        stalled_steps = torch.zeros_like(problem.budget)
        for step in range(self.steps):
            active_mask = problem.active(2, gradient=True) & (stalled_steps < _MAX_STALLED_STEPS)
            if not len(indices := active_mask.nonzero()[:, 0]):
                break
            # Equation 4: add the k pixels with the largest weighted gradient to m.
            g, k = gradient[indices], min(initial_k + k_growth * step, weights.shape[1])
            scores, pixels = (weights[indices] * g.abs().sum(1)).topk(k, sorted=False)
            is_added = (scores > 0).float()
            mask[indices[:, None], pixels] += is_added
            weights[indices[:, None], pixels] *= 1 - is_added
            stalled_steps[indices] += ~is_added.any(1)

            # Equation 5: step along the masked gradient, and clip.
            direction = self.direction(g.mul_(mask[indices, None]))
            x = images[indices].sub_(direction, alpha=max(threat_model.eps / 2, 1))
            images[indices] = x.clamp_(threat_model.low[indices], threat_model.high[indices])
            gradient[indices] = problem.evaluate(indices, x.round_(), True, rank_all=True).gradient
        return gradient

    def direction(self, gradient: Tensor) -> Tensor:
        """Scale `gradient` in place, so that its largest `sign` percent of entries are +-1."""
        magnitudes = gradient.abs().flatten(1)
        if self.sign:
            counts = magnitudes.count_nonzero(1)[:, None]
            ranks = ((counts - 1).clamp(min=0) * self.sign / 100).round().long()
            scale = magnitudes.topk(int(ranks.max()) + 1).values.gather(1, ranks)
        else:
            scale = magnitudes.amax(1, keepdim=True)
        return gradient.div_(scale.clamp_min(1e-30)[..., None]).clamp_(-1, 1)

    def _reduce_by_gradient(self, problem: Problem, gradient: Tensor) -> None:
        """Remove the least important pixels, and restore the success by steps on the others."""
        support, achromatic = _Support(problem), problem.threat_model.achromatic
        step_size = max(problem.threat_model.eps * _STEP_SIZE, 1)
        # Both stack the perturbation and its momentum: at the last success, and at the last step.
        best = torch.stack([support.delta, gradient.gather(2, support.positions)], 1)
        current, fractions = best.clone(), torch.full_like(problem.margin, _REMOVAL_FRACTION)
        failure_counts = torch.where(problem.sizes < SIZE_NOT_FOUND, 0, _MAX_FAILURES)
        while True:
            active_mask = problem.active(2, within=1) & (failure_counts < _MAX_FAILURES)
            if not len(indices := active_mask.nonzero()[:, 0]):
                return
            # Keep the most important pixels.
            delta, momentum = current[indices].unbind(1)
            size = best[indices, 0].any(1).sum(1)
            removal_count = (size * fractions[indices]).ceil()
            importance = delta.abs().sum(1) * (momentum.abs().sum(1) + 1e-20) ** _GRADIENT_EXPONENT
            ranks = importance.argsort(dim=1, descending=True, stable=True).argsort(1)
            is_kept = (ranks < (size - removal_count)[:, None])[:, None] & delta.any(1, True)

            # Step on the values that are not at their bounds.
            low, high = support.low[indices], support.high[indices]
            can_move = torch.where(momentum > 0, delta > low, delta < high)
            can_move = can_move.any(1, keepdim=True) if achromatic else can_move
            step = step_size * self.direction(momentum * (is_kept & can_move))
            delta = support.project(indices, (delta - step) * is_kept)
            if achromatic:  # a channel that was clipped must not get the opposite sign
                delta *= delta * delta.sum(1, keepdim=True) > 0

            outcome = support.evaluate(indices, delta, gradient=True)
            momentum = _MOMENTUM * momentum + outcome.gradient.gather(2, support.positions[indices])
            state = torch.stack([delta, momentum], 1)
            best[indices] = state.where(outcome.fooled.view(-1, 1, 1, 1), best[indices])

            # After a large removal has failed, restart once from `best` with half the fraction.
            failures = (failure_counts[indices] + 1) * ~outcome.fooled
            retry = (failures == _MAX_FAILURES) & (removal_count >= _MIN_REMOVALS_FOR_RETRY)
            retry &= fractions[indices] == _REMOVAL_FRACTION
            current[indices] = best[indices].where(retry.view(-1, 1, 1, 1), state)
            failure_counts[indices] = failures * ~retry
            fractions[indices] /= 1 + retry

    def reduce_by_amplitudes(self, problem: Problem) -> None:
        """Run the paper's reduce stage, which tries to remove each perturbed pixel once."""
        support, count = _Support(problem), _AMPLITUDE_COUNT
        delta, untested = support.delta, support.delta.any(1)
        amplitudes = torch.linspace(0, problem.threat_model.eps, count + 1, device=delta.device)[1:]
        while len(indices := (problem.active(count, 1) & untested.any(1)).nonzero()[:, 0]):
            # Remove the untested pixel with the smallest perturbation, and normalize the others.
            batch_range, pruned = torch.arange(len(indices), device=indices.device), delta[indices]
            smallest = pruned.abs().sum(1).where(untested[indices], torch.inf).argmin(1)
            pruned[batch_range, :, smallest] = 0
            untested[indices, smallest] = False
            pruned /= pruned.abs().amax((1, 2), keepdim=True).clamp(min=1)

            # Keep the smallest amplitude that succeeds. If none does, the pixel stays.
            repeated_indices = indices.repeat_interleave(count)
            scaled = (pruned[:, None] * amplitudes[:, None, None]).flatten(0, 1)
            scaled = support.project(repeated_indices, scaled)
            fooled, first = support.evaluate(repeated_indices, scaled).fooled.view(-1, count).max(1)
            selected = scaled[batch_range * count + first]
            delta[indices] = selected.where(fooled[:, None, None], delta[indices])
            untested &= delta.any(1)


class _Support:
    """The perturbed pixels of each image's best example. Tensors have shape (N, C, max size)."""

    def __init__(self, problem: Problem) -> None:
        self._problem, delta = problem, problem.history.images - problem.clean
        magnitudes = delta.abs().sum(1)
        order = magnitudes.topk(int(magnitudes.count_nonzero(1).max())).indices
        self.positions = order[:, None].expand(-1, delta.shape[1], -1)
        self.delta = delta.gather(2, self.positions)
        bounds = problem.threat_model.delta_bounds
        self.low, self.high = (bound.gather(2, self.positions) for bound in bounds)

    def project(self, indices: Tensor, delta: Tensor) -> Tensor:
        return delta.round().clamp_(self.low[indices], self.high[indices])

    def evaluate(self, indices: Tensor, delta: Tensor, gradient: bool = False) -> Outcome:
        def build_images(chunk: Tensor | slice) -> Tensor:
            clean = self._problem.clean[indices[chunk]]
            return clean.scatter_add_(2, self.positions[indices[chunk]], delta[chunk])

        return self._problem.evaluate(indices, build_images, gradient, rank_all=gradient)
