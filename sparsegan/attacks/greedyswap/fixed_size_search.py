"""A gradient-free local search over sets of a fixed size, for models whose gradients mislead.

Shrinking a larger set spends its passes on sizes that no metric reports. This search keeps exactly
the reported size, and changes one unit per candidate. Related: Sparse-RS (Croce et al., AAAI 2022).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.pair_ranking import count_ranked_pairs, rank_adjacent_pairs
from sparsegan.attacks.greedyswap.query import sample_neighbors, sample_positions
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import BatchedState, SearchSpace, run_steps


@dataclass
class FixedSizeState(BatchedState):
    """The current set of each image, in slots. Only the first `size` slots are applied."""

    space: SearchSpace
    size: Tensor  # 0 before the first search
    positions: Tensor  # (images, slots): unit indices
    amplitudes: Tensor  # (images, values per unit, slots): from -1 (lower bound) to 1 (upper bound)
    margin: Tensor  # at the current set; infinite until it is evaluated
    min_margin: Tensor  # at the current size, over all restarts
    size_query_count: Tensor  # at the current size, over all restarts
    query_count: Tensor  # since the last restart
    stalled_count: Tensor  # queries since the margin last fell by `min_relative_decrease`
    # From `rank_adjacent_pairs`. There are no pairs unless the model preprocesses its input.
    pair_positions: Tensor
    pair_signs: Tensor
    pair_cursor: Tensor  # the number of pairs proposed so far

    @classmethod
    def from_clean(cls, space: SearchSpace, slot_count: int) -> FixedSizeState:
        image_count, values_per_unit, _ = space.lower_delta.shape
        has_pairs = space.problem.has_preprocessing and slot_count > 1
        pair_count = count_ranked_pairs(space) if has_pairs else 0
        return cls(
            space,
            size=torch.zeros_like(space.indices),
            positions=space.indices.new_zeros(image_count, slot_count),
            amplitudes=space.margin.new_zeros(image_count, values_per_unit, slot_count),
            margin=torch.full_like(space.margin, torch.inf),
            min_margin=space.margin.clone(),
            size_query_count=torch.zeros_like(space.indices),
            query_count=torch.zeros_like(space.indices),
            stalled_count=torch.zeros_like(space.indices),
            pair_positions=space.indices.new_zeros(image_count, pair_count, 2),
            pair_signs=space.margin.new_zeros(image_count, pair_count, values_per_unit),
            pair_cursor=torch.zeros_like(space.indices),
        )


def _select_search_sizes(best_size: Tensor, sizes: Tensor) -> Tensor:
    """Return the largest of the ascending `sizes` below each best size, or 0 if there is none."""
    return torch.cat([sizes.new_zeros(1), sizes])[torch.searchsorted(sizes, best_size)]


def search_fixed_size(state: FixedSizeState, sizes: Tensor, *, abort: bool) -> None:
    """Search until the budget ends, at the largest of `sizes` below each best size.

    It resumes from `state`, which it updates. After a success it continues at the next size.
    With `abort`, an image whose margin stays far from zero stops early.
    """
    settings = SETTINGS.fixed_size

    late_count = settings.late_candidates if abort else settings.exhaustive_late_candidates

    def get_active_mask(state: FixedSizeState) -> Tensor:
        space = state.space
        mask = space.get_active_mask(late_count) & (space.best_size > sizes[0])
        if not abort:
            return mask
        progress = state.size_query_count / settings.max_queries
        is_far = state.min_margin > settings.abort_margin * (1 - progress) * space.margin
        return mask & ~(is_far & (state.size_query_count > settings.min_queries))

    def run_step(state: FixedSizeState, step: int) -> None:
        is_early = step < settings.early_steps
        candidate_count = settings.early_candidates if is_early else late_count
        space, size = state.space, _select_search_sizes(state.space.best_size, sizes)
        is_resized = size != state.size
        # A smaller size starts from a subset of the current set.
        restarts = (state.size == 0) | (
            state.stalled_count > settings.stalled_queries_per_unit * size
        )
        state.min_margin = space.margin.where(is_resized, state.min_margin)
        state.size_query_count = (state.size_query_count + candidate_count) * ~is_resized
        state.size, state.margin = size, state.margin.masked_fill(restarts | is_resized, torch.inf)
        state.query_count, state.stalled_count = (
            (count + candidate_count) * ~restarts
            for count in (state.query_count, state.stalled_count)
        )
        positions, amplitudes = _propose_sets(state, restarts, candidate_count)
        if state.pair_positions.shape[1]:
            _insert_pairs(state, positions, amplitudes)
        margins, winners = _evaluate_sets(state, positions, amplitudes).min(1)
        accepted = (margins <= state.margin) | restarts
        has_progressed = (
            margins < state.margin - settings.min_relative_decrease * state.margin.abs()
        )
        rows = torch.arange(len(winners), device=winners.device)
        state.positions = positions[rows, winners].where(accepted[:, None], state.positions)
        state.amplitudes = amplitudes[rows, winners].where(
            accepted[:, None, None], state.amplitudes
        )
        state.margin = margins.where(accepted, state.margin)
        state.min_margin = state.min_margin.minimum(margins)
        state.stalled_count *= ~(has_progressed | is_resized)

    if state.pair_positions.shape[1] and (mask := get_active_mask(state) & (state.size == 0)).any():
        state.pair_positions[mask], state.pair_signs[mask] = rank_adjacent_pairs(state.space[mask])
    max_passes = int(state.space.problem.get_remaining_passes().max())
    run_steps(run_step, state, get_active_mask, max_passes)


def _propose_sets(state: FixedSizeState, restarts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the positions and amplitudes of each image's `count` candidates, along dimension 1.

    A candidate changes one slot of the current set, or all slots where `restarts` is true.
    """
    space, settings = state.space, SETTINGS.fixed_size
    _, values_per_unit, slot_count = state.amplitudes.shape
    color_count = 1 if space.problem.threat_model.achromatic else values_per_unit
    uniform = space.draw_uniform(count * (7 + slot_count * (1 + color_count)))
    move_draws, slot_draws = uniform[:, : 7 * count], uniform[:, 7 * count :]
    move, slot, reference, row, column, copy, scale = move_draws.unflatten(1, (7, count)).unbind(1)
    slot_draws = slot_draws.unflatten(1, (count, 1 + color_count, slot_count))
    cdf = space.weights.cumsum(1)
    random_positions = sample_positions(cdf, slot_draws[:, :, 0].flatten(1)).view(
        -1, count, slot_count
    )
    random_corners = (slot_draws[:, :, 1:] - 0.5).sign().expand(-1, -1, values_per_unit, -1)

    slot, reference = ((draw * state.size[:, None]).long() for draw in (slot, reference))
    progress = (state.query_count / settings.exploration_queries).clamp(max=1)[:, None]
    is_rescaled = move < settings.rescale_probability * progress
    keeps_position = move < settings.rescale_probability * progress + settings.recolor_probability
    is_local = move > 1 - settings.local_probability * progress
    neighbors = sample_neighbors(space, state.positions.gather(1, reference), row, column)
    old_positions = state.positions[:, None].expand_as(random_positions)
    new_positions = neighbors[..., None].where(is_local[..., None], random_positions)
    new_positions = old_positions.where(keeps_position[..., None], new_positions)

    old_amplitudes = state.amplitudes[:, None].expand_as(random_corners)
    copied = state.amplitudes.gather(2, reference[:, None].expand(-1, values_per_unit, -1)).mT
    is_copied = ~keeps_position & (copy < settings.copy_probability)
    new_amplitudes = copied[..., None].where(is_copied[..., None, None], random_corners)
    # Half of the values get a new magnitude, which is the bound with probability 1/3.
    magnitudes = (1.5 * scale).clamp(max=1)[..., None, None]
    rescaled = (old_amplitudes.sign() * magnitudes).where(random_corners > 0, old_amplitudes)
    new_amplitudes = rescaled.where(is_rescaled[..., None, None], new_amplitudes)

    is_changed = torch.arange(slot_count, device=slot.device) == slot[..., None]
    positions = new_positions.where(is_changed, old_positions)
    amplitudes = new_amplitudes.where(is_changed[:, :, None], old_amplitudes)
    return (
        random_positions.where(restarts[:, None, None], positions),
        random_corners.where(restarts[:, None, None, None], amplitudes),
    )


def _insert_pairs(state: FixedSizeState, positions: Tensor, amplitudes: Tensor) -> None:
    """Move two slots of some candidates to the next ranked pairs, in place."""
    settings, (_, candidate_count, values_per_unit, _) = SETTINGS.fixed_size, amplitudes.shape
    uniform = state.space.draw_uniform(candidate_count, 2 + values_per_unit)
    size = state.size[:, None]
    is_paired = (uniform[..., 0] < settings.pair_probability) & (size > 1)
    cursors = state.pair_cursor[:, None] + is_paired.cumsum(1) - 1
    state.pair_cursor = cursors[:, -1] + 1
    pair_count = state.pair_positions.shape[1]
    ranks = (cursors % pair_count)[..., None]
    signs = state.pair_signs.take_along_dim(ranks, 1)
    if not state.space.problem.threat_model.achromatic:  # later cycles try other corners
        is_flipped = uniform[..., 2:] < settings.pair_flip_probability
        signs = signs.where(~is_flipped | (cursors < pair_count)[..., None], -signs)

    slots = (uniform[..., 1] * size).long()[..., None] + torch.arange(2, device=size.device)
    slots %= size.clamp(min=2)[..., None]
    pairs = state.pair_positions.take_along_dim(ranks, 1)
    positions.scatter_(2, slots, pairs.where(is_paired[..., None], positions.gather(2, slots)))
    slots = slots[:, :, None].expand(-1, -1, values_per_unit, -1)
    values = signs[..., None].where(is_paired[..., None, None], amplitudes.gather(3, slots))
    amplitudes.scatter_(3, slots, values)


def _evaluate_sets(state: FixedSizeState, positions: Tensor, amplitudes: Tensor) -> Tensor:
    """Return the margins of the candidates, shape (images, candidates)."""
    space, (image_count, candidate_count, slot_count) = state.space, positions.shape
    owners = torch.arange(image_count, device=positions.device).repeat_interleave(candidate_count)
    positions, amplitudes = positions.flatten(0, 1), amplitudes.flatten(0, 1)
    # A position that occurs twice takes its first slot, so that the sum below is deterministic.
    is_repeated = (positions[:, :, None] == positions[:, None]).tril(-1).any(2)
    is_applied = torch.arange(slot_count, device=owners.device) < state.size[owners, None]
    lower, upper = (
        x[owners[:, None], :, positions].mT for x in (space.lower_delta, space.upper_delta)
    )
    values = (amplitudes.abs() * upper.where(amplitudes > 0, lower)).round_()
    values *= (is_applied & ~is_repeated)[:, None]
    indices, units = positions[:, None].expand_as(values), space.problem.threat_model.units

    def build_images(selection: Tensor | slice) -> Tensor:
        clean = space.clean[owners[selection]]
        delta = clean.new_zeros(len(clean), *space.lower_delta.shape[1:])
        return clean.add_(
            units.ungroup_values(delta.scatter_add_(2, indices[selection], values[selection]))
        )

    outcome = space.problem.evaluate(space.indices[owners], build_images)
    return outcome.margin.nan_to_num(torch.inf).view(image_count, candidate_count)
