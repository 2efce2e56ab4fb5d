"""Distortion maps: rho in (0, 1) for each pixel, high where a perturbation is detectable."""

from sparsegan.distortion.critics import HidingMap
from sparsegan.distortion.maps import SigmaMap, health, load_distortion, pixel_weights
from sparsegan.distortion.networks import Discriminator, Generator

__all__ = [
    "Discriminator",
    "Generator",
    "HidingMap",
    "SigmaMap",
    "health",
    "load_distortion",
    "pixel_weights",
]
