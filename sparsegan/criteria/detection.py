"""The criterion for object detectors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparsegan.config import Task
from sparsegan.criteria.base import Criterion, Outputs, Reference
from sparsegan.criteria.tensors import (
    PADDING,
    concatenate_batches,
    convert_to_indices,
    create_index_mask,
    format_shapes,
)
from sparsegan.models.outputs import flatten_outputs
from sparsegan.utils.errors import ConfigError, DataError, ModelSetupError

_MIN_SCORE = 1e-7  # scores are clamped to this distance from 0 and 1
_EXCLUDED = -1e4  # the margin of a class or an object that does not count
_IOU_SCALE = 8  # logits per unit of IoU
_NMS_IOU = 0.5  # between clean detections, when `object_index` selects one
_LOSS_TEMPERATURE = 0.25  # in logits
_ANNEAL_SCALE = 0.05


@dataclass(kw_only=True)
class ObjectVanishing(Criterion):
    """The detector misses all objects, or those of some classes, or a chosen one.

    Without annotations or `object_index`, no score may reach the threshold anywhere in the image.
    Otherwise an object is missed if no box with its class and that score overlaps it by
    `iou_threshold`. The margin is in logits of the score.

    Args:
        score_threshold: The lowest score of a detection.
        classes: Only objects of these classes must vanish. If None, all classes.
        object_index: Only this object must vanish: an index into the image's annotations of
            `classes`, or else into its clean detections by descending score.
        iou_threshold: The lowest intersection over union of an object and its detection.
    """

    score_threshold: float = 0.5
    classes: tuple[int, ...] | None = None
    object_index: int | None = None
    iou_threshold: float = 0.5

    task = Task.DETECTION
    is_collective = True

    def __post_init__(self) -> None:
        self.classes = convert_to_indices(self.classes, "classes")
        for name in ("score_threshold", "iou_threshold"):
            if not 0 < (value := getattr(self, name)) < 1:
                raise ConfigError(f"{name} must be in (0, 1), got {value}.")
        if self.object_index is not None and self.object_index < 0:
            raise ConfigError(f"object_index must be at least 0, got {self.object_index}.")

    def select_outputs(self, output: Any) -> dict[str, Tensor]:
        tensors = flatten_outputs(output)
        boxes, scores = (tensors.get(name, torch.empty(0)) for name in ("boxes", "scores"))
        if scores.ndim != 3 or boxes.shape != (*scores.shape[:2], 4):
            raise ModelSetupError(
                "A detector must return boxes (N, anchors, 4) and scores (N, anchors, classes), "
                f"got {format_shapes(tensors)}."
            )
        if not scores.shape[1]:
            boxes, scores = F.pad(boxes, (0, 0, 0, 1)), F.pad(scores, (0, 0, 0, 1))
        return {"boxes": boxes.float(), "scores": scores.float()}

    def summarize_outputs(self, outputs: Outputs) -> Tensor:
        """Return each class's highest score, which does not depend on the order of the anchors."""
        return outputs["scores"].amax(1)

    def estimate_margin_error(self, summary_error: Tensor, summary: Tensor) -> Tensor:
        return summary_error / (self.score_threshold * (1 - self.score_threshold))

    def build_reference(self, clean_outputs: Outputs, annotations: Any = None) -> dict[str, Tensor]:
        """Return the mask `classes` (N, classes), and any objects' `boxes` and `labels`."""
        scores = clean_outputs["scores"]
        low, high = torch.stack(scores.nan_to_num(0, 0, 0).aminmax()).tolist()
        if low < 0 or high > 1 + 1e-3:
            raise ModelSetupError(
                f"A detector's scores must be probabilities, got values in [{low:.3g}, {high:.3g}]."
            )
        class_mask = create_index_mask(self.classes, "classes", scores[:, 0])
        if annotations is not None:
            boxes, labels = _validate_objects(annotations, scores.shape[2])
        elif self.object_index is not None:
            boxes, labels = self._list_detections(clean_outputs, class_mask, self.object_index + 1)
        else:
            return {"classes": class_mask}
        is_selected = (labels >= 0) & class_mask.gather(1, labels.clamp(min=0))
        if self.object_index is not None:
            is_selected &= is_selected.cumsum(1) == self.object_index + 1
        count = max(int(is_selected.sum(1).max()), 1)
        order = is_selected.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
        return {
            "classes": class_mask,
            "boxes": boxes.take_along_dim(order[..., None], 1),
            "labels": labels.where(is_selected, PADDING).gather(1, order),
        }

    def _list_detections(
        self, outputs: Outputs, class_mask: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the boxes and labels of the `count` best detections, after per-class NMS."""
        from torchvision.ops import batched_nms  # torchvision imports slowly

        objects = []
        is_detected = (outputs["scores"] >= self.score_threshold) & class_mask[:, None]
        for boxes, scores, mask in zip(
            outputs["boxes"], outputs["scores"], is_detected, strict=True
        ):
            anchors, labels = mask.nonzero().T
            kept = batched_nms(boxes[anchors], scores[anchors, labels], labels, _NMS_IOU)[:count]
            objects.append({"boxes": boxes[anchors[kept]][None], "labels": labels[kept][None]})
        return _validate_objects(concatenate_batches(objects), class_mask.shape[1])

    def _compute_detection_margins(self, outputs: Outputs, reference: Reference) -> Tensor:
        """Return shape (N, anchors, classes or objects): >= 0 for a detection that must vanish."""
        scores = outputs["scores"]
        threshold = math.log(self.score_threshold / (1 - self.score_threshold))
        if "labels" not in reference:
            margins = _compute_logits(scores) - threshold
            return margins.masked_fill(~reference["classes"][:, None], _EXCLUDED)
        from torchvision.ops import box_iou

        labels = reference["labels"][:, None]
        margins = _compute_logits(scores.take_along_dim(labels.clamp(min=0), 2)) - threshold
        # An object's area is positive, so that the union with an empty box is too.
        corners = reference["boxes"][..., :2]
        objects = torch.cat([corners, reference["boxes"][..., 2:].maximum(corners + 1e-2)], 2)
        iou_margins = _IOU_SCALE * (box_iou(outputs["boxes"], objects) - self.iou_threshold)
        return margins.minimum(iou_margins).masked_fill(labels < 0, _EXCLUDED)

    def compute_margin(self, outputs: Outputs, reference: Reference) -> Tensor:
        return self._compute_detection_margins(outputs, reference).amax((1, 2))

    def compute_loss(self, outputs: Outputs, reference: Reference) -> Tensor:
        """Return a soft maximum, so that every anchor near the threshold has a gradient."""
        margins = self._compute_detection_margins(outputs, reference)
        return _LOSS_TEMPERATURE * (margins / _LOSS_TEMPERATURE).logsumexp((1, 2))

    def compute_tempered_loss(
        self, outputs: Outputs, reference: Reference, temperature: float, bias: Tensor | float = 0
    ) -> Tensor:
        margins = self._compute_detection_margins(outputs, reference)
        softness = _LOSS_TEMPERATURE + _ANNEAL_SCALE * temperature
        return softness / temperature * (margins / softness).logsumexp((1, 2))

    def get_postprocessed_model(
        self, model: Any, summary_size: int
    ) -> Callable[[Tensor], Outputs] | None:
        """Return the method `detect` of `model`, with each of its detections as one anchor."""
        detect = getattr(model, "detect", None)
        if not callable(detect) or isinstance(detect, nn.Module):  # a submodule is a detection head
            return None
        return lambda images: _convert_to_anchors(detect(images), summary_size)


def _compute_logits(scores: Tensor) -> Tensor:
    """Return the logits of `scores`, with a gradient also where a score is saturated."""
    clamped = scores.detach().clamp(_MIN_SCORE, 1 - _MIN_SCORE)
    return (clamped + (scores - scores.detach())).logit()


def _validate_objects(annotations: Any, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the boxes and labels, with one more entry of padding."""
    if not (isinstance(annotations, Mapping) and {"boxes", "labels"} <= annotations.keys()):
        raise DataError("A detector's annotations must be a dict of boxes and labels.")
    boxes, labels = annotations["boxes"].float(), annotations["labels"].long()
    if labels.ndim != 2 or boxes.shape != (*labels.shape, 4):
        raise DataError(
            f"Expected boxes (N, M, 4) and labels (N, M), got {format_shapes(annotations)}."
        )
    boxes, labels = F.pad(boxes, (0, 0, 0, 1)), F.pad(labels, (0, 1), value=PADDING)
    if (max_label := int(labels.max())) >= class_count:
        raise DataError(
            f"An object has label {max_label}, but the model has {class_count} classes."
        )
    return boxes, labels


def _convert_to_anchors(detections: list[dict[str, Tensor]], class_count: int) -> Outputs:
    images = []
    for image in detections:
        scores = F.one_hot(image["labels"].long(), class_count) * image["scores"][:, None]
        images.append({"boxes": image["boxes"][None], "scores": scores[None]})
    anchors = concatenate_batches(images)
    return {"boxes": anchors["boxes"], "scores": anchors["scores"].clamp(min=0)}
