"""The visibility of a perturbation: the maximum of its FLIP error map.

FLIP (Andersson et al., High Performance Graphics 2020) models the difference that an observer
perceives between alternating images. Its mean would underrate a few high-contrast pixels.
"""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsegan.distortion.flip import COLOR_EXPONENT, compute_flip
from sparsegan.distortion.flip import PIXELS_PER_DEGREE as PIXELS_PER_DEGREE
from sparsegan.distortion.windows import (
    RADIUS,
    compute_difference_mask,
    find_occupied_tiles,
    select_tiles,
    stack_pairs,
)

# By convention: the visibility of one pixel of a uniform grey image, perturbed by 11 and by 34.
NOTICEABLE_THRESHOLD, SALIENT_THRESHOLD = 0.15, 0.35
_PROBE_AMPLITUDE = 3  # of the central difference in `compute_amplitude_scale`
_CELL_SIDE = 4  # perturbed pixels in one grid cell of this side share a window
_MAX_TILE_SIDE = 32  # of the tiles in which a densely perturbed image is evaluated


class FlipPeak(NamedTuple):
    value: float  # from 0, for no difference, to 1
    row: int
    column: int


def compute_visibility(originals: Tensor, images: Tensor) -> Tensor:
    """Return the maximum FLIP errors `(N,)`, for uint8 batches `(N, C, H, W)` with C = 1 or 3.

    >>> originals = torch.full((2, 1, 16, 16), 128, dtype=torch.uint8)
    >>> images = originals.clone()
    >>> images[1, 0, 8, 8] = 255
    >>> (compute_visibility(originals, images) > 0.5).tolist()
    [False, True]
    """
    peaks = [_find_peaks(pairs)[0] for pairs in stack_pairs(originals, images)]
    return torch.cat(peaks).to(images.device)


def compute_amplitude_scale(images: Tensor) -> Tensor:
    """Return the achromatic amplitudes `(N, H, W)` that are as visible as 1 on mid-grey.

    `images` are uint8. Amplitudes are lower on saturated colours, whose hue they also shift.

    >>> images = torch.tensor([[128, 128, 128], [230, 80, 35]]).byte().view(2, 3, 1, 1)
    >>> [round(x, 1) for x in compute_amplitude_scale(images).flatten().tolist()]
    [1.0, 0.7]
    """
    step = _PROBE_AMPLITUDE
    grey, clamped = images.new_full((1, 1, 1, 1), 128), images.clamp(step, 255 - step)
    reference_error, errors = (compute_flip_map(x - step, x + step) for x in (grey, clamped))
    return (reference_error / errors) ** (1 / COLOR_EXPONENT)


def find_flip_peak(original: np.ndarray, image: np.ndarray) -> FlipPeak:
    """Return the largest FLIP error and its position, for two uint8 arrays `(C, H, W)`."""
    (pairs,) = stack_pairs(torch.tensor(original)[None], torch.tensor(image)[None])
    value, offset = _find_peaks(pairs)
    return FlipPeak(float(value), *divmod(int(offset), image.shape[2]))


def compute_flip_map(originals: Tensor, images: Tensor) -> Tensor:
    """Return each pixel's FLIP error as float32 `(N, H, W)`, for uint8 batches `(N, C, H, W)`."""
    height, width = images.shape[2:]
    side, grid_shape = _choose_tiling(height, width)
    maps = []
    for pairs in stack_pairs(originals, images):
        grid = pairs.new_ones((pairs.shape[2], *grid_shape), dtype=torch.bool)
        tiles = torch.empty((*grid.shape, side, side), dtype=torch.float32, device=pairs.device)
        for windows in select_tiles(grid, side).split():
            rows, columns = (windows.corners // side).T
            errors = compute_flip(windows.extract_pixels(pairs, "replicate"))
            tiles[windows.image_indices, rows, columns] = errors.float()
        maps.append(tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, :height, :width])
    return torch.cat(maps).to(images.device)


def _choose_tiling(height: int, width: int) -> tuple[int, tuple[int, int]]:
    """Return the side of the square tiles that cover an image, and the shape of their grid."""
    longer_side = max(height, width)
    side = math.ceil(longer_side / math.ceil(longer_side / _MAX_TILE_SIDE))
    return side, (math.ceil(height / side), math.ceil(width / side))


def _find_peaks(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pair's largest FLIP error, and the offset `row * W + column` of that pixel.

    FLIP is 0 further than `RADIUS` from a perturbed pixel. Each pair is evaluated either in small
    windows around its perturbed cells or in tiles, whichever covers fewer pixels.
    """
    pair_count, height, width = pairs.shape[2:]
    difference_mask = compute_difference_mask(pairs)
    side, _ = _choose_tiling(height, width)
    cells = find_occupied_tiles(difference_mask, _CELL_SIDE)
    tiles = find_occupied_tiles(difference_mask, side, RADIUS)
    cell_cost = cells.sum((1, 2), keepdim=True) * (_CELL_SIDE + 4 * RADIUS) ** 2
    is_sparse = cell_cost < tiles.sum((1, 2), keepdim=True) * (side + 2 * RADIUS) ** 2
    # Non-negative floats sort like their bit patterns, so one int64 maximum finds value and offset.
    keys = torch.zeros(pair_count, dtype=torch.int64, device=pairs.device)
    for windows in chain(
        select_tiles(cells & is_sparse, _CELL_SIDE, RADIUS).split(),
        select_tiles(tiles & ~is_sparse, side).split(),
    ):
        errors = compute_flip(windows.extract_pixels(pairs, "replicate")).float()
        rows, columns = windows.get_coordinates()
        candidates = (errors.view(torch.int32).long() << 32) + (rows * width + columns)
        candidates *= windows.get_inside_mask(height, width)
        keys.scatter_reduce_(0, windows.image_indices, candidates.amax((1, 2)), "amax")
    return (keys >> 32).int().view(torch.float32), keys & (2**32 - 1)
