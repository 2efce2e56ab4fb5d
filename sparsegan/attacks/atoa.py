"""ATOA, the attention-based two-stage one-pixel attack of Wang and Guan."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from sparsegan.attacks.base import Attack
from sparsegan.attacks.common.evolution import next_generation
from sparsegan.attacks.common.gradcam import grad_cam
from sparsegan.attacks.common.probing import list_corner_colors, score_candidates
from sparsegan.attacks.sizes import make_single_size_range
from sparsegan.engine import Problem
from sparsegan.engine.runtime.model_runner import CANDIDATE_BLOCK_SIZE
from sparsegan.utils.errors import ConfigError

_JET_RED_INTERVAL = (0.66, 0.89)  # where the red channel of the jet colormap is at its maximum


@dataclass(kw_only=True)
class ATOA(Attack):
    """Selects candidate pixels by Grad-CAM, and optimizes their colors by differential evolution.

    Args:
        budget: Maximum number of passes per image.
        region: The threshold in [0, 1] on the normalized Grad-CAM map, or jet for the interval
            where the red channel of the jet colormap is at its maximum.
        layer: Grad-CAM's layer, as in named_modules(). If None, the last spatial layer.
        population: Number of colors per pixel. The first are the corners of the color cube.
        scale: The mutation factor F.
    """

    budget: int = 1500
    region: float | Literal["jet"] = 0.5
    layer: str | None = None
    population: int = 8
    scale: float = 0.5

    needs_class_logits = True
    candidates_per_step = CANDIDATE_BLOCK_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("population", 4)
        if self.region != "jet" and (isinstance(self.region, str) or not 0 <= self.region <= 1):
            raise ConfigError(f"region must be jet or in [0, 1], got {self.region!r}.")

    def get_tested_sizes(self) -> range:
        return make_single_size_range(1, self.unit == "pixels")

    def search(self, problem: Problem) -> None:
        if not len(indices := problem.get_active_indices(3)):
            return
        positions, valid_mask = self.candidates(problem, indices)  # stage 1

        def score_colors(colors: Tensor) -> Tensor:
            pixels = positions.repeat_interleave(self.population, 1)
            mask = valid_mask.repeat_interleave(self.population, 1)
            flat_colors = colors.flatten(1, 2)[:, :, None]
            scores = score_candidates(problem, indices, pixels[..., None], flat_colors, mask)
            return scores.view(colors.shape[:3])

        # Stage 2. Equation 6: the initial population, of shape (N, positions, population, C).
        channels = problem.clean.shape[1]
        colors = problem.random.draw_uniform(indices, positions.shape[1], self.population, channels)
        corners = list_corner_colors(channels, indices.device)[: self.population]
        colors[:, :, : len(corners)] = corners
        scores = score_colors(colors)
        for generation in range(self.budget):
            if not problem.active().any():
                break
            # Keep the best eighth of the positions at first, then the best half, and at least 4.
            keep_count = max(positions.shape[1] // (2 if generation else 8), 4)
            order = scores.amin(2).argsort(stable=True)
            kept = torch.arange(len(indices))[:, None], order[:, :keep_count]
            positions, valid_mask = positions[kept], valid_mask[kept]
            colors, scores = next_generation(  # equation 7
                problem, indices, colors[kept], scores[kept], score_colors, self.scale
            )

    def candidates(self, problem: Problem, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return pixel positions by descending gain, and the mask of those in the region."""
        criterion, victim = problem.criterion, problem.runner.victim
        classes = criterion.labels if criterion.targets is None else criterion.targets

        def compute_chunk(chunk: slice) -> tuple[Tensor]:
            batch = indices[chunk]
            problem.history.add_passes(batch)
            cam, ran_backward = grad_cam(victim, problem.clean[batch], classes[batch], self.layer)
            if ran_backward:
                problem.history.add_passes(batch, backward=True)
            return (cam.flatten(1),)

        cam = victim.map_chunks(len(indices), compute_chunk)[0]
        low, high = _JET_RED_INTERVAL if isinstance(self.region, str) else (self.region, 1)
        mutable_mask = problem.threat_model.mutable_mask[indices]
        region = (cam >= low) & (cam <= high) & mutable_mask
        region = torch.where(region.any(1, keepdim=True), region, mutable_mask)
        gain = problem.threat_model.compute_gain(indices, problem.gradient[indices])
        gain = gain.where(mutable_mask, -1)
        region |= (gain == gain.amax(1, keepdim=True)) & (gain > 0)
        # The region may have more pixels than the budget covers, so the gradient ranks them.
        count = min(max(int(0.8 * self.budget) // self.population, 1), gain.shape[1])
        priorities, positions = (gain + 1e-12 * cam).where(region, -1).topk(count)
        return positions, priorities >= 0

    def compute_heat_map(
        self, model: nn.Module, images: Tensor, labels: Tensor
    ) -> tuple[str, Tensor]:
        victim = self.create_victim(model, images.shape[1:], images.device)

        def compute_chunk(chunk: slice) -> tuple[Tensor]:
            return grad_cam(victim, images[chunk].float(), labels[chunk].clone(), self.layer)[:1]

        with victim.enter_evaluation_mode():
            return "Grad-CAM", victim.map_chunks(len(images), compute_chunk)[0]
