"""Best-first search over single pixels at the corners of the color cube."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.attacks.base import Attack
from sparsegan.attacks.common.probing import (
    list_corner_colors,
    list_single_channel_colors,
    score_candidates,
)
from sparsegan.attacks.sizes import make_single_size_range
from sparsegan.engine import SIZE_NOT_FOUND, Flag, Problem
from sparsegan.engine.runtime.model_runner import CANDIDATE_BLOCK_SIZE
from sparsegan.engine.surrogates import compute_smoothing_strength

_MIN_ROUND_SIZE = 32  # candidates per image between updates of the priorities


@dataclass(kw_only=True)
class OnePixelScan(Attack):
    """Evaluates (pixel, corner color) pairs by descending priority until one fools the model.

    The priority of a pair rises when a neighboring pair has decreased the loss.

    Args:
        budget: Maximum number of passes per image. If None, every pair is evaluated.
        gradients: Take the initial priorities from the gradient. If false, they are random, and
            proportional to the magnitude of the perturbation.
    """

    budget: int | None = 512
    gradients: bool = True

    candidates_per_step = CANDIDATE_BLOCK_SIZE
    termination_reason = Flag.CANDIDATES_EXHAUSTED

    def uses_gradients(self) -> bool:
        return self.gradients

    def needs_gradients(self) -> bool:
        return False

    def get_smoothing_strength(self) -> float:
        return compute_smoothing_strength(self.eps)

    def estimate_passes(self) -> int:
        return self.budget or 8 * 32**2  # every pair of a small image

    def get_tested_sizes(self) -> range:
        return make_single_size_range(1, self.unit in ("pixels", "values"))

    def search(self, problem: Problem) -> None:
        PixelScanner(problem).scan_images(problem, problem.attackable_mask, SIZE_NOT_FOUND - 1)


class PixelScanner:
    """Evaluates (corner, pixel) pairs, and skips those that an earlier call has evaluated."""

    def __init__(self, problem: Problem) -> None:
        counts_values = problem.threat_model.units.name == "values"
        list_colors = list_single_channel_colors if counts_values else list_corner_colors
        self._corners = list_colors(problem.clean.shape[1], problem.clean.device)
        # The evaluated (image, pair) indices, and how far each decreased the loss.
        self._evaluated = problem.budget.new_zeros(0, 2)
        self._decreases = problem.clean.new_zeros(0)

    def scan_images(self, problem: Problem, mask: Tensor, within: int) -> None:
        """Scan each image in `mask` until it has a success of a size of at most `within`."""
        all_indices = (mask & problem.active(1, within)).nonzero()[:, 0]
        # The ranking takes 2^C floats per pixel, so its size is bounded by that of the batch.
        pair_count = len(self._corners) * problem.clean.shape[2]
        group_size = max(max(2**24, problem.clean.numel()) // pair_count, 1)
        for indices in all_indices.split(group_size) if len(all_indices) else ():
            decreases = problem.clean.new_full((len(indices), pair_count), -1)  # -1: not evaluated
            images, pairs = self._evaluated.T.contiguous()
            positions = torch.searchsorted(indices, images).clamp_(max=len(indices) - 1)
            in_group = indices[positions] == images
            decreases[positions[in_group], pairs[in_group]] = self._decreases[in_group]
            self._scan_group(problem, indices, decreases, within)
            positions, pairs = (decreases >= 0).nonzero().T
            evaluated = torch.stack([indices[positions], pairs], 1)
            self._evaluated = torch.cat([self._evaluated[~in_group], evaluated])
            self._decreases = torch.cat([self._decreases[~in_group], decreases[positions, pairs]])

    def _scan_group(
        self, problem: Problem, indices: Tensor, decreases: Tensor, within: int
    ) -> None:
        """Evaluate the pairs where `decreases` is negative, and update it in place."""
        criterion, pixel_count, evaluated_count = problem.criterion, problem.clean.shape[2], 0
        clean_scores = criterion.clean_loss[indices]
        prior = _compute_prior(problem, indices, self._corners).flatten(1) * (decreases < 0)
        while len(active := (problem.active(1, within)[indices] & prior.any(1)).nonzero()[:, 0]):
            round_size = min(max(_MIN_ROUND_SIZE, evaluated_count // 4), prior.shape[1])
            observed = decreases[active].clamp(min=0).unflatten(1, (-1, pixel_count))
            bonus = _compute_neighbor_bonus(observed, problem.image_shape).flatten(1)
            priorities, pairs = (prior[active] * (1 + bonus)).topk(round_size)
            positions, colors = pairs[..., None] % pixel_count, self._corners[pairs // pixel_count]
            scores = score_candidates(
                problem, indices[active], positions, colors[:, :, None], priorities > 0, within
            )
            decrease = (clean_scores[active, None] - scores).clamp(min=0)
            selected = active[:, None], pairs
            decreases[selected] = decreases[selected].maximum(decrease.where(scores.isfinite(), -1))
            prior[selected] = 0
            evaluated_count += round_size


def _compute_prior(problem: Problem, indices: Tensor, corners: Tensor) -> Tensor:
    """Return the initial priorities, (N, corners, pixels). A pair that changes nothing has 0."""
    threat_model, gradient = problem.threat_model, problem.gradient[indices]
    clean = problem.clean[indices]
    to_low, to_high = clean - threat_model.low[indices], threat_model.high[indices] - clean
    is_high, is_low = (corners == 1).float(), (corners == 0).float()
    magnitude = is_high @ to_high + is_low @ to_low
    linear_gain = is_low @ (to_low * gradient) - is_high @ (to_high * gradient)
    # Where the gradient is large, a large perturbation also has nonlinear effects of either sign.
    planes = gradient.abs().mean(1, keepdim=True).unflatten(2, problem.image_shape[1:])
    sensitivity = F.avg_pool2d(planes, 3, 1, 1, count_include_pad=False).flatten(2)
    prior = linear_gain.relu() + 0.3 * sensitivity * magnitude
    noise = problem.random.draw_uniform(indices, 1, magnitude.shape[2])
    prior = prior.where(gradient.flatten(1).any(1)[:, None, None], magnitude * noise.sqrt())
    return (prior / prior.amax((1, 2), keepdim=True).clamp_min(1e-30) + 1e-6) * (magnitude > 0)


def _compute_neighbor_bonus(decreases: Tensor, shape: torch.Size) -> Tensor:
    """Return a bonus for the pairs that are adjacent, in position or color, to a large decrease."""
    relative = (decreases / decreases.amax((1, 2), keepdim=True).clamp_min(1e-12)) ** 2
    local_max = F.max_pool2d(relative.unflatten(2, shape[1:]), 3, 1, 1).flatten(2)
    return 2 * (local_max + local_max.amax(1, keepdim=True) / 2 + relative.amax(1, keepdim=True))
