"""Detect spatial filters in a transform. Perturbations are added after it, and bypass them."""

from typing import Literal

import numpy as np
from PIL import Image
from torch import Tensor

from sparsegan.data import ImageDecodeError
from sparsegan.models.transforms import PROBE_SIZE, Transform

_BACKGROUND_VALUE = 100
_IMPULSE_VALUES = (201, 255, 0)  # outlier filters react only to the extremes
_LINEARITY_TOLERANCE = 3.0  # mean error in 8-bit steps; rounding contributes less than 1


def detect_spatial_filter(transform: Transform) -> Literal["absent", "possible", "present"]:
    """Return whether `transform` does more than resize, crop, pad, flip and scale.

    A transform without a filter has an input size at which it does not resample, and at that size
    it copies a single pixel unchanged. If no such size is found, the result is "possible" for a
    linear transform that resizes, because a blur cannot be distinguished from resampling.
    """
    width, height = PROBE_SIZE
    output_size = transform(Image.new("RGB", PROBE_SIZE)).shape[1:]
    if output_size == (height, width):
        return "absent" if _copies_impulses(transform, height, width) else "present"
    side = min(output_size)
    candidates = [(output_size[0], output_size[1])]
    candidates += [(x, x) for x in (*range(side, 2 * side + 1), *range(side - 1, side // 2, -1))]
    if any(_copies_impulses(transform, *size) for size in candidates):
        return "absent"
    return "possible" if _is_linear(transform, *candidates[0]) else "present"


def _apply_transform(transform: Transform, values: np.ndarray) -> Tensor:
    return transform(Image.fromarray(values.astype(np.uint8)).convert("RGB")).int()


def _copies_impulses(transform: Transform, height: int, width: int) -> bool:
    """Return whether changing the central pixel changes one output pixel, by the same amount."""
    values = np.full((height, width), _BACKGROUND_VALUE)
    try:
        background = _apply_transform(transform, values)
        for value in _IMPULSE_VALUES:
            values[height // 2, width // 2] = value
            response = (_apply_transform(transform, values) - background).abs().amax(0)
            error = abs(int(response.max()) - abs(value - _BACKGROUND_VALUE))
            if response.count_nonzero() != 1 or error > 1:
                return False
    except ImageDecodeError:  # the transform does not accept this size
        return False
    return True


def _is_linear(transform: Transform, height: int, width: int) -> bool:
    """Return whether the mean of two noise images maps to the mean of their outputs."""
    first, second = 2 * np.random.default_rng(0).integers(32, 96, (2, height, width))
    try:
        expected = (_apply_transform(transform, first) + _apply_transform(transform, second)) / 2
        actual = _apply_transform(transform, (first + second) // 2)
    except ImageDecodeError:
        return True
    return bool((actual - expected).abs().mean() <= _LINEARITY_TOLERANCE)
