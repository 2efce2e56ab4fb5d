"""Backward pass differentiable approximation (BPDA) of any preprocessing, in torch or outside.

Everything before the model's first layer is treated as a black box. Its output is compared with a
few differentiable approximations, and the closest one supplies the gradient (Athalye, Carlini and
Wagner, ICML 2018).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sparsegan.engine.fast_paths.operations import Operation, call_model_code, get_operation_name
from sparsegan.engine.surrogates.backward_rules import smooth_order_statistic
from sparsegan.engine.surrogates.smoothed_gradients import attach_gradient

EXACT_FIT = 0.9999  # the explained fraction at which the residual is rounding error
_SAMPLE_PIXEL_COUNT = 2**16
_MAX_RESIDUAL_RATIO = 0.85  # a more complex approximation must reduce the residual this far
_Size = tuple[int, int]


def _create_vector(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Build `values` on the device, because a CUDA graph cannot capture a copy from the host."""
    return torch.stack([like.new_full((), value) for value in values])


def _apply_rank_filter(x: Tensor, side: int, quantile: float) -> Tensor:
    padded = F.pad(x, (side // 2,) * 4, mode="replicate")
    windows = F.unfold(padded, side).unflatten(1, (x.shape[1], -1))
    statistic = windows.detach().kthvalue(round(quantile * (side**2 - 1)) + 1, 2).values
    return smooth_order_statistic(windows, statistic, 2).view_as(x)


def _apply_blur(x: Tensor, weights: tuple[float, ...]) -> Tensor:
    line = _create_vector(weights, x) / sum(weights)
    kernel = line.outer(line).expand(x.shape[1], 1, -1, -1)
    padded = F.pad(x, (len(weights) // 2,) * 4, mode="replicate")
    return F.conv2d(padded, kernel, groups=x.shape[1])


def _compute_luma(x: Tensor) -> Tensor:
    weights = (0.299, 0.587, 0.114) if x.shape[1] == 3 else (1 / x.shape[1],) * x.shape[1]
    return (x * _create_vector(weights, x).view(-1, 1, 1)).sum(1, keepdim=True)


def _subsample_chroma(x: Tensor) -> Tensor:
    """Keep luma at full resolution and chroma at half, as JPEG does."""
    chroma = F.avg_pool2d(x - _compute_luma(x), 2, ceil_mode=True)
    return _compute_luma(x) + F.interpolate(chroma, x.shape[2:], mode="bilinear")


def _crop_center(x: Tensor, size: _Size) -> Tensor:
    """Crop or zero-pad `x` symmetrically to `size`."""
    top, left = (round((old - new) / 2) for old, new in zip(x.shape[2:], size, strict=True))
    return F.pad(x, (-left, size[1] + left - x.shape[3], -top, size[0] + top - x.shape[2]))


def _resize_images(x: Tensor, size: _Size, *, antialias: bool = True) -> Tensor:
    if x.shape[2:] == size:
        return x
    return F.interpolate(x, size, mode="bilinear", antialias=antialias)


def _resize_and_crop(x: Tensor, size: _Size) -> Tensor:
    """Apply the standard ImageNet resize and center crop, with a crop fraction of 0.875."""
    scale = max(new / old for old, new in zip(x.shape[2:], size, strict=True)) / 0.875
    resized = _resize_images(x, (round(x.shape[2] * scale), round(x.shape[3] * scale)))
    return _crop_center(resized, size)


_GEOMETRIES: dict[str, Callable[[Tensor, _Size], Tensor]] = {
    "resize": _resize_images,
    "bilinear": partial(_resize_images, antialias=False),
    "nearest": F.interpolate,
    "nearest-exact": partial(F.interpolate, mode="nearest-exact"),
    "crop": _crop_center,
    "zoom": _resize_and_crop,
    "mirror": lambda x, size: _resize_images(x, size).flip(3),
}
_COLOR_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "same": lambda x: x,
    "reversed": lambda x: x.flip(1),
    "grayscale": _compute_luma,
}
_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "chroma": _subsample_chroma,
    "gaussian": partial(_apply_blur, weights=(1, 2.5, 1)),
    "box": partial(_apply_blur, weights=(1, 1, 1)),
    "gaussian-5x5": partial(_apply_blur, weights=(1, 3, 4, 3, 1)),
    "median": partial(_apply_rank_filter, side=3, quantile=0.5),
    "median-5x5": partial(_apply_rank_filter, side=5, quantile=0.5),
    "minimum": partial(_apply_rank_filter, side=3, quantile=0),
    "maximum": partial(_apply_rank_filter, side=3, quantile=1),
}


@dataclass(frozen=True)
class PreprocessingApproximation:
    """A differentiable color transform, filter and geometry, applied in that order."""

    geometry: str = "resize"
    color: str = "same"
    filter: str = "none"

    def __call__(self, images: Tensor, shape: torch.Size) -> Tensor:
        """Approximate an output of `shape` (C, H, W), up to a scale and an offset."""
        x = _FILTERS[self.filter](_COLOR_TRANSFORMS[self.color](images.float()))
        x = _GEOMETRIES[self.geometry](x, (shape[1], shape[2]))
        x = x if x.shape[1] in (1, shape[0]) else _compute_luma(x)
        return x.expand(-1, shape[0], -1, -1)

    def compute_residual(self, images: Tensor, expected: Tensor) -> float:
        """Return the unexplained fraction of the finite differences of `expected`."""
        actual = self(images, expected.shape[1:]).to(expected.device)
        first, second = (_compute_finite_differences(x) for x in (actual, expected.float()))
        return float(1 - F.cosine_similarity(first, second, dim=1, eps=1e-12).square().mean())


def _compute_finite_differences(x: Tensor) -> Tensor:
    """Return the vertical and horizontal differences of `x`, flattened to one row per channel."""
    return torch.cat([x.diff(dim=axis).transpose(0, 1).flatten(1) for axis in (2, 3)], 1)


def fit_approximation(images: Tensor, expected: Tensor) -> tuple[PreprocessingApproximation, float]:
    """Return the best approximation from `images` to `expected`, and its explained fraction."""
    sample_count = max(_SAMPLE_PIXEL_COUNT // images[0, 0].numel(), 1)
    images, expected = images[:sample_count], expected[:sample_count]
    best = PreprocessingApproximation()
    best_residual = best.compute_residual(images, expected)
    choices: dict[str, Any] = {
        "geometry": _GEOMETRIES,
        "color": _COLOR_TRANSFORMS,
        "filter": _FILTERS,
    }
    while 1 - best_residual < EXACT_FIT:  # greedy coordinate descent
        neighbors = [replace(best, **{field: name}) for field in choices for name in choices[field]]
        residuals = [neighbor.compute_residual(images, expected) for neighbor in neighbors]
        if not min(residuals) < _MAX_RESIDUAL_RATIO * best_residual:
            break
        best_residual = min(residuals)
        best = neighbors[residuals.index(best_residual)]
    return best, 1 - best_residual


class BPDAMode(TorchFunctionMode):
    """Gives each preprocessing output the gradient of its approximation.

    Args:
        approximations: In execution order, the name of each operation that consumes a preprocessing
            output, and the approximation of that output.
    """

    def __init__(self, approximations: list[tuple[str, Tensor]]) -> None:
        super().__init__()
        self._pending = approximations

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._pending and args and isinstance(x := args[0], Tensor):
            operation, approximation = self._pending[0]
            if get_operation_name(func) == operation and x.shape == approximation.shape:
                self._pending.pop(0)
                approximation = approximation.to(x.device)
                slope = _compute_regression_slope(approximation.detach(), x.detach())
                args = (attach_gradient(x, (approximation * slope).to(x.dtype)), *args[1:])
        return call_model_code(func, *args, **(kwargs or {}))


def _compute_regression_slope(x: Tensor, y: Tensor) -> Tensor:
    """Return the regularized slope of `y` on `x`, of shape (N, C, 1, 1)."""
    x = x - x.mean((2, 3), keepdim=True)
    return ((x * y).mean((2, 3), keepdim=True) + 1e-5) / (x.square().mean((2, 3), True) + 1e-5)
