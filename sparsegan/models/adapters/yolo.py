"""Identify and decode the single output tensor of a YOLO-style detector."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegan.models.adapters.detections import (
    DenseOutputs,
    convert_to_corners,
    densify_detections,
    scale_boxes,
)
from sparsegan.utils.errors import AmbiguousInputError, ModelSetupError

Size = tuple[int, ...]  # the (height, width) of the network's input
_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_ANCHORS_PER_CELL = 3  # in YOLOv3, v5 and v7
_MAX_NORMALIZED_COORDINATE = 2  # the centers of a grid of anchors in pixels far exceed this


def _convert_center_boxes(boxes: Tensor, size: Size) -> Tensor:
    """Return xyxy pixels from cxcywh in pixels, or in fractions as in TensorFlow exports."""
    are_fractions = boxes[..., :2].amax((1, 2), keepdim=True) <= _MAX_NORMALIZED_COORDINATE
    pixels = torch.where(are_fractions, scale_boxes(boxes, size[1], size[0]), boxes)
    return convert_to_corners(pixels)


def _decode_yolov5(rows: Tensor, size: Size, class_count: int) -> DenseOutputs:
    boxes = _convert_center_boxes(rows[..., :4], size)
    return {"boxes": boxes, "scores": rows[..., 4:5] * rows[..., 5:]}


def _decode_yolov8(columns: Tensor, size: Size, class_count: int) -> DenseOutputs:
    rows = columns.mT
    return {"boxes": _convert_center_boxes(rows[..., :4], size), "scores": rows[..., 4:]}


def _decode_end_to_end(rows: Tensor, size: Size, class_count: int) -> DenseOutputs:
    detections = [{"boxes": x[:, :4], "scores": x[:, 4], "labels": x[:, 5].round()} for x in rows]
    return densify_detections(detections, class_count)


def _decode_fastestdet(cells: Tensor, size: Size, class_count: int) -> DenseOutputs:
    """Decode as dog-qiuqiu/FastestDet does: score = objectness^0.6 * class probability^0.4."""
    row_count, column_count = cells.shape[2:]
    x = (torch.arange(column_count, device=cells.device) + cells[:, 1].tanh()) / column_count
    y = (torch.arange(row_count, device=cells.device)[:, None] + cells[:, 2].tanh()) / row_count
    fractions = torch.stack([x, y, *cells[:, 3:5].sigmoid().unbind(1)], -1).flatten(1, 2)
    boxes = convert_to_corners(scale_boxes(fractions, size[1], size[0]))
    # The powers have an infinite derivative at 0.
    scores = cells[:, :1].clamp_min(1e-12) ** 0.6 * cells[:, 5:].clamp_min(1e-12) ** 0.4
    return {"boxes": boxes, "scores": scores.flatten(2).mT}


class TensorLayout(NamedTuple):
    decode: Callable[[Tensor, Size, int], DenseOutputs]  # also takes the class count, or 0
    description: str
    count_classes: Callable[[torch.Size], int]  # at most 0 if the shape does not fit
    iou_threshold: float  # of the NMS in the model's reference implementation


LAYOUTS = {
    "yolov5": TensorLayout(
        _decode_yolov5, "N x anchors x (5 + classes)", lambda x: (len(x) == 3) * (x[2] - 5), 0.45
    ),
    "yolov8": TensorLayout(
        _decode_yolov8, "N x (4 + classes) x anchors", lambda x: (len(x) == 3) * (x[1] - 4), 0.7
    ),
    "fastestdet": TensorLayout(
        _decode_fastestdet, "N x (5 + classes) x H x W", lambda x: (len(x) == 4) * (x[1] - 5), 0.45
    ),
    "end2end": TensorLayout(
        _decode_end_to_end, "N x detections x 6", lambda x: int(x[2:] == (6,)), 1
    ),
}


def infer_layout(output: Tensor, size: Size) -> str:
    """Return the key in `LAYOUTS` that the shape and values of `output` prove.

    Raises:
        AmbiguousInputError: If they prove none.
    """
    cell_counts = {
        sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)
        for strides in _STRIDE_SETS
    }
    evidence = {
        "yolov5": output.shape[1] / _ANCHORS_PER_CELL in cell_counts,
        "yolov8": output.shape[2] in cell_counts,
        "fastestdet": output.ndim == 4 and bool(((output[:, 5:].sum(1) - 1).abs() < 0.01).all()),
    }
    names = [
        k for k, fits in evidence.items() if fits and LAYOUTS[k].count_classes(output.shape) > 0
    ]
    if len(names) == 1:
        return names[0]
    choices = "; ".join(f"{name} for {layout.description}" for name, layout in LAYOUTS.items())
    raise AmbiguousInputError(
        f"Cannot infer the layout of the detector's output of {_format_shape(output)}. Pass "
        f"--detector_layout: {choices}. For another layout, return `boxes` and `scores`.",
        "detector_layout",
        list(LAYOUTS),
    )


def validate_layout(name: str, output: Tensor, class_count: int) -> None:
    """Raise if `output` does not fit the layout `name`. `class_count` is 0 if it is unknown."""
    layout = LAYOUTS[name]
    actual_count = layout.count_classes(output.shape)
    if actual_count <= 0 or (name != "end2end" and class_count not in (0, actual_count)):
        classes = f" with {class_count} classes" if class_count else ""
        raise ModelSetupError(
            f"The layout {name} has {layout.description}{classes}, got {_format_shape(output)}. "
            "Check --detector_layout."
        )


def _format_shape(output: Tensor) -> str:
    return " x ".join(["N", *map(str, output.shape[1:])])
