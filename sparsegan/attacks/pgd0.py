"""PGD0 and sigma-PGD0: Croce and Hein, ICCV 2019."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.base import Attack
from sparsegan.attacks.sizes import make_single_size_range
from sparsegan.distortion.maps import compute_sigma_map
from sparsegan.engine import Problem


@dataclass(kw_only=True)
class PGD0(Attack):
    """Gradient descent on the cross-entropy, projected onto a fixed number of pixels.

    Args:
        pixels: Number of perturbed pixels.
        steps: Number of steps per restart.
        restarts: Number of random initializations.
        step_size: The mean absolute step per value, as a fraction of eps.
    """

    pixels: int = 10
    steps: int = 20
    restarts: int = 5
    step_size: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("restarts", 1)
        self._validate_range("step_size", 0, exclude_low=True)

    def get_tested_sizes(self) -> range:
        return make_single_size_range(self.pixels, self.unit == "pixels")

    def search(self, problem: Problem) -> None:
        images, threat_model = problem.clean.clone(), problem.threat_model
        loss = problem.criterion.compute_tempered_losses  # a classifier's cross-entropy direction
        for step in range(self.restarts * self.steps):
            if not len(indices := problem.get_active_indices(2, gradient=True)):
                break
            if step % self.steps == 0:  # a random restart
                uniform = problem.random.draw_uniform(indices, *images.shape[1:])
                z = threat_model.low[indices].lerp(threat_model.high[indices], uniform)
                images[indices] = self._project_l0(problem, indices, z)
            # An L1-normalized gradient step, and the projection.
            gradient = problem.evaluate(indices, images[indices], loss).gradient
            scale = gradient.abs().mean((1, 2), keepdim=True).clamp_min(1e-30)
            z = images[indices] - self.step_size * self.eps * gradient / scale
            images[indices] = self._project_l0(problem, indices, z)
        if len(indices := problem.get_active_indices()):
            problem.evaluate(indices, images[indices])

    def _project_box(self, problem: Problem, indices: Tensor, z: Tensor) -> Tensor:
        return problem.project(indices, z)

    def _project_l0(self, problem: Problem, indices: Tensor, z: Tensor) -> Tensor:
        """Return the nearest feasible images to `z` with at most `pixels` perturbed pixels."""
        clean, nearest = problem.clean[indices], self._project_box(problem, indices, z)
        gain = ((z - clean).square() - (z - nearest).square()).sum(1)
        positions = gain.topk(min(self.pixels, gain.shape[1])).indices
        return clean.lerp(nearest, torch.zeros_like(gain).scatter_(1, positions, 1)[:, None])


@dataclass(kw_only=True)
class SigmaPGD0(PGD0):
    """PGD0 that changes only a pixel's intensity, within bounds from the sigma map.

    Args:
        pixels: Number of perturbed pixels.
        reach: The paper's kappa: a pixel is scaled by at most 1 + reach * sigma.
    """

    pixels: int = 100
    reach: float = 0.4

    def _project_box(self, problem: Problem, indices: Tensor, z: Tensor) -> Tensor:
        clean = problem.clean[indices]
        sigma = compute_sigma_map(clean.view(-1, *problem.image_shape) / 255).flatten(2)
        direction = sigma * (clean if clean.shape[1] > 1 else 255)
        squared_norm = direction.square().sum(1, keepdim=True).clamp_min(1e-12)
        lambda_ = ((z - clean) * direction).sum(1, keepdim=True) / squared_norm
        return problem.project(indices, clean + lambda_.clamp(-self.reach, self.reach) * direction)
