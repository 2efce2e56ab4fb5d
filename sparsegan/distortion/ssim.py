"""Structural similarity (Wang et al., IEEE TIP 2004), evaluated only where two images differ.

It equals torchmetrics' SSIM, whose float32 convolutions compute inaccurate variances under TF32.
"""

import torch
from torch import Tensor

from sparsegan.distortion.windows import (
    RADIUS,
    apply_filter,
    build_filter_matrices,
    compute_difference_mask,
    find_occupied_tiles,
    select_tiles,
    stack_pairs,
)

MIN_SIDE = 2 * RADIUS + 1
_SIGMA, _C1, _C2 = 1.5, (0.01 * 255) ** 2, (0.03 * 255) ** 2
_TILE_SIDE = 16


def compute_ssim(originals: Tensor, images: Tensor) -> Tensor:
    """Return the mean SSIM of each pair, as float32 `(N,)` on the images' device.

    Args:
        originals: uint8 `(N, C, H, W)`, with `H` and `W` of at least `MIN_SIDE`.
        images: The same shape and dtype.

    >>> images = torch.full((1, 3, 16, 16), 128, dtype=torch.uint8)
    >>> compute_ssim(images, images).tolist()
    [1.0]
    """
    scores = [_compute_chunk_ssim(pairs) for pairs in stack_pairs(originals, images)]
    return torch.cat(scores).float().to(images.device)


def _compute_chunk_ssim(pairs: Tensor) -> Tensor:
    channels, _, _, height, width = pairs.shape
    offsets = torch.arange(-RADIUS, RADIUS + 1, dtype=torch.float64)
    gaussian = (-(offsets**2) / (2 * _SIGMA**2)).softmax(0)
    (matrix,) = build_filter_matrices(gaussian[None], _TILE_SIDE, pairs.device)
    # SSIM is exactly 1 wherever the filter covers no perturbed pixel.
    grid = find_occupied_tiles(compute_difference_mask(pairs), _TILE_SIDE, RADIUS)
    dissimilarities = torch.zeros_like(grid, dtype=torch.float64)
    for windows in select_tiles(grid, _TILE_SIDE).split():
        x, y = windows.extract_pixels(pairs, "reflect").transpose(0, 1).double()
        mean_x, mean_y, squares, product = (
            apply_filter(planes, matrix, matrix) for planes in (x, y, (x * x).addcmul_(y, y), x * y)
        )
        mean_squares, mean_product = mean_x**2 + mean_y**2, mean_x * mean_y
        luminance = (2 * mean_product + _C1) / (mean_squares + _C1)
        structure = (2 * (product - mean_product) + _C2) / (squares - mean_squares + _C2)
        dissimilarity = (1 - luminance * structure).sum(0) * windows.get_inside_mask(height, width)
        rows, columns = (windows.corners // _TILE_SIDE).T
        dissimilarities[windows.image_indices, rows, columns] = dissimilarity.sum((1, 2))
    return 1 - dissimilarities.sum((1, 2)) / (channels * height * width)
