"""The query phase: a gradient-free local search, with one forward pass per step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import BatchedState, SearchSpace, run_steps
from sparsegan.engine import SIZE_NOT_FOUND, Outcome


@dataclass
class QuerySearchState(BatchedState):
    """The current set of perturbed units of each image."""

    space: SearchSpace
    delta: Tensor
    margin: Tensor  # at `delta`
    position_cdf: Tensor  # (images, units): the unnormalized distribution of a global move
    rejection_counts: Tensor  # (images, units): rejected removals of each current unit
    swap_fraction: Tensor  # the most of the set that a step exchanges
    drop_fraction: Tensor  # of the set, removed after a success
    stalled_steps: Tensor  # at the current size, or before the first success
    last_best_size: Tensor  # when this search last ran

    @classmethod
    def from_clean(cls, space: SearchSpace) -> QuerySearchState:
        return cls(
            space,
            delta=torch.zeros_like(space.lower_delta),
            margin=space.margin.clone(),
            position_cdf=torch.zeros_like(space.weights),
            rejection_counts=torch.zeros_like(space.weights),
            swap_fraction=torch.full_like(space.margin, SETTINGS.query.max_fraction),
            drop_fraction=torch.full_like(space.margin, SETTINGS.query.initial_drop_fraction),
            stalled_steps=torch.zeros_like(space.indices),
            last_best_size=torch.full_like(space.indices, SIZE_NOT_FOUND),
        )


def search_by_queries(state: QuerySearchState, step_count: int, prior: Tensor | float = 1) -> None:
    """Grow a random set until it fools, then alternately drop and exchange units.

    It resumes from `state`, which it updates, or from a smaller success of another phase. `prior`,
    of shape (images, units), weights the positions of global moves.
    """
    space = state.space
    has_improved = space.best_size < state.last_best_size
    state.delta = space.get_best_delta().where(has_improved[:, None, None], state.delta)
    ranges = (space.upper_delta - space.lower_delta).sum(1)
    state.position_cdf = (space.weights * ranges * prior).cumsum(1)
    run_steps(_run_step, state, lambda state: state.space.get_active_mask(1), step_count)
    state.last_best_size = space.best_size


def _run_step(state: QuerySearchState, _: int) -> None:
    space, settings = state.space, SETTINGS.query
    is_fooled = space.is_fooled
    _revert_stalled_drops(state, is_fooled)
    support = state.delta.abs().sum(1) > 0
    size, unit_count = support.sum(1), support.shape[1]
    is_shrinking = size >= space.best_size
    swap_counts = (space.draw_uniform() * state.swap_fraction * size).long() + 1
    drop_counts = (state.drop_fraction * size).long() + 1
    drop_counts = drop_counts.where(is_shrinking, swap_counts * is_fooled)
    growth = (size * settings.growth_fraction).long() + 1
    add_counts = torch.where(is_fooled, swap_counts * ~is_shrinking, growth)
    slot_count, max_added = torch.stack([size.max() + 1, add_counts.max() + 1]).tolist()

    slots = _shuffle_support(state, support, min(max(slot_count, max_added), unit_count))
    ranks = torch.arange(slots.shape[1], device=slots.device)
    dropped = torch.zeros_like(support).scatter_(1, slots, ranks < drop_counts[:, None]) & support
    kept_delta = state.delta * ~dropped[:, None]
    delta = _add_random_units(state, kept_delta, slots, size, add_counts, max_added)
    outcome = space.evaluate_delta(delta, gradient=False)

    # After `greedy_steps` without a success, every second step is accepted, up to half the units.
    is_forced = ~is_fooled & (2 * size < unit_count)
    is_forced &= (state.stalled_steps >= settings.greedy_steps) & (state.stalled_steps % 2 == 0)
    accepted = is_shrinking | is_forced | outcome.fooled | (outcome.margin <= state.margin)
    state.rejection_counts = (state.rejection_counts + dropped) * ~(dropped & accepted[:, None])
    _adapt_fractions(state, outcome, is_shrinking)
    state.delta = delta.where(accepted[:, None, None], state.delta)
    state.margin = outcome.margin.where(accepted, state.margin)


def _revert_stalled_drops(state: QuerySearchState, is_fooled: Tensor) -> None:
    """Return to the best example where a drop has stalled, or has restored the clean margin."""
    space = state.space
    dropped_several = space.best_size - state.delta.abs().sum(1).count_nonzero(1) > 1
    is_stalled = dropped_several & (state.stalled_steps > SETTINGS.query.max_stalled_steps)
    reverts = is_fooled & (is_stalled | (state.margin == space.margin))
    reverts &= (state.stalled_steps > 0) | dropped_several | (space.best_size > 2)
    state.delta = space.get_best_delta().where(reverts[:, None, None], state.delta)
    halves = reverts & dropped_several
    state.drop_fraction = state.drop_fraction.where(~halves, state.drop_fraction / 2)


def _adapt_fractions(state: QuerySearchState, outcome: Outcome, is_shrinking: Tensor) -> None:
    """Raise the swap and drop fractions after steps that succeed, and lower the first otherwise."""
    settings = SETTINGS.query
    limits = settings.min_fraction, settings.max_fraction
    is_lower = outcome.margin < state.margin
    factor = torch.where(is_lower, settings.fraction_growth, settings.fraction_decay)
    state.swap_fraction = (state.swap_fraction * factor).clamp_(*limits)
    is_quick_success = outcome.fooled & (state.stalled_steps < settings.max_stalled_steps // 4)
    larger_fraction = (state.drop_fraction * settings.fraction_growth).clamp_(*limits)
    state.drop_fraction = larger_fraction.where(is_quick_success, state.drop_fraction)
    state.stalled_steps = (state.stalled_steps + 1) * ~(outcome.fooled | is_shrinking)


def _shuffle_support(state: QuerySearchState, support: Tensor, slot_count: int) -> Tensor:
    """Return unit indices (images, slot_count): the support in random order, then other units.

    A unit with more rejected removals tends to come later.
    """
    descending = torch.arange(support.shape[1], 0, -1, device=support.device)
    slots = (support * descending).topk(slot_count).indices
    keys = state.space.draw_uniform(slot_count).log()
    keys *= (1 + state.rejection_counts.gather(1, slots)).sqrt()
    order = keys.masked_fill_(~support.gather(1, slots), -torch.inf).argsort(1, descending=True)
    return slots.gather(1, order)


def _add_random_units(
    state: QuerySearchState,
    delta: Tensor,
    slots: Tensor,
    size: Tensor,
    add_counts: Tensor,
    max_added: int,
) -> Tensor:
    """Return `delta` with `add_counts` units at corners: in place, nearby, or anywhere."""
    space, settings, max_added = state.space, SETTINGS.query, min(max_added, slots.shape[1])
    values_per_unit = delta.shape[1]
    uniform = space.draw_uniform(max_added, 6 + values_per_unit)
    move_type, global_draw, row_draw, column_draw, copy_draw, slot_draw = uniform[..., :6].unbind(2)
    ranks = torch.arange(max_added, device=delta.device)
    has_reference = ranks < size[:, None]
    # A unit with more values has more to gain from recoloring.
    move_fraction = min(settings.small_unit_values / values_per_unit, 1)
    move_type = ((move_type - 1) / move_fraction + 1).where(has_reference, 1)
    is_recolored = move_type < settings.recolor_probability
    random_slots = slots.gather(1, (slot_draw * size[:, None]).long())
    references = slots[:, :max_added].where(move_type < settings.shift_probability, random_slots)
    global_positions = sample_positions(state.position_cdf, global_draw)
    neighbors = sample_neighbors(space, references, row_draw, column_draw)
    positions = neighbors.where(move_type < settings.cluster_probability, global_positions)
    positions = references.where(is_recolored, positions)

    index, reference_index = (
        x[:, None].expand(-1, values_per_unit, -1) for x in (positions, references)
    )
    value_draw = uniform[..., 6 : 7 if space.problem.threat_model.achromatic else None].mT
    lower, upper = space.lower_delta.gather(2, index), space.upper_delta.gather(2, index)
    was_upper = state.delta.gather(2, reference_index) == space.upper_delta.gather(
        2, reference_index
    )
    is_upper = value_draw * (upper - lower) < upper  # the farther bound is more likely
    is_copied = (copy_draw < settings.copy_probability) & has_reference
    is_upper = was_upper.where(is_copied[:, None], is_upper)
    flip_threshold = 1 - settings.flip_probability * move_fraction**0.5
    is_flipped = value_draw >= value_draw.amax(1, keepdim=True).clamp(max=flip_threshold)
    is_upper = (was_upper ^ is_flipped).where(is_recolored[:, None], is_upper)
    codes = (1 + is_upper.float()) * (ranks < add_counts[:, None])[:, None]  # 1: lower, 2: upper
    codes = torch.zeros_like(delta).scatter_reduce_(2, index, codes, "amax")
    return torch.where(codes > 0, space.upper_delta.where(codes > 1, space.lower_delta), delta)


def sample_positions(cdf: Tensor, uniform: Tensor) -> Tensor:
    """Return unit indices in the shape of `uniform`, from an unnormalized `cdf` per image."""
    return torch.searchsorted(cdf, uniform * cdf[:, -1:]).clamp_(max=cdf.shape[1] - 1)


def sample_neighbors(
    space: SearchSpace, positions: Tensor, row_draw: Tensor, column_draw: Tensor
) -> Tensor:
    """Return unit indices within `neighbor_radius` of `positions`, from two uniform draws."""
    row_count, column_count = space.problem.threat_model.units.grid_shape
    radius = SETTINGS.query.neighbor_radius
    row = positions // column_count % row_count + (row_draw * (2 * radius + 1)).long() - radius
    column = positions % column_count + (column_draw * (2 * radius + 1)).long() - radius
    plane_offset = positions - positions % (row_count * column_count)
    return (
        plane_offset
        + row.clamp_(0, row_count - 1) * column_count
        + column.clamp_(0, column_count - 1)
    )
