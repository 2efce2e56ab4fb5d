"""The unit that an attack counts and minimizes: pixels, values, rows, columns or square tiles."""

import re
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from sparsegan.utils.errors import ConfigError


def normalize_unit_name(name: str) -> str:
    """Return the canonical spelling of a unit, or raise `ConfigError`."""
    normalized = str(name).strip().lower()
    if not re.fullmatch(r"pixels|values|rows|columns|tiles:[1-9][0-9]*", normalized):
        raise ConfigError(
            f"unit must be pixels, values, rows, columns or tiles:N (as tiles:4), got {name!r}."
        )
    return normalized


def format_unit_name(name: str) -> str:
    """Return the unit as a plural noun, such as "4x4 tiles"."""
    kind, _, side = name.partition(":")
    return f"{side}x{side} {kind}" if side else kind


class Units:
    """Groups the values of images of `shape` (C, H, W) into `total` units.

    Tiles are aligned with the top left corner, so those at the opposite edges may be smaller.

    >>> import torch
    >>> Units("rows", (1, 2, 3)).count_changed(torch.tensor([[[[0, 5, 5], [0, 0, 0]]]]))
    tensor([1])
    """

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self.name = normalize_unit_name(name)
        self.channels, self.height, self.width = shape
        side = int(self.name.partition(":")[2] or 1)
        line_shapes = {"rows": (1, self.width), "columns": (self.height, 1)}
        tile_shape = min(side, self.height), min(side, self.width)
        self.unit_shape = unit_height, unit_width = line_shapes.get(self.name, tile_shape)
        self.grid_shape = -(-self.height // unit_height), -(-self.width // unit_width)
        plane_count = self.channels if self.name == "values" else 1
        self.total = plane_count * self.grid_shape[0] * self.grid_shape[1]
        self.values_per_unit = self.channels // plane_count * unit_height * unit_width

    def group_values(self, values: Tensor) -> Tensor:
        """Reshape (N, C, pixels) to (N, values_per_unit, total). Edge tiles are zero-padded."""
        if self.unit_shape == (1, 1):
            return values.reshape(-1, self.values_per_unit, self.total)
        (rows, columns), (height, width) = self.grid_shape, self.unit_shape
        planes = values.reshape(-1, self.channels, self.height, self.width)
        planes = F.pad(planes, (0, columns * width - self.width, 0, rows * height - self.height))
        tiles = planes.view(-1, self.channels, rows, height, columns, width)
        return tiles.permute(0, 1, 3, 5, 2, 4).reshape(-1, self.values_per_unit, self.total)

    def ungroup_values(self, grouped: Tensor) -> Tensor:
        """Invert `group_values`."""
        if self.unit_shape == (1, 1):
            return grouped.reshape(-1, self.channels, self.height * self.width)
        tiles = grouped.reshape(-1, self.channels, *self.unit_shape, *self.grid_shape)
        planes = tiles.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)
        return planes[..., : self.height, : self.width].flatten(2)

    def sum_values(self, values: Tensor) -> Tensor:
        """Reduce (N, C, pixels) or (N, C, H, W) to (N, total)."""
        return self.group_values(values).sum(1)

    def broadcast_to_values(self, unit_values: Tensor) -> Tensor:
        """Expand (N, total) to (N, C, pixels)."""
        return self.ungroup_values(unit_values[:, None].expand(-1, self.values_per_unit, -1))

    def count_changed(self, delta: Tensor) -> Tensor:
        """Return how many units of each image have a non-zero entry in `delta`."""
        return self.sum_values(delta.float().abs()).count_nonzero(1)
