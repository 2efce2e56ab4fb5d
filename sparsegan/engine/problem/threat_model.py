"""The set of images that an attack may produce."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sparsegan.engine.problem.units import Units


@dataclass(frozen=True)
class ThreatModel:
    """A box around each image. The tensors are float32, (N, C, pixels), in [0, 255].

    Attributes:
        achromatic: Gradients, and therefore steps, are equal in all channels.
    """

    clean: Tensor
    low: Tensor
    high: Tensor
    eps: int
    units: Units
    achromatic: bool = False

    @classmethod
    def from_images(cls, images: Tensor, eps: int, mask: Tensor | None, unit: str) -> ThreatModel:
        """Return the box of radius `eps` around uint8 `images`, where `mask` is true."""
        clean = images.flatten(2).float().contiguous()
        radius = eps if mask is None else eps * mask.flatten(2)
        low, high = (clean - radius).clamp(min=0), (clean + radius).clamp(max=255)
        return cls(clean, low, high, eps, Units(unit, images.shape[1:]))

    def limit_amplitude(self, radius: Tensor) -> ThreatModel:
        """Return the intersection with the box of `radius` around the clean images."""
        low, high = self.low.maximum(self.clean - radius), self.high.minimum(self.clean + radius)
        return replace(self, low=low, high=high)

    @cached_property
    def mutable_mask(self) -> Tensor:
        """The pixels that may change, shape (N, pixels)."""
        return (self.high > self.low).any(1)

    @cached_property
    def cumulative_mutable_count(self) -> Tensor:
        return self.mutable_mask.cumsum(1)

    @cached_property
    def delta_bounds(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest perturbation of each value."""
        return self.low - self.clean, self.high - self.clean

    def project(self, indices: Tensor, images: Tensor) -> Tensor:
        """Return the nearest 8-bit images inside the boxes of `indices`."""
        return images.round().clamp_(self.low[indices], self.high[indices])

    def project_gradient(self, gradient: Tensor) -> Tensor:
        """Project `gradient` onto the allowed directions, in place."""
        return gradient.copy_(gradient.mean(1, keepdim=True)) if self.achromatic else gradient

    def compute_corner_delta(self, indices: Tensor, gradient: Tensor) -> Tensor:
        """Return the perturbation that moves each value to its bound, against `gradient`."""
        lower, upper = self.delta_bounds
        return (-255 * gradient.sign()).clamp_(lower[indices], upper[indices])

    def compute_gain(self, indices: Tensor, gradient: Tensor) -> Tensor:
        """Return the first-order decrease of the margin at each pixel's best corner."""
        at_lower, at_upper = (bound[indices].mul_(gradient) for bound in self.delta_bounds)
        return -torch.minimum(at_lower, at_upper).sum(1)
