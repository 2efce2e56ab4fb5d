"""Typical preprocessing operations, in torch, NumPy, SciPy and Pillow."""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageFilter
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F


def extract_windows(x: Tensor) -> Tensor:
    """Return each value's 3 x 3 neighborhood, along a new last axis."""
    return F.pad(x, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)


def apply_box_blur(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


def apply_pillow_transform(x: Tensor, transform: Callable[[Image.Image], Image.Image]) -> Tensor:
    arrays = (x.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    outputs = [
        np.atleast_3d(np.array(transform(Image.fromarray(array.squeeze())))) for array in arrays
    ]
    return torch.from_numpy(np.stack(outputs)).permute(0, 3, 1, 2).to(x) / 255


def compress_jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "jpeg", quality=80)
    return Image.open(file)


def downscale_image(image: Image.Image) -> Image.Image:
    return image.resize((image.width * 3 // 4, image.height * 3 // 4))


def standardize_in_numpy(x: Tensor) -> Tensor:
    array = x.detach().cpu().numpy()
    centered = array - array.mean((1, 2, 3), keepdims=True)
    return torch.from_numpy(0.5 + 0.2 * centered / (centered.std((1, 2, 3), keepdims=True) + 0.02))


def apply_scipy_blur(x: Tensor) -> Tensor:
    return torch.from_numpy(ndimage.gaussian_filter(x.detach().cpu().numpy(), (0, 0, 0.7, 0.7)))


PREPROCESSORS: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda x: x,
    "round": lambda x: (x * 255).round() / 255,
    "three-bits": lambda x: torch.floor(x * 7.99) / 7,
    "uint8": lambda x: (x * 255).to(torch.uint8).float() / 255,
    "lookup": lambda x: torch.linspace(0, 1, 256).to(x).pow(0.7)[(x * 255).round().long()],
    "stretch": lambda x: ((x - 0.25) * 2).clamp(0, 1),
    "threshold": lambda x: (x > 0.5).float(),
    "dead-zone": lambda x: torch.where(x > 0.35, x, 0),
    "gamma": lambda x: x.sqrt(),
    "median": lambda x: extract_windows(x).median(-1).values,
    "sorted-median": lambda x: extract_windows(x).sort(-1).values[..., 4],
    "erosion": lambda x: -F.max_pool2d(-x, 3, 1, 1),
    "blur": apply_box_blur,
    "bilinear": lambda x: F.interpolate(x, scale_factor=0.75, mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, scale_factor=0.75),
    "jpeg": lambda x: apply_pillow_transform(x, compress_jpeg),
    "pillow-resize": lambda x: apply_pillow_transform(x, downscale_image),
    "pillow-median": lambda x: apply_pillow_transform(
        x, lambda p: p.filter(ImageFilter.MedianFilter())
    ),
    "numpy": lambda x: standardize_in_numpy(x).to(x),
    "scipy-blur": lambda x: apply_scipy_blur(x).to(x),
}


def replace_extremes(x: Tensor) -> Tensor:
    """Replace values of 0 and 1 with the local median, as a dead-pixel filter does."""
    return torch.where((x <= 0) | (x >= 1), extract_windows(x).median(-1).values, x)


def replace_median_outliers(x: Tensor) -> Tensor:
    median = extract_windows(x).median(-1).values
    return torch.where((x - median).abs() > 0.25, median, x)


def replace_outlier_pixels_in_numpy(x: Tensor) -> Tensor:
    """Replace all channels of a pixel if any is far from its 5 x 5 median."""
    array = x.detach().cpu().numpy()
    median = ndimage.median_filter(array, (1, 1, 5, 5))
    is_outlier = np.abs(array - median).max(1, keepdims=True) > 0.35
    return torch.from_numpy(np.where(is_outlier, median, array)).to(x)


OUTLIER_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "dead-pixel": replace_extremes,
    "median-outlier": replace_median_outliers,
    "numpy-outlier": replace_outlier_pixels_in_numpy,
}
