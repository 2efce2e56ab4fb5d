"""Sparse-RS: Croce et al., AAAI 2022, in its L0 form."""

from bisect import bisect_left
from dataclasses import dataclass

import torch

from sparsegan.attacks.base import Attack
from sparsegan.attacks.common.probing import evaluate_pixels, sample_mutable_positions
from sparsegan.attacks.sizes import make_single_size_range
from sparsegan.engine import Problem

# The paper's piecewise constant schedule, for 10,000 steps: the divisors of alpha, and the steps
# between them.
_ALPHA_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)
_MILESTONES = (50, 200, 500, 1000, 2000, 4000, 6000, 8000)


@dataclass(kw_only=True)
class SparseRS(Attack):
    """Random search over a fixed number of pixels at corner colors, without gradients.

    Args:
        pixels: Number of perturbed pixels.
        budget: Maximum number of passes per image.
        share: The paper's alpha_init. A step resamples a fraction of the pixels that decays from
            share / 2 to share / 20.
    """

    pixels: int = 3
    budget: int = 2000
    share: float = 0.8

    white_box = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("share", 0, 2, exclude_low=True)

    def get_tested_sizes(self) -> range:
        return make_single_size_range(self.pixels, self.unit == "pixels")

    def search(self, problem: Problem) -> None:
        image_count, channels, pixel_count = problem.clean.shape
        k = min(self.pixels, pixel_count)
        positions = problem.budget.new_zeros(image_count, k)
        colors = problem.clean.new_zeros(image_count, k, channels)
        margins = torch.full_like(problem.margin, torch.inf)
        for step in range(self.budget):
            if not len(indices := problem.get_active_indices()):
                break
            # Resample a fraction alpha of the k pixels, or all of them in the first step.
            divisor = _ALPHA_DIVISORS[bisect_left(_MILESTONES, step * 10_000 / self.budget)]
            resampled_count = max(int(k * self.share / divisor), 1) if step else k
            uniform = problem.random.draw_uniform(indices, k, 2 + channels)
            is_resampled = uniform[..., 0].argsort(1).argsort(1) < resampled_count
            is_moved = is_resampled & (step % 5 != 4 or k > 20)  # every fifth step only recolors
            new_positions = sample_mutable_positions(problem, indices, uniform[..., 1])
            new_positions = new_positions.where(is_moved, positions[indices])
            new_colors = uniform[..., 2:].round().where(is_resampled[..., None], colors[indices])

            # Accept the candidate unless it increases the margin.
            new_margins = evaluate_pixels(problem, indices, new_positions, new_colors).margin
            is_accepted = new_margins <= margins[indices]
            margins[indices] = new_margins.where(is_accepted, margins[indices])
            positions[indices] = new_positions.where(is_accepted[:, None], positions[indices])
            colors[indices] = new_colors.where(is_accepted[:, None, None], colors[indices])
