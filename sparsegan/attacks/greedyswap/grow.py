"""The grow phase: add the units with the largest first-order gain until the model is fooled."""

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.local_search import LocalSearchState, StepNoise
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import SearchSpace, run_steps


def grow_set(space: SearchSpace, step_count: int) -> LocalSearchState:
    """Return the state after up to `step_count` steps from the clean images."""

    def run_step(state: LocalSearchState, step: int) -> None:
        sizes = state.size + _compute_growth(state, step_count - step)
        max_size = int(sizes.max())
        noise = StepNoise.draw_noise(state.space, max_size)
        delta, _ = state.propose_delta(sizes, torch.zeros_like(sizes), max_size, 0, noise)
        state.apply_outcome(delta, state.space.evaluate_delta(delta), sizes > 0)

    state = LocalSearchState.from_clean(space)
    run_steps(run_step, state, _get_active_mask, step_count)
    return state


def _get_active_mask(state: LocalSearchState) -> Tensor:
    is_aborted = (state.size >= SETTINGS.grow.abort_size) & is_margin_increasing(state)
    return state.space.get_active_mask(2) & ~state.space.is_fooled & ~is_aborted


def is_margin_increasing(state: LocalSearchState) -> Tensor:
    """Return where the margin is at least the clean one, or the alignment is too low."""
    is_misaligned = state.compute_alignment() < SETTINGS.grow.min_alignment
    return (state.margin >= state.space.margin) | is_misaligned


def _compute_growth(state: LocalSearchState, remaining_steps: int) -> Tensor:
    """Return how many units to add to close `margin_fraction` of the margin, to first order.

    The growth rises as `remaining_steps` falls, because a success matters more than its size.
    """
    settings = SETTINGS.grow
    deadline_growth = settings.deadline_growth_factor / remaining_steps
    gains = state.space.compute_corners(state.gradient_ema)[1]
    gains.masked_fill_(state.delta.abs().sum(1) > 0, 0)
    max_growth = (state.size * (1 + 4 * deadline_growth)).long() + SETTINGS.swap.pool_size
    decreases = gains.topk(min(int(max_growth.max()), gains.shape[1])).values.cumsum(1)
    target = max(deadline_growth, settings.margin_fraction) * state.margin / state.gradient_norm
    growth = (decreases < target[:, None]).sum(1).minimum(max_growth) + 1
    return growth.maximum((state.size * max(deadline_growth, settings.min_growth)).ceil().long())
