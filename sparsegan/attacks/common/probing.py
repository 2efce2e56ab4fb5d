"""Evaluate many few-pixel candidates per image, with only one chunk of them in memory."""

import torch
from torch import Tensor

from sparsegan.engine import SIZE_NOT_FOUND, Outcome, Problem
from sparsegan.engine.runtime.model_runner import CANDIDATE_BLOCK_SIZE, Objective


def list_corner_colors(channels: int, device: torch.device) -> Tensor:
    """Return shape (2^C, C), where 0 is a value's lower bound and 1 its upper bound."""
    codes = torch.arange(2**channels, device=device)[:, None]
    return ((codes >> torch.arange(channels, device=device)) & 1).float()


def list_single_channel_colors(channels: int, device: torch.device) -> Tensor:
    """Return shape (2C, C): one channel is at a bound, and the others are NaN (unchanged)."""
    is_selected = torch.eye(channels, device=device, dtype=torch.bool)
    return torch.cat([torch.where(is_selected, bound, torch.nan) for bound in (0.0, 1.0)])


def sample_mutable_positions(problem: Problem, indices: Tensor, uniform: Tensor) -> Tensor:
    """Map numbers in [0, 1) uniformly to the positions of each image's mutable pixels."""
    counts = problem.threat_model.cumulative_mutable_count[indices]
    ranks = (uniform.flatten(1) * counts[:, -1:]).long().minimum(counts[:, -1:] - 1)
    return torch.searchsorted(counts, ranks + 1).view(uniform.shape)


def evaluate_pixels(
    problem: Problem,
    indices: Tensor,
    positions: Tensor,
    colors: Tensor,
    loss: Objective | None = None,
) -> Outcome:
    """Evaluate one candidate per entry of `indices`, with `colors` (N, K, C) at `positions` (N, K).

    A color interpolates between a value's bounds, from 0 to 1. NaN leaves the value unchanged.
    """
    if positions.shape[1] > 1:  # a duplicate position takes its first color, on any device
        positions, order = positions.sort(stable=True)
        first = order.gather(1, torch.searchsorted(positions, positions))
        colors = colors.take_along_dim(first[..., None], 1)
    selection, threat_model = (indices[:, None], slice(None), positions), problem.threat_model
    values = threat_model.low[selection].lerp(threat_model.high[selection], colors).round().mT
    values = problem.clean[selection].mT.where(values.isnan(), values)
    value_positions = positions[:, None].expand_as(values)

    def build_images(chunk: Tensor | slice) -> Tensor:
        return problem.clean[indices[chunk]].scatter_(2, value_positions[chunk], values[chunk])

    return problem.evaluate(indices, build_images, near_clean=True, loss=loss)


def score_candidates(
    problem: Problem,
    indices: Tensor,
    positions: Tensor,
    colors: Tensor,
    valid_mask: Tensor | None = None,
    within: int = SIZE_NOT_FOUND - 1,
) -> Tensor:
    """Evaluate each image's M candidates in order, until it is fooled or its budget is exhausted.

    `positions` has shape (N, M, K), and `valid_mask` (N, M). Returns the tempered losses,
    shape (N, M), which are infinite for the candidates that were not evaluated.
    """
    scores = torch.full(positions.shape[:2], torch.inf, device=indices.device)
    valid_mask = torch.ones_like(scores, dtype=torch.bool) if valid_mask is None else valid_mask
    for start in range(0, scores.shape[1], CANDIDATE_BLOCK_SIZE):
        active_mask = problem.active(1, within)[indices, None]
        block_mask = valid_mask[:, start : start + CANDIDATE_BLOCK_SIZE] & active_mask
        block_mask &= block_mask.cumsum(1) <= problem.get_remaining_passes()[indices, None]
        images, offsets = block_mask.nonzero().T
        if len(images):
            batch, selected = indices[images], (images, start + offsets)
            loss = problem.criterion.compute_tempered_losses
            outcome = evaluate_pixels(problem, batch, positions[selected], colors[selected], loss)
            scores[selected] = outcome.loss.nan_to_num(torch.inf)
        elif not active_mask.any():
            break
    return scores
