"""A long run of every phase of GreedySwap, with a measure of convergence, for published results."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from sparsegan.attacks.base import Attack, FlagMasks
from sparsegan.attacks.greedyswap.filter_probe import find_transmitted_bounds
from sparsegan.attacks.greedyswap.label_search import exclude_images, search_label_only_images
from sparsegan.attacks.greedyswap.schedule import PhaseScheduler, compute_round_limits
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import SearchSpace
from sparsegan.attacks.sizes import get_default_sizes
from sparsegan.engine import SIZE_NOT_FOUND, Flag, Problem
from sparsegan.engine.surrogates import compute_smoothing_strength

# The fraction by which the last half of the passes lowered a size: its lower bound, and its label.
_LATE_DECREASE_BINS = {
    Flag.LATE_DECREASE_SMALL: (0.0, "by up to 10%"),
    Flag.LATE_DECREASE_MEDIUM: (0.1, "by 10% to 25%"),
    Flag.LATE_DECREASE_LARGE: (0.25, "by over 25%"),
}


@dataclass(kw_only=True)
class Audit(Attack):
    """GreedySwap's rounds, with and without gradients, until the budget ends.

    Args:
        budget: The maximum number of passes per image.
    """

    budget: int = 2000

    def needs_gradients(self) -> bool:
        return False

    def get_smoothing_strength(self) -> float:
        return compute_smoothing_strength(self.eps)

    def get_tested_sizes(self) -> range:
        return range(min(self.at or [1]), SIZE_NOT_FOUND)

    def search(self, problem: Problem) -> FlagMasks:
        half_budget, target_size = self.budget // 2, self.get_tested_sizes()[0]
        label_space = SearchSpace.from_problem(problem, target_size=target_size)
        label_mask = search_label_only_images(label_space, self.budget)
        problem = exclude_images(problem, label_mask)
        if filtered := find_transmitted_bounds(problem):
            scheduler = _start_search(
                SearchSpace.from_problem(filtered, target_size=target_size), half_budget
            )
            self._run_half(scheduler, 0, half_budget)
        scheduler = _start_search(
            SearchSpace.from_problem(problem, target_size=target_size), half_budget
        )
        self._run_half(scheduler, 0, half_budget)
        halfway_sizes = problem.sizes
        if label_mask.any():  # their search has already spent both halves
            histories = problem.history.list_improvements(halfway_sizes)
            for index in label_mask.nonzero()[:, 0].tolist():
                sizes = (size for passes, size in histories[index] if passes <= half_budget)
                halfway_sizes[index] = min(sizes, default=SIZE_NOT_FOUND)
        self._run_half(scheduler, half_budget, self.budget)
        decrease = (halfway_sizes - problem.sizes) / halfway_sizes
        bounds = decrease.new_tensor([bound for bound, _ in _LATE_DECREASE_BINS.values()])
        bins = torch.bucketize(decrease, bounds)
        return {
            Flag.GRADIENT_FREE: (scheduler.gradient_free_mask & problem.attackable_mask)
            | label_mask,
            Flag.IMPROVED_BY_QUERIES: scheduler.improved_by_queries,
            **{flag: bins == index for index, flag in enumerate(_LATE_DECREASE_BINS, 1)},
        }

    def _run_half(self, scheduler: PhaseScheduler, start: int, end: int) -> None:
        """Spend the passes from `start` to `end`. With `at`, most go to the fixed-size search."""
        mask, limits = scheduler.space.problem.attackable_mask, compute_round_limits(end - start)
        scheduler.run_round(mask, start + limits[0])
        sizes = self.at or get_default_sizes(scheduler.space.weights.shape[1])
        fixed_size_passes = int(SETTINGS.fixed_size.budget_fraction * (limits[-1] - limits[0]))
        scheduler.run_fixed_size_search(
            mask,
            sizes,
            start + limits[0] + fixed_size_passes,
            required_mask=bool(self.at),
            abort=not self.at,
        )
        for limit in limits[1:]:
            scheduler.run_round(mask, start + limit)

    def collect_warnings(self, counts: Mapping[str, int], fooled_count: int) -> list[str]:
        by_label = {label: counts.get(flag, 0) for flag, (_, label) in _LATE_DECREASE_BINS.items()}
        details = ", ".join(f"{label} on {count}" for label, count in by_label.items() if count)
        convergence = (
            f"The last half of the passes lowered the size on {sum(by_label.values())} of "
            f"{fooled_count} fooled images{f': {details}' if details else ''}."
        )
        return [*super().collect_warnings(counts, fooled_count), convergence]


def _start_search(space: SearchSpace, pass_count: int) -> PhaseScheduler:
    scheduler = PhaseScheduler(space, compute_round_limits(pass_count)[0])
    scheduler.grow_first_sets()
    return scheduler
