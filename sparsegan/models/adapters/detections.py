"""Convert between a detector's dense outputs and its lists of final detections."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparsegan.utils.errors import ModelSetupError

DenseOutputs = dict[str, Tensor]  # `boxes` (N, anchors, 4) and `scores` (N, anchors, classes)
Detections = list[dict[str, Tensor]]  # per image: `boxes` (M, 4), `scores` (M,) and `labels` (M,)
DETECTION_KEYS = ("boxes", "scores", "labels")
MIN_SCORE, MAX_DETECTIONS = 1e-3, 300  # the values with which YOLO computes mAP
_MAX_NMS_CANDIDATES = 3000


def is_detection_list(output: Any) -> bool:
    """Return whether `output` has torchvision's format: one dict of detections per image."""
    return isinstance(output, list | tuple) and all(
        isinstance(entry, Mapping) and set(DETECTION_KEYS) <= set(entry) for entry in output
    )


def scale_boxes(boxes: Tensor, x_factor: float, y_factor: float) -> Tensor:
    """Multiply the coordinates of `boxes` `(..., 4)` without copying constants to their device."""
    return torch.stack([boxes[..., 0::2] * x_factor, boxes[..., 1::2] * y_factor], -1).flatten(-2)


def convert_to_corners(boxes: Tensor) -> Tensor:
    """Convert `boxes` `(..., 4)` from center and size to xyxy."""
    from torchvision.ops import box_convert

    return box_convert(boxes, "cxcywh", "xyxy")


def inherits_from(net: nn.Module, package: str, name_suffixes: tuple[str, ...]) -> bool:
    """Return whether a class of `net` is such a class of `package`, without importing that."""
    return any(
        base.__module__.startswith(f"{package}.") and base.__name__.endswith(name_suffixes)
        for base in type(net).__mro__
    )


def pad_anchors(tensors: Sequence[Tensor], anchor_count: int) -> Tensor:
    """Stack tensors `(M, K)` as `(N, anchor_count, K)`, with zeros in the added rows."""
    return torch.stack([F.pad(x, (0, 0, 0, anchor_count - len(x))) for x in tensors])


def densify_detections(detections: Detections, class_count: int) -> DenseOutputs:
    """Return the `MAX_DETECTIONS` best detections as anchors that have a score for one class."""
    boxes, scores = [], []
    for entry in detections:
        order = entry["scores"].argsort(descending=True, stable=True)[:MAX_DETECTIONS]
        labels = entry["labels"][order].long()
        if len(invalid := labels[(labels < 0) | (labels >= class_count)]):
            raise ModelSetupError(
                f"The detector returns the label {int(invalid[0])}, but it has {class_count} "
                "classes. Pass --num_classes, and include any background class."
            )
        boxes.append(entry["boxes"][order])
        scores.append(entry["scores"][order, None] * F.one_hot(labels, class_count))
    return {
        "boxes": pad_anchors(boxes, MAX_DETECTIONS),
        "scores": pad_anchors(scores, MAX_DETECTIONS),
    }


def apply_nms(outputs: DenseOutputs, iou_threshold: float) -> Detections:
    """Assign each anchor its best class, and apply non-maximum suppression within each class."""
    from torchvision.ops import batched_nms  # torchvision imports slowly

    detections = []
    for boxes, class_scores in zip(
        outputs["boxes"].float(), outputs["scores"].float(), strict=True
    ):
        scores, labels = class_scores.max(1)
        kept = scores.argsort(descending=True, stable=True)[:_MAX_NMS_CANDIDATES]
        kept = kept[scores[kept] >= MIN_SCORE]
        kept = kept[batched_nms(boxes[kept], scores[kept], labels[kept], iou_threshold)]
        kept = kept[:MAX_DETECTIONS]
        detections.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
    return detections
