"""The trim phase: projected gradient descent from a dense perturbation to a sparse one.

It finds values inside the bounds, whereas the grow and anneal phases start at the corners.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import (
    BatchedState,
    SearchSpace,
    create_top_k_mask,
    run_steps,
)
from sparsegan.criteria import Outputs
from sparsegan.engine import SIZE_NOT_FOUND


@dataclass
class _TrimState(BatchedState):
    space: SearchSpace
    delta: Tensor  # of every unit, selected or not
    momentum: Tensor
    sizes: Tensor  # the number of selected units, as floats
    min_margin: Tensor
    is_gradient_misleading: Tensor


def trim_dense_delta(space: SearchSpace, step_count: int, *, is_first_set: bool = False) -> Tensor:
    """Run up to `step_count` steps, and return where the gradient failed to lower the margin."""
    settings, unit_count, eps = (
        SETTINGS.trim,
        space.weights.shape[1],
        space.problem.threat_model.eps,
    )
    criterion = space.problem.criterion

    def compute_first_set_loss(outputs: Outputs, indices: Tensor) -> Tensor:
        """Until a success, a sharp loss lowers one output at a time and raises the others."""
        temperature = settings.first_set_temperature
        smooth = temperature * criterion.compute_tempered_losses(outputs, indices, temperature)
        is_fooled = space.problem.history.sizes[indices] < SIZE_NOT_FOUND
        return criterion.compute_losses(outputs, indices).where(is_fooled, smooth)

    def run_step(state: _TrimState, step: int) -> None:
        space, cosine = state.space, (1 + math.cos(math.pi * step / step_count)) / 2
        final_ratio = settings.final_step_size_ratio
        step_size = eps * settings.initial_step_size * (final_ratio + (1 - final_ratio) * cosine)
        space.clamp_delta(state.delta.sub_(state.momentum, alpha=max(step_size, 1)))
        counts, scores = state.sizes.round(), state.delta.square().sum(1).mul_(space.weights)
        selected = create_top_k_mask(scores, counts, int(counts.max()))[:, None]
        objective = compute_first_set_loss if is_first_set else criterion.compute_losses
        outcome = space.evaluate_delta((state.delta * selected).round_(), objective)

        state.delta *= selected.clamp_(min=settings.inactive_decay)
        state.momentum.lerp_(_project_gradient(state, outcome.gradient), 1 - settings.momentum)
        final_fraction = settings.final_drop_fraction
        drop_fraction = final_fraction + (settings.initial_drop_fraction - final_fraction) * cosine
        smaller = (state.sizes * (1 - drop_fraction)).minimum(counts - 1)
        needs_growth = ~space.is_fooled & (step >= settings.check_step // 2)
        regrowth_factor = 1 + drop_fraction * settings.regrowth_ratio
        larger = state.sizes * torch.where(needs_growth, settings.growth_factor, regrowth_factor)
        state.sizes = smaller.where(outcome.fooled, larger).clamp(1, unit_count)
        state.min_margin = state.min_margin.minimum(outcome.margin)
        if step == settings.check_step:
            gains = space.compute_corners(space.get_clean_gradient())[1]
            min_decrease = settings.min_decrease_ratio * gains.sum(1).minimum(space.margin)
            state.is_gradient_misleading = space.margin - state.min_margin < min_decrease

    def get_active_mask(state: _TrimState) -> Tensor:
        return state.space.get_active_mask(2) & ~state.is_gradient_misleading

    zeros = torch.zeros_like(space.lower_delta)
    fraction = settings.initial_fraction
    if is_first_set:
        fraction = min(fraction, settings.first_set_fraction * 255 / eps)
    sizes = torch.full_like(space.margin, max(fraction * unit_count, 1))
    state = _TrimState(space, zeros, zeros, sizes, space.margin.clone(), sizes < 0)
    state.momentum = _project_gradient(state, space.get_clean_gradient())
    run_steps(run_step, state, get_active_mask, step_count)
    return state.is_gradient_misleading


def _project_gradient(state: _TrimState, gradient: Tensor) -> Tensor:
    """Zero the entries that point beyond an active bound, and scale the largest to 1."""
    bounds = torch.where(gradient > 0, state.space.lower_delta, state.space.upper_delta)
    gradient = gradient * (bounds != state.delta)
    return gradient.div_(gradient.abs().amax((1, 2), keepdim=True).clamp_min_(1e-30))
