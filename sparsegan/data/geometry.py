"""The map from an image's pixel coordinates to those of its preprocessed copy."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from sparsegan.data.preprocess import Preprocess
from sparsegan.utils.errors import ConfigError

_PROBE_WEIGHTS = np.array([[0.87, 0.13], [0.13, 0.87]])  # of the x and y ramps in two probes
_MAX_PROBE_RESIDUAL = 0.5  # root mean square, in 8-bit steps; rounding alone gives 0.3 to 0.4
_MAX_SNAP_DISTANCE = 0.25  # in output pixels
_MAX_FIT_POINTS = 20_000


@dataclass(frozen=True)
class AxisMap:
    """Maps the interval [0, `source_length`] to [`start`, `end`] in an output of `length`."""

    source_length: int
    length: int
    start: float
    end: float

    @property
    def scale(self) -> float:
        return (self.end - self.start) / self.source_length

    def get_source_indices(self) -> Tensor:
        """Return the source pixel at each output pixel's center `(length,)`, or -1 in padding."""
        centers = torch.arange(self.length, dtype=torch.float64) + 0.5
        positions = (centers - self.start) * self.source_length / (self.end - self.start)
        indices = positions.floor().long()
        return indices.where((indices >= 0) & (indices < self.source_length), -1)


@dataclass(frozen=True)
class Geometry:
    """A resize, followed by a crop or padding. Boxes are `(..., 4)`, as xyxy in pixels."""

    x: AxisMap
    y: AxisMap

    @property
    def size(self) -> tuple[int, int]:
        """The output's (height, width)."""
        return self.y.length, self.x.length

    @property
    def is_resize_only(self) -> bool:
        return all((axis.start, axis.end) == (0, axis.length) for axis in (self.x, self.y))

    def transform_boxes(self, boxes: Tensor) -> Tensor:
        """Return `boxes` in output coordinates, clipped to the visible part of the image."""
        columns = [
            (values.clamp(0, axis.source_length) * axis.scale + axis.start).clamp(0, axis.length)
            for values, axis in zip(boxes.unbind(-1), (self.x, self.y) * 2, strict=True)
        ]
        is_x_flipped, is_y_flipped = self.x.scale < 0, self.y.scale < 0
        order = (2 * is_x_flipped, 1 + 2 * is_y_flipped, 2 - 2 * is_x_flipped, 3 - 2 * is_y_flipped)
        return torch.stack([columns[index] for index in order], -1)

    def invert(self) -> Geometry:
        """Return the map from the output's coordinates to the source's."""
        axes = (
            AxisMap(a.length, a.source_length, -a.start / a.scale, (a.length - a.start) / a.scale)
            for a in (self.x, self.y)
        )
        return Geometry(*axes)

    def transform_label_map(self, labels: Tensor, padding_value: int) -> Tensor:
        """Resample `labels` `(H, W)` with the nearest neighbor."""
        rows, columns = self.y.get_source_indices()[:, None], self.x.get_source_indices()
        return labels[rows, columns].masked_fill((rows < 0) | (columns < 0), padding_value)


@lru_cache(maxsize=4096)
def compute_geometry(preprocess: Preprocess, height: int, width: int) -> Geometry:
    """Return what `preprocess` does to an image of `height` x `width`, after EXIF rotation."""
    size = preprocess.size or (height, width)
    if preprocess.transform and preprocess.size != (height, width):
        return _measure_geometry(preprocess, height, width)
    if size == (height, width):
        new_width, new_height, left, top = width, height, 0, 0
    else:
        new_width, new_height, left, top = preprocess.plan_resize(height, width)
    return Geometry(
        AxisMap(width, size[1], -left, new_width - left),
        AxisMap(height, size[0], -top, new_height - top),
    )


def _measure_geometry(preprocess: Preprocess, height: int, width: int) -> Geometry:
    """Fit the map of any library's transform to its responses to two oblique intensity ramps."""

    def compute_response(values: np.ndarray) -> np.ndarray:
        image = np.broadcast_to(np.rint(values), (height, width)).astype(np.uint8)
        return preprocess(image[..., None]).numpy()[0].astype(np.float64)

    x_ramp, y_ramp = ((np.arange(length) + 0.5) / length for length in (width, height))
    ramps = [np.rint(255 * (a * x_ramp + b * y_ramp[:, None])) for a, b in _PROBE_WEIGHTS]
    responses = [compute_response(x) for ramp in ramps for x in (ramp, 255 - ramp)]
    black, white = (compute_response(np.array(value)) for value in (0, 255))
    error = ConfigError(
        "Annotations cannot follow the transform, which does more than resize, crop, flip and pad "
        "with a constant. Use --size and --crop instead of --transform."
    )
    if any(x.shape != white.shape for x in (black, *responses)):
        raise error
    rows, columns = np.nonzero(white - black == 255)  # excludes padding
    sample = np.random.default_rng(0).permutation(len(rows))[:_MAX_FIT_POINTS]
    rows, columns = rows[sample], columns[sample]
    if len(set(rows)) < 2 or len(set(columns)) < 2:
        raise error
    # The source coordinates (2, points) of the output pixels, as fractions of the image's sides.
    samples = np.stack([response[rows, columns] for response in responses])
    intensities = (samples[0::2] + 255 - samples[1::2]) / 2  # the inverse cancels rounding bias
    fractions = np.linalg.solve(_PROBE_WEIGHTS, intensities / 255)
    axes, fitted = [], []
    for values, indices, source_length, length in zip(
        fractions, (columns, rows), (width, height), white.shape[::-1], strict=True
    ):
        slope, intercept = np.polyfit(indices + 0.5, values, 1)
        # Filters flatten the ramp within the outermost source pixels.
        is_interior = np.abs(slope * (indices + 0.5) + intercept - 0.5) < 0.5 - 1.5 / source_length
        if len(set(indices[is_interior])) > 1:
            slope, intercept = np.polyfit(indices[is_interior] + 0.5, values[is_interior], 1)
        fitted.append(slope * (indices + 0.5) + intercept)
        edges = (_snap_to_integer((edge - intercept) / slope) for edge in (0, 1))
        axes.append(AxisMap(source_length, length, *edges))
    residual = np.sqrt(np.mean((255 * _PROBE_WEIGHTS @ fitted - intensities) ** 2))
    # A nearest-neighbor resize adds an error of up to half a source pixel.
    if not residual <= _MAX_PROBE_RESIDUAL + 128 / min(height, width):
        raise error
    return Geometry(*axes)


def _snap_to_integer(value: float) -> float:
    """A resize followed by a crop or padding maps the image's edges to integers."""
    return float(round(value) if abs(value - round(value)) < _MAX_SNAP_DISTANCE else value)
