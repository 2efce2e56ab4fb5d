"""Rank pairs of adjacent units by their first-order gain.

A filter may remove every isolated unit, so that no move of a single unit changes the margin.
"""

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import SearchSpace

_NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1))  # (row, column); each pair occurs once


def count_ranked_pairs(space: SearchSpace) -> int:
    return min(SETTINGS.fixed_size.ranked_pairs, len(_list_adjacent_pairs(space)))


def rank_adjacent_pairs(space: SearchSpace) -> tuple[Tensor, Tensor]:
    """Return each image's best pairs, in descending order of gain relative to the margin.

    It takes two passes for each competing class after the first.

    Returns:
        The unit indices, shape (images, pairs, 2), and the bound (-1 or 1) that both units take,
        shape (images, pairs, values per unit).
    """
    pairs = _list_adjacent_pairs(space)
    pair_count = count_ranked_pairs(space)
    all_gains: list[Tensor] = []
    all_pairs, all_signs = [], []
    for margin, gradient in _compute_class_gradients(space):
        lower, upper = (
            (-gradient * bound)[:, :, pairs].sum(3)
            for bound in (space.lower_delta, space.upper_delta)
        )
        gains = lower.maximum(upper).sum(1) / margin.clamp(min=1e-6)[:, None]
        if not all_gains:  # random keys rank the pairs of an image without a gradient
            gains += 1e-12 * space.draw_uniform(len(pairs))
        gains, order = gains.where((space.weights[:, pairs] > 0).all(2), -1).topk(pair_count)
        all_gains.append(gains)
        all_pairs.append(pairs[order])
        all_signs.append((2.0 * (upper > lower) - 1).mT.take_along_dim(order[..., None], 1))
    order = torch.cat(all_gains, 1).topk(pair_count).indices[..., None]
    return (
        torch.cat(all_pairs, 1).take_along_dim(order, 1),
        torch.cat(all_signs, 1).take_along_dim(order, 1),
    )


def _list_adjacent_pairs(space: SearchSpace) -> Tensor:
    """Return the unit indices of all pairs, shape (pairs, 2)."""
    row_count, column_count = space.problem.threat_model.units.grid_shape
    units = torch.arange(space.weights.shape[1], device=space.weights.device)
    pairs = []
    for row_offset, column_offset in _NEIGHBOR_OFFSETS:
        rows = units // column_count % row_count + row_offset
        columns = units % column_count + column_offset
        first = units[(rows < row_count) & (columns >= 0) & (columns < column_count)]
        pairs.append(torch.stack([first, first + row_offset * column_count + column_offset], 1))
    return torch.cat(pairs)


def _compute_class_gradients(space: SearchSpace) -> list[tuple[Tensor, Tensor]]:
    """Return the clean margin and its gradient, against each of the nearest competing classes."""
    criterion, results = space.problem.criterion, [(space.margin, space.get_clean_gradient())]
    usable = space.problem.diagnostics.usable[space.indices]
    subspace = space[usable]
    if not len(subspace.indices):
        return results
    for objective in criterion.list_boundary_margins(SETTINGS.fixed_size.competing_classes)[1:]:
        outcome = subspace.evaluate_delta(0 * subspace.lower_delta, objective, record=False)
        margin, gradient = space.margin.clone(), torch.zeros_like(space.lower_delta)
        margin[usable] = outcome.loss
        gradient[usable] = outcome.gradient
        results.append((margin, gradient))
    return results
