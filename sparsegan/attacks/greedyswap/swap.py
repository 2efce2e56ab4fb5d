"""The swap phase: shrink the set below the best size, and exchange units until it fools again."""

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.local_search import LocalSearchState, StepNoise
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import run_steps


def swap_units(
    state: LocalSearchState, step_count: int, *, drop_fraction: float = 0, stop_size: int = 0
) -> None:
    """Run up to `step_count` steps, and update `state`.

    Args:
        drop_fraction: Of the set, removed after a success beyond its redundant units.
        stop_size: An image with at most this best size stops once it stalls.
    """
    settings, unit_count = SETTINGS.swap, state.delta.shape[2]
    max_size = int(state.space.best_size.clamp(max=unit_count).maximum(state.size).max())

    def run_step(state: LocalSearchState, _: int) -> None:
        sizes = _compute_next_sizes(state, drop_fraction).clamp(1, unit_count)
        is_resized = sizes != state.size
        state.stalled_steps = (state.stalled_steps + 1) * ~is_resized
        max_swaps = (sizes * state.step_size * settings.max_swap_fraction).clamp(min=1)
        noise = StepNoise.draw_noise(state.space, max_size)
        swap_counts = ((noise.swap_count * max_swaps).long() + 1) * ~is_resized
        delta, new_mask = state.propose_delta(sizes, swap_counts, max_size, 1, noise)
        outcome = state.space.evaluate_delta(delta)

        is_forced = is_resized | outcome.fooled
        tolerance = settings.acceptance_tolerance * state.space.margin / sizes
        accepted = is_forced | (outcome.margin < state.margin + tolerance)
        factor = torch.where(
            outcome.margin < state.margin, settings.step_size_growth, settings.step_size_decay
        ).masked_fill_(is_forced, 1)
        step_size = (state.step_size * factor).maximum(settings.min_step_units / sizes)
        state.step_size = step_size.clamp_(max=1)
        rejected_mask = new_mask * ~accepted[:, None]
        state.penalty.mul_(1 - settings.penalty_decay).lerp_(rejected_mask, rejected_mask / 2)
        state.apply_outcome(delta, outcome, accepted)

    def get_active_mask(state: LocalSearchState) -> Tensor:
        is_stalled = state.stalled_steps >= SETTINGS.schedule.warmup_steps
        return state.space.get_active_mask(2) & ~((state.space.best_size <= stop_size) & is_stalled)

    run_steps(run_step, state, get_active_mask, step_count)


def _compute_next_sizes(state: LocalSearchState, drop_fraction: float) -> Tensor:
    """Return the sizes of the next candidates, which are below the best sizes."""
    size, best_size, required = state.size, state.space.best_size, state.estimate_required_size()
    # After a success: drop the redundant units, but at most half.
    smaller = (
        (required.minimum(size) * (1 - drop_fraction)).ceil().long().clamp(size // 2, size - 1)
    )
    # After `max_stalled_steps` failures: grow at most halfway back to the best size.
    deficit = (required - size).ceil().clamp(1, 2**24).long().minimum((best_size - size + 1) // 2)
    larger = size + deficit * (state.stalled_steps >= SETTINGS.swap.max_stalled_steps)
    sizes = torch.where((size >= best_size) | (state.margin < 0), smaller, larger)
    return torch.where(size == 0, best_size // 2, sizes).minimum(best_size - 1)
