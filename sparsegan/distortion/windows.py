"""Separable filtering of square image windows, for metrics that depend on a pixel's neighbourhood.

Filters are float64 matrix products. Neither the TF32 flags nor autocast apply to float64, so the
results do not depend on global state that another thread may change.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

RADIUS = 5  # of every filter, in pixels


class Windows(NamedTuple):
    """M square regions of `side` x `side` pixels, which may extend past the image border."""

    image_indices: Tensor  # (M,)
    corners: Tensor  # (M, 2): the top row and the left column
    side: int

    def split(self) -> Iterator[Windows]:
        """Yield chunks that fit a CPU's cache, or a few hundred megabytes on an accelerator."""
        pixel_limit = 2**15 if self.corners.is_cpu else 2**20
        chunk_size = max(pixel_limit // (self.side + 2 * RADIUS) ** 2, 1)
        for start in range(0, len(self.corners), chunk_size):
            chunk = slice(start, start + chunk_size)
            yield Windows(self.image_indices[chunk], self.corners[chunk], self.side)

    def get_coordinates(self, margin: int = 0) -> tuple[Tensor, Tensor]:
        """Return rows `(M, S, 1)` and columns `(M, 1, S)`, where `S = side + 2 * margin`."""
        offsets = torch.arange(-margin, self.side + margin, device=self.corners.device)
        rows, columns = (self.corners[:, :, None] + offsets).unbind(1)
        return rows[:, :, None], columns[:, None, :]

    def get_inside_mask(self, height: int, width: int) -> Tensor:
        """Return a bool tensor `(M, side, side)`: true where the pixel is inside the image."""
        rows, columns = self.get_coordinates()
        return ((rows >= 0) & (rows < height)) & ((columns >= 0) & (columns < width))

    def extract_pixels(self, pairs: Tensor, padding: Literal["replicate", "reflect"]) -> Tensor:
        """Return the windows with a margin of `RADIUS`, as `(C, 2, M, S, S)`.

        Args:
            pairs: Contiguous images of shape `(C, 2, N, H, W)`, from `stack_pairs`.
            padding: How pixels outside the image are filled, as in `torch.nn.functional.pad`.
        """
        height, width = pairs.shape[3:]
        rows, columns = self.get_coordinates(RADIUS)
        if padding == "reflect":
            rows = height - 1 - (height - 1 - rows.abs()).abs()
            columns = width - 1 - (width - 1 - columns.abs()).abs()
        rows = self.image_indices[:, None, None] * height + rows.clamp(0, height - 1)
        offsets = rows * width + columns.clamp(0, width - 1)
        planes = pairs.flatten(2).flatten(0, 1)
        pixels = planes.gather(1, offsets.view(1, -1).expand(len(planes), -1))
        return pixels.view(*pairs.shape[:2], *offsets.shape)


def stack_pairs(originals: Tensor, images: Tensor) -> Iterator[Tensor]:
    """Yield two `(N, C, H, W)` batches in chunks of bounded size, each as `(C, 2, n, H, W)`.

    The chunks stay on the images' device, except on Apple's MPS, which has no float64.
    """
    pixel_limit = 2**20 if images.is_cpu else 2**24
    chunk_size = max(pixel_limit // images.shape[2:].numel(), 1)
    for chunks in zip(originals.split(chunk_size), images.split(chunk_size), strict=True):
        pairs = torch.stack(chunks).permute(2, 0, 1, 3, 4).contiguous()
        yield pairs.cpu() if pairs.is_mps else pairs


def compute_difference_mask(pairs: Tensor) -> Tensor:
    """Return a bool tensor `(N, H, W)`: true where any channel differs within a pair."""
    return (pairs[:, 0] != pairs[:, 1]).amax(0)


def find_occupied_tiles(mask: Tensor, side: int, margin: int = 0) -> Tensor:
    """Return a bool grid `(N, ceil(H / side), ceil(W / side))` for a bool `mask` `(N, H, W)`.

    An entry is true if its tile, extended by `margin` pixels, contains a true pixel.
    """
    height, width = mask.shape[1:]
    padded = F.pad(mask, (margin, margin + -width % side, margin, margin + -height % side))
    rows = padded.unfold(1, side + 2 * margin, side).amax(-1)
    return rows.unfold(2, side + 2 * margin, side).amax(-1)


def select_tiles(grid: Tensor, side: int, margin: int = 0) -> Windows:
    """Return a window for each true entry of `grid`: its tile, extended by `margin` pixels."""
    entries = grid.nonzero()
    return Windows(entries[:, 0], side * entries[:, 1:] - margin, side + 2 * margin)


def build_filter_matrices(kernels: Tensor, side: int, device: torch.device) -> Tensor:
    """Return banded matrices `(K, side, side + 2 * RADIUS)` for kernels `(K, 2 * RADIUS + 1)`."""
    rows = [F.pad(kernels, (index, side - 1 - index)) for index in range(side)]
    return torch.stack(rows, 1).to(device)


def apply_filter(planes: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Filter `(..., S, S)` to `(..., side, side)` with matrices from `build_filter_matrices`."""
    return vertical @ (planes @ horizontal.T)
