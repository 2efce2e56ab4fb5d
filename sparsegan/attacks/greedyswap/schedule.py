"""Select each image's next phase, from the phases that have reduced its size so far."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.anneal import anneal_mask
from sparsegan.attacks.greedyswap.fixed_size_search import FixedSizeState, search_fixed_size
from sparsegan.attacks.greedyswap.grow import grow_set, is_margin_increasing
from sparsegan.attacks.greedyswap.local_search import LocalSearchState
from sparsegan.attacks.greedyswap.outlier_probe import is_suppressing_outliers
from sparsegan.attacks.greedyswap.query import QuerySearchState, search_by_queries
from sparsegan.attacks.greedyswap.rectangle_search import (
    initialize_from_batch_image,
    search_rectangles,
)
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import SearchSpace
from sparsegan.attacks.greedyswap.swap import swap_units
from sparsegan.attacks.greedyswap.trim import trim_dense_delta
from sparsegan.attacks.onepixelscan import PixelScanner
from sparsegan.engine.surrogates import compute_smoothing_strength


class RestartStrategy(IntEnum):
    """The phase that looks for a new set at the start of a round."""

    ANNEAL, QUERY, TRIM = range(3)


_ANNEAL, _QUERY, _TRIM = RestartStrategy
# The first row applies if the grow phase succeeded, and the second if it failed.
STRATEGY_ORDER = (
    (_ANNEAL, _ANNEAL, _QUERY, _ANNEAL, _TRIM, _ANNEAL),
    (_TRIM, _QUERY, _TRIM, _ANNEAL, _TRIM, _TRIM),
)


def compute_round_limits(budget: int) -> list[int]:
    """Return the total passes at the end of each round. The rounds divide `budget` evenly."""
    round_count = max(budget // SETTINGS.schedule.round_passes, 1)
    return [budget * n // round_count for n in range(1, round_count + 1)]


class PhaseScheduler:
    """Grows a first set. Each round then runs a restart strategy, and swaps on the better set.

    Args:
        space: Of the whole batch.
        round_passes: The length of a round.

    Attributes:
        gradient_free_mask: The images whose gradient is unusable or misleading.
        improved_by_queries: The images whose best size a gradient-free phase has reduced.
        size_ratio: Each best size after the latest round, over that before it.
    """

    def __init__(self, space: SearchSpace, round_passes: int) -> None:
        problem, threat_model = space.problem, space.problem.threat_model
        self.space, self.round_count = space, 0
        self.gradient_free_mask = ~problem.diagnostics.usable
        self.improved_by_queries = torch.zeros_like(self.gradient_free_mask)
        self.size_ratio = torch.ones_like(space.margin)
        self._problem, self._round_passes = problem, round_passes
        self._local_search = LocalSearchState.from_clean(space)
        self._query_search: QuerySearchState | None = None  # created on first use
        self._fixed_size: FixedSizeState | None = None
        self._is_probed = torch.zeros_like(self.gradient_free_mask)
        self._suppresses_outliers = torch.zeros_like(self.gradient_free_mask)
        self._strategy = torch.full_like(space.indices, _QUERY)
        self._strategy_index = torch.zeros_like(space.indices)  # into a row of STRATEGY_ORDER
        self._has_grow_failed = torch.zeros_like(self.gradient_free_mask)
        # At size 1 a scan beats swapping: it needs no backward pass, and repeats no candidate.
        has_scannable_units = threat_model.units.name in ("pixels", "values")
        is_unweighted = space.weights.equal((space.upper_delta > space.lower_delta).any(1).float())
        can_scan = has_scannable_units and is_unweighted and not threat_model.achromatic
        self._scanner = PixelScanner(problem) if can_scan and space.target_size == 1 else None

    def _count_steps(self, round_fraction: float) -> int:
        return max(round(round_fraction * self._round_passes), 2)

    def grow_first_sets(self) -> None:
        """Find a first set, and select the first strategy by whether that succeeded."""
        mask = ~self.gradient_free_mask & self.space.get_active_mask(2)
        if not mask.any():
            return
        if self._problem.criterion.definition.is_collective:
            mask = self._trim_first_sets(mask)
        if mask.any():
            self._run_grow_phase(mask)
        warmup_steps, drop_fraction = (
            SETTINGS.schedule.warmup_steps,
            SETTINGS.swap.first_drop_fraction,
        )
        self._run_swaps(self._strategy == _ANNEAL, warmup_steps, drop_fraction)

    def _trim_first_sets(self, mask: Tensor) -> Tensor:
        """Run the trim phase, and return the images that are left for the grow phase."""
        settings, space = SETTINGS.schedule, self.space
        step_count = round(settings.first_trim_rate * space.weights.shape[1] ** 0.5)
        step_count = max(step_count, settings.min_first_trim_steps)
        step_count = min(step_count, self._count_steps(settings.max_first_trim_fraction))
        if step_count < settings.min_first_trim_steps:
            return mask
        trim_dense_delta(space[mask], step_count, is_first_set=True)
        mask = mask & space.get_active_mask(2)
        if (fooled := mask & space.is_fooled).any():
            subspace, self._strategy[fooled] = space[fooled], _ANNEAL
            state = LocalSearchState.from_delta(subspace, subspace.get_best_delta())
            self._local_search[fooled] = state
        return mask & ~fooled

    def _run_grow_phase(self, mask: Tensor) -> None:
        settings = SETTINGS.schedule
        min_steps = min(self._round_passes // 3, 2 * settings.warmup_steps)
        step_count = max(self._count_steps(settings.grow_fraction), min_steps)
        self._local_search[mask] = state = grow_set(self.space[mask], step_count)
        self._has_grow_failed[mask] = failed = ~state.space.is_fooled | is_margin_increasing(state)
        self._strategy[mask] = torch.where(failed, _TRIM, _ANNEAL)

    def run_round(self, active_mask: Tensor, pass_limit: Tensor | int) -> None:
        """Search on the images in `active_mask` until their total passes reach `pass_limit`."""
        settings, scanner = SETTINGS.schedule, self._scanner
        factor = settings.smoothing_factors[self.round_count % len(settings.smoothing_factors)]
        problem = self._problem.limit_budget(pass_limit).scale_smoothing(factor)
        self.space = self._local_search.space = space = replace(self.space, problem=problem)
        initial_size, active_mask = space.best_size, active_mask & space.get_active_mask(1)
        # At size 2 the scan replaces the restart, except for trimming, which tries inner values.
        scans_only = (initial_size == 2) & (self._strategy != _TRIM) & bool(scanner)
        restart_mask, gradient_free_mask = active_mask & ~scans_only, self.gradient_free_mask
        self._restart_by_annealing(restart_mask & (self._strategy == _ANNEAL))
        self._restart_by_trimming(restart_mask & (self._strategy == _TRIM))
        query_mask = restart_mask & (self._strategy == _QUERY)
        self._restart_by_queries(query_mask | (active_mask & gradient_free_mask))
        if scanner:
            limit = problem.history.count_passes() + self._count_steps(settings.scan_fraction)
            scan_mask = active_mask & (space.best_size <= settings.max_scan_size)
            scanner.scan_images(problem.limit_budget(limit), scan_mask, within=1)
        drop_fraction = SETTINGS.swap.later_drop_fraction
        self._run_swaps(active_mask & ~gradient_free_mask, self._round_passes, drop_fraction)
        if scanner:
            scanner.scan_images(problem, active_mask & (space.best_size == 2), within=1)

        self.size_ratio = (space.best_size / initial_size).where(active_mask, self.size_ratio)
        self._select_strategies(active_mask)
        self.round_count += 1

    def run_fixed_size_search(
        self,
        mask: Tensor,
        sizes: Sequence[int],
        pass_limit: Tensor | int,
        *,
        required_mask: Tensor | bool,
        abort: bool,
    ) -> None:
        """Search at `sizes` on the images in `mask`, until their total passes reach `pass_limit`.

        Outside `required_mask`, it runs only where the model suppresses outliers. With `abort`, an
        image whose margin stays far from zero stops early.
        """
        min_size = 2 if self._scanner else 1
        max_size = min(SETTINGS.fixed_size.max_size, self.space.weights.shape[1])
        if not (sizes := [size for size in sizes if min_size <= size <= max_size]):
            return
        space = replace(self.space, problem=self._problem.limit_budget(pass_limit))
        min_passes = 4 * SETTINGS.outlier_probe.sample_count  # the probe, and as many queries
        mask = mask & space.get_active_mask(min_passes) & (space.best_size > sizes[0])
        if (unprobed := mask & ~(self._is_probed | required_mask)).any():
            self._suppresses_outliers[unprobed] = is_suppressing_outliers(space[unprobed])
            self._is_probed |= unprobed
        mask = mask & (self._suppresses_outliers | required_mask)
        if not len(indices := mask.nonzero()[:, 0]):
            return
        self._fixed_size = self._fixed_size or FixedSizeState.from_clean(space, sizes[-1])
        self._fixed_size.space, initial_size = space, space.best_size
        state = self._fixed_size[indices]
        search_fixed_size(state, indices.new_tensor(sizes), abort=abort)
        self._fixed_size[indices] = state
        self.improved_by_queries |= (has_improved := space.best_size < initial_size)
        self.space = replace(space, problem=self._problem)
        # A success at a reported size often has redundant units.
        self._local_search.space = self.space
        self._resume_from_best(mask := has_improved & ~self.gradient_free_mask)
        self._run_swaps(mask, SETTINGS.fixed_size.swap_steps, SETTINGS.swap.later_drop_fraction)

    def _select_strategies(self, mask: Tensor) -> None:
        """Repeat a strategy that made progress, and otherwise take the next in STRATEGY_ORDER."""
        self._strategy_index += mask & (self.size_ratio >= SETTINGS.schedule.shrink_threshold)
        order = self._strategy_index.new_tensor(STRATEGY_ORDER)
        self._strategy = order[self._has_grow_failed.long(), self._strategy_index % order.shape[1]]
        cannot_anneal = ~self.space.is_fooled & (self._strategy == _ANNEAL)
        self._strategy.masked_fill_(self.gradient_free_mask | cannot_anneal, _QUERY)

    def _restart_by_annealing(self, mask: Tensor) -> None:
        settings, space = SETTINGS.schedule, self.space
        strength = compute_smoothing_strength(space.problem.threat_model.eps)
        small_eps_fraction = settings.small_eps_anneal_fraction
        fraction = small_eps_fraction + (settings.anneal_fraction - small_eps_fraction) * strength
        step_count = self._count_steps(fraction)
        mask = mask & space.get_active_mask(2 * (step_count + settings.warmup_steps) + 2)
        if not len(indices := mask.nonzero()[:, 0]):
            return
        factors = settings.temperature_factors
        state = anneal_mask(
            space[indices],
            step_count,
            randomize_classes=self.round_count > 0,
            temperature_factor=factors[self.round_count % len(factors)],
        )
        swap_units(state, settings.warmup_steps, drop_fraction=SETTINGS.swap.later_drop_fraction)
        old_estimate = self._local_search.estimate_required_size()[indices]
        # The new set also wins if it reached a size below the old estimate, and then moved on.
        is_better = state.estimate_required_size() <= old_estimate
        winners = (is_better | (state.space.best_size + 1 < old_estimate)).nonzero()[:, 0]
        self._local_search[indices[winners]] = state[winners]

    def _restart_by_trimming(self, mask: Tensor) -> None:
        if (mask := mask & self.space.get_active_mask(2)).any():
            step_count = self._count_steps(SETTINGS.schedule.trim_fraction)
            self.gradient_free_mask[mask] = trim_dense_delta(self.space[mask], step_count)
            self._resume_from_best(mask)

    def _restart_by_queries(self, mask: Tensor) -> None:
        settings, space = SETTINGS.schedule, self.space
        initial_size = space.best_size
        guided_mask, unguided_mask = mask & ~self.gradient_free_mask, mask & self.gradient_free_mask
        self._run_queries(
            guided_mask, self._count_steps(settings.query_fraction), use_gradient=True
        )
        self._run_queries(unguided_mask, self._count_steps(settings.initial_query_fraction))
        if (unfooled := unguided_mask & ~space.is_fooled & space.get_active_mask(2)).any():
            search_rectangles(space[unfooled], self._count_steps(settings.rectangle_fraction))
        unfooled = unguided_mask & ~space.is_fooled & space.get_active_mask(1)
        if self.round_count and unfooled.any():
            initialize_from_batch_image(space[unfooled])
        self._run_queries(unguided_mask, self._round_passes)
        self.improved_by_queries |= space.best_size < initial_size
        self._resume_from_best(guided_mask)

    def _run_queries(self, mask: Tensor, step_count: int, *, use_gradient: bool = False) -> None:
        space = self.space
        if not len(indices := (mask & space.get_active_mask(1)).nonzero()[:, 0]):
            return
        self._query_search = self._query_search or QuerySearchState.from_clean(space)
        self._query_search.space = space
        state = self._query_search[indices]
        prior = torch.ones_like(state.space.weights)
        if use_gradient:
            gains = state.space.compute_corners(self._local_search.gradient_ema[indices])[1]
            prior = gains + SETTINGS.query.min_position_weight * gains.mean(1, keepdim=True) + 1e-20
        search_by_queries(state, step_count, prior)
        self._query_search[indices] = state

    def _resume_from_best(self, mask: Tensor) -> None:
        """Move the local search to the best example, where another phase has found a better one."""
        space, state, best_size = self.space, self._local_search, self.space.best_size
        is_worse = (state.size > best_size) | (state.estimate_required_size() > best_size + 1)
        if (mask := mask & is_worse & space.is_fooled & space.get_active_mask(4)).any():
            subspace = space[mask]
            state[mask] = LocalSearchState.from_delta(subspace, subspace.get_best_delta())

    def _run_swaps(self, mask: Tensor, step_count: int, drop_fraction: float) -> None:
        if len(indices := (mask & self.space.is_fooled).nonzero()[:, 0]):
            state, stop_size = self._local_search[indices], 2 if self._scanner else 0
            swap_units(state, step_count, drop_fraction=drop_fraction, stop_size=stop_size)
            self._local_search[indices] = state
