"""The options and the budget of GreedySwap."""

from dataclasses import dataclass, replace

from torch import Tensor

from sparsegan.attacks.base import FlagMasks
from sparsegan.attacks.greedyswap.filter_probe import find_transmitted_bounds
from sparsegan.attacks.greedyswap.hide import search_against_critics
from sparsegan.attacks.greedyswap.label_search import exclude_images, search_label_only_images
from sparsegan.attacks.greedyswap.schedule import PhaseScheduler, compute_round_limits
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import SearchSpace
from sparsegan.attacks.guided import MapGuided
from sparsegan.attacks.sizes import get_default_sizes
from sparsegan.distortion import HidingMap
from sparsegan.engine import SIZE_NOT_FOUND, Flag, Problem
from sparsegan.engine.surrogates import compute_smoothing_strength
from sparsegan.utils.errors import UserError


@dataclass(kw_only=True)
class GreedySwap(MapGuided):
    """Minimizes the number of changed pixels, with or without gradients, and keeps its best result.

    Args:
        budget: The most passes per image, including verification. By default 200, and more for an
            image that is not yet fooled, has no gradient, is still improving, is just above a size
            in `at`, or whose model filters or suppresses outliers.
        enough: Stop on an image once it is fooled with at most this many pixels. It also stops at
            the smallest size in `at`.
    """

    budget: int | None = None
    enough: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.enough < 1:
            raise UserError(f"enough must be at least 1, not {self.enough}.")

    def needs_gradients(self) -> bool:
        return False

    def get_smoothing_strength(self) -> float:
        return compute_smoothing_strength(self.list_amplitudes()[0])

    def get_max_passes(self) -> int:
        return self.budget or SETTINGS.schedule.max_passes

    def get_tested_sizes(self) -> range:
        return range(max(self.enough, min(self.at or [1])), SIZE_NOT_FOUND)

    def _get_critic_map(self) -> HidingMap | None:
        """Return the map if its critics apply: they score achromatic perturbations of pixels."""
        is_applicable = self.stealth and self.unit == "pixels" and self.grey is not False
        return self.map if is_applicable and isinstance(self.map, HidingMap) else None

    def uses_map_penalty(self) -> bool:
        return bool(self.hidden and self._get_critic_map())

    def search_stage(self, problem: Problem, rho: Tensor | None, passes: int) -> FlagMasks:
        weights = self.compute_weights(problem.threat_model, rho)
        space = SearchSpace.from_problem(problem, weights, self.get_tested_sizes()[0])
        label_mask = search_label_only_images(space, self.budget or SETTINGS.labels.max_passes)
        space.problem = problem = exclude_images(problem, label_mask)
        if rho is not None and (critic_map := self._get_critic_map()):
            if (mask := problem.diagnostics.usable & space.get_active_mask(2)).any():
                round_passes = passes if self.budget else SETTINGS.schedule.round_passes
                search_against_critics(
                    space[mask],
                    critic_map,
                    rho[mask],
                    max(int(SETTINGS.hide.step_fraction * (round_passes - 4)), 1),
                    self.stealth,
                    low_amplitude=problem.threat_model.eps != self.eps,
                )
            problem = replace(problem, attackable_mask=problem.attackable_mask & ~space.is_fooled)
        if not problem.attackable_mask.any():
            return {Flag.GRADIENT_FREE: label_mask}
        # The passes of earlier stages do not count toward the limits of a later one.
        has_stages = self.hidden or self._get_critic_map()
        initial_passes = problem.history.count_passes() * bool(has_stages)
        if not has_stages and (filtered := find_transmitted_bounds(problem)):
            filtered = filtered.limit_budget(int(SETTINGS.filter_probe.budget_fraction * passes))
            filtered_space = SearchSpace.from_problem(filtered, weights, space.target_size)
            self._run_rounds(filtered_space, passes, problem.history.count_passes())
            # The full bounds follow, since clusters of pixels can defeat a filter too.
            initial_passes = problem.history.count_passes() * filtered.attackable_mask
        flags = self._run_rounds(replace(space, problem=problem), passes, initial_passes)
        return flags | {Flag.GRADIENT_FREE: flags[Flag.GRADIENT_FREE] | label_mask}

    def _run_rounds(self, space: SearchSpace, passes: int, initial_passes: Tensor) -> FlagMasks:
        """Search for `passes` after `initial_passes`, or by default until the sizes converge."""
        problem, active_mask = space.problem, space.problem.attackable_mask
        limits = compute_round_limits(max(passes, 1) if self.budget else self.get_max_passes())
        scheduler = PhaseScheduler(space, limits[0])
        scheduler.grow_first_sets()
        for limit in limits:
            scheduler.run_round(active_mask, initial_passes + limit)
            if problem.threat_model.eps != self.eps:  # the next stage takes the unfooled images
                active_mask = active_mask & space.is_fooled
            if limit == limits[0] and not self.hidden:
                initial_passes = initial_passes + self._search_reported_sizes(
                    scheduler, problem.attackable_mask, initial_passes + limit, passes - limit
                )
            active_mask = active_mask & space.get_active_mask(1)
            if not self.budget:
                is_undecided = _is_near_reported_size(space.best_size, self.at, limit)
                active_mask &= _needs_more_passes(scheduler, limit) | is_undecided
            if not active_mask.any():
                break
        return {Flag.GRADIENT_FREE: scheduler.gradient_free_mask & problem.attackable_mask}

    def _search_reported_sizes(
        self, scheduler: PhaseScheduler, mask: Tensor, spent_passes: Tensor, remaining_passes: int
    ) -> Tensor:
        """Run the fixed-size search, and return the passes that the later rounds do not count."""
        settings, space = SETTINGS.fixed_size, scheduler.space
        pass_count = (
            int(settings.budget_fraction * remaining_passes) if self.budget else settings.max_passes
        )
        sizes = [
            k
            for k in self.at or get_default_sizes(space.weights.shape[1])
            if k >= space.target_size
        ]
        initial_size, initial_passes = space.best_size, space.problem.history.count_passes()
        # The sizes that the caller names may decide a gate, so they do not depend on the probe.
        ratios = initial_size[:, None] / initial_size.new_tensor(self.at or ())
        is_required = ((ratios > 1) & (ratios <= settings.max_required_ratio)).any(1)
        scheduler.run_fixed_size_search(
            mask, sizes, spent_passes + pass_count, required_mask=is_required, abort=True
        )
        # Where it has not beaten the gradient phases, it must not take their passes.
        return (space.problem.history.count_passes() - initial_passes) * (
            space.best_size == initial_size
        )


def _needs_more_passes(scheduler: PhaseScheduler, pass_count: int) -> Tensor:
    """Return the images for which the default budget extends beyond `pass_count`."""
    settings, space = SETTINGS.schedule, scheduler.space
    # A large reduction in the first round indicates many local minima.
    is_first_round = scheduler.round_count == 1
    threshold = (
        settings.first_round_shrink_threshold if is_first_round else settings.shrink_threshold
    )
    is_improving = (scheduler.size_ratio < threshold) & (space.best_size > 2)
    mask = ~space.is_fooled | scheduler.gradient_free_mask | is_improving
    # Without an eps or a mask a success exists, so the search continues until it finds one.
    is_unconstrained = (space.upper_delta - space.lower_delta).amax(1).amin(1) == 255
    return (mask & (pass_count < settings.max_extended_passes)) | (
        ~space.is_fooled & is_unconstrained
    )


def _is_near_reported_size(
    best_size: Tensor, at: tuple[int, ...] | None, pass_count: int
) -> Tensor:
    """Return the images that another round is likely to reduce to a size in `at`."""
    settings, sizes = SETTINGS.schedule, best_size.new_tensor(at or ())
    remaining = 1 - pass_count / settings.max_extended_passes
    max_excess = ((settings.undecided_range * sizes.sqrt() + 0.1 * sizes) * remaining).ceil()
    excess = best_size[:, None] - sizes
    return ((excess > 0) & (excess <= max_excess)).any(1)
