"""Load a distortion map, convert it to pixel weights, and detect collapse."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparsegan.distortion.critics import HidingMap
from sparsegan.distortion.networks import (
    Generator,
    compute_laplacian,
    compute_local_mean,
    convert_to_unit_range,
    pad_images,
)
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.weights import load_weights

PERCENTILES = 25, 70
_MIN_SPREAD, _MAX_TEXTURE_CORRELATION = 0.02, -0.2
_NETWORK_CLASSES: dict[str, type[nn.Module]] = {"generator": Generator, "hiding": HidingMap}


def compute_sigma_map(images: Tensor) -> Tensor:
    """Return the sigma map `(N, C, H, W)` of Croce and Hein (ICCV 2019), high in textured areas."""
    x = pad_images(convert_to_unit_range(images))

    def compute_variance(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return ((a - b) ** 2 + (b - c) ** 2 + (a - c) ** 2) / 9

    horizontal = compute_variance(x[..., 1:-1, :-2], x[..., 1:-1, 1:-1], x[..., 1:-1, 2:])
    vertical = compute_variance(x[..., :-2, 1:-1], x[..., 1:-1, 1:-1], x[..., 2:, 1:-1])
    return torch.minimum(horizontal, vertical).sqrt().sqrt()


class SigmaMap(nn.Module):
    """Maps images `(N, C, H, W)` to `rho = 1 - sigma`, `(N, 1, H, W)`, without parameters."""

    def forward(self, images: Tensor) -> Tensor:
        return 1 - compute_sigma_map(images).mean(1, keepdim=True)


def load_distortion(spec: str | Path) -> nn.Module:
    """Return a module from images `(N, C, H, W)`, uint8 or float in [0, 1], to rho `(N, 1, H, W)`.

    Args:
        spec: "sigma", the name of a bundled map, or a file or run directory of `sparsegan train`.
    """
    if spec == "sigma":
        return SigmaMap()
    state, metadata = load_weights(spec, "generator")
    architecture = dict(metadata["architecture"])
    with torch.inference_mode(False), torch.random.fork_rng([]):
        network = _NETWORK_CLASSES[architecture.pop("name")](**architecture)
        network.load_state_dict(state)
    return network.eval().requires_grad_(False)


def load_validated_distortion(spec: str | Path) -> nn.Module:
    """Raise ConfigError if the stored metrics, or else those on a test pattern, show collapse."""
    network = load_distortion(spec)
    if spec != "sigma":
        if "spread" not in (metrics := load_weights(spec, "generator")[1]):  # as in a .ckpt file
            noise = torch.randn(4, 1, 32, 32, generator=torch.Generator().manual_seed(0))
            pattern = (0.5 + noise * torch.logspace(-3, -1, 32)).clamp(0, 1)
            metrics = health(network(pattern), pattern)
        if diagnosis := diagnose_collapse(metrics):
            raise ConfigError(f"Cannot use distortion={spec}. {diagnosis}")
    return network


def diagnose_collapse(metrics: Mapping[str, float]) -> str | None:
    """Return a warning if `metrics`, from `health`, show that the map has collapsed."""
    spread, correlation = metrics["spread"], metrics["texture_correlation"]
    if spread >= _MIN_SPREAD and correlation <= _MAX_TEXTURE_CORRELATION:
        return None
    return (
        f"The map has collapsed: expected spread >= {_MIN_SPREAD} and texture_correlation <= "
        f"{_MAX_TEXTURE_CORRELATION}, got {spread:.3f} and {correlation:.2f}. Train it with "
        "objective='hiding', on images with both smooth and textured regions."
    )


def pixel_weights(
    rho: Tensor, percentiles: tuple[float, float] = PERCENTILES, allowed: Tensor | None = None
) -> Tensor:
    """Return the weights of GreedyFool's equation 3, in the shape of `rho`.

    Args:
        rho: Distortion maps `(N, 1, H, W)`.
        percentiles: The percentiles of an image's rho between which its weights fall from 1 to 0.
        allowed: Bool `(N, H * W)`. Other pixels have weight 0 and do not affect the percentiles.
    """
    values = rho.flatten(1) if allowed is None else rho.flatten(1).where(allowed, torch.nan)
    low, high = values.nanquantile(values.new_tensor(percentiles) / 100, 1, keepdim=True)
    weights = ((high - values) / (high - low).clamp_min(1e-12)).clamp(0, 1)
    return torch.where(values <= low, 1.0, weights).nan_to_num(0).view_as(rho)


def health(rho: Tensor, images: Tensor) -> dict[str, float]:
    """Return the metrics that reveal a collapsed map, each averaged over the images.

    Args:
        rho: Distortion maps `(N, 1, H, W)`.
        images: Their images `(N, C, H, W)`, uint8 or float in [0, 1].

    Returns:
        `mean_rho`; `spread`, the standard deviation of rho in an image; and `texture_correlation`,
        its Spearman correlation with the 3 x 3 mean of the absolute Laplacian of the luminance.
    """
    from scipy.stats import rankdata

    luminance = convert_to_unit_range(images).mean(1, keepdim=True)
    texture = compute_local_mean(compute_laplacian(luminance).abs())
    ranks = [torch.tensor(rankdata(x.flatten(1).numpy(force=True), axis=1)) for x in (rho, texture)]
    rho_ranks, texture_ranks = (x - x.mean(1, keepdim=True) for x in ranks)
    return {
        "mean_rho": rho.mean().item(),
        "spread": rho.flatten(1).std(1).mean().item(),
        "texture_correlation": F.cosine_similarity(rho_ranks, texture_ranks).mean().item(),
    }
