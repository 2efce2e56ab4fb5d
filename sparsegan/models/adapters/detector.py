"""The adapter for object detection."""

import inspect
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import ModelOptions, Task
from sparsegan.data.geometry import compute_geometry
from sparsegan.models.adapters.base import TaskAdapter
from sparsegan.models.adapters.detections import (
    DETECTION_KEYS,
    DenseOutputs,
    Detections,
    apply_nms,
    densify_detections,
    is_detection_list,
)
from sparsegan.models.adapters.torchvision_detectors import (
    TorchvisionDetector,
    is_torchvision_detector,
)
from sparsegan.models.adapters.transformers_models import TransformersDetector, is_detr_model
from sparsegan.models.adapters.yolo import LAYOUTS, infer_layout, validate_layout
from sparsegan.models.classifier import Classifier
from sparsegan.models.errors import call_wrapped_model
from sparsegan.models.outputs import flatten_outputs, format_shapes
from sparsegan.utils.errors import ConfigError, ModelSetupError

_DEFAULT_IOU_THRESHOLD = 0.5
_EXPECTED_OUTPUT = "`boxes` (N x anchors x 4) and `scores` (N x anchors x classes)"


class Detector(TaskAdapter):
    """Returns `boxes` `(N, anchors, 4)` as xyxy pixels, and `scores` `(N, anchors, classes)`.

    The scores are probabilities before NMS.

    Attributes:
        layout: The key in `LAYOUTS`, if the network returns one tensor. If None, it is inferred.
        class_count: From --num_classes or the class names, or 0 if it is unknown.
    """

    task = Task.DETECTION
    layout: str | None = None
    class_count = 0
    _has_explicit_channel_order = False
    _iou_threshold = _DEFAULT_IOU_THRESHOLD
    _is_validated = False

    def configure(self, options: ModelOptions) -> None:
        self.disable_cropping()
        if is_torchvision_detector(self.net):
            self.net = TorchvisionDetector(self.net)
        elif is_detr_model(self.net):
            self.net = TransformersDetector(self.net)
        self.layout = options.detector_layout or self.layout
        if self.layout not in (None, *LAYOUTS):
            raise ConfigError(f"detector_layout must be in {list(LAYOUTS)}, got {self.layout}.")
        self.class_count = options.num_classes or self.class_count or len(self.class_names or ())
        self._has_explicit_channel_order |= options.bgr is not None

    def copy_settings(self, other: Classifier) -> None:
        super().copy_settings(other)
        if isinstance(other, Detector):
            self.layout, self.class_count = other.layout, other.class_count
            self._has_explicit_channel_order = other._has_explicit_channel_order

    def forward(self, images: Tensor) -> DenseOutputs:
        outputs = self._decode_output(self.call_network(images), images)
        if not self._is_validated:
            _validate_outputs(outputs, len(images))
            self._is_validated = True
        return {"boxes": self._restore_boxes(outputs["boxes"], images), "scores": outputs["scores"]}

    @torch.no_grad()
    def detect(self, images: Tensor) -> Detections:
        """Return each image's `boxes` `(M, 4)`, `scores` `(M,)` and `labels` `(M,)`.

        They come from the network's own `detect` method if it has one, and otherwise from NMS.
        """
        own_detect = getattr(self.net, "detect", None)
        if not inspect.ismethod(own_detect):  # a submodule of that name is a detection head
            outputs = self(images)  # sets `_iou_threshold`
            return apply_nms(outputs, self._iou_threshold)
        results = call_wrapped_model(own_detect, self.prepare_inputs(self.offload(images)))
        if not is_detection_list(results) or len(results) != len(images):
            raise ModelSetupError(
                "The model's `detect` method must return one dict per image with the keys "
                f"{DETECTION_KEYS}, got {type(results).__name__}."
            )
        detections = [
            {key: torch.as_tensor(entry[key], device=images.device) for key in DETECTION_KEYS}
            for entry in results
        ]
        return [
            detection | {"boxes": self._restore_boxes(detection["boxes"], images)}
            for detection in detections
        ]

    def _decode_output(self, output: Any, images: Tensor) -> DenseOutputs:
        if is_detection_list(output):
            self._iou_threshold = 1
            return densify_detections(output, self._get_class_count())
        outputs = flatten_outputs(output)
        if {"boxes", "scores"} <= outputs.keys() and self.output is None:
            return {key: outputs[key] for key in ("boxes", "scores")}
        if self.layout is None and self.output is None and len(outputs) > 1:
            self._reject_separate_boxes(outputs)
        tensor = self._select_tensor(outputs)
        size = tuple(images.shape[2:])
        if self.resize is not None:
            size = compute_geometry(self.resize.preprocess, *size).size
        self.layout = self.layout or infer_layout(tensor, size)
        if self.layout == "fastestdet" and not (self._has_explicit_channel_order or self.bgr):
            self.bgr = True  # FastestDet is trained on images from OpenCV
            tensor = self._select_tensor(flatten_outputs(self.call_network(images)))
        class_count = self._get_class_count() if self.layout == "end2end" else self.class_count
        validate_layout(self.layout, tensor, class_count)
        self._iou_threshold = LAYOUTS[self.layout].iou_threshold
        return LAYOUTS[self.layout].decode(tensor.float(), size, class_count)

    def _select_tensor(self, outputs: dict[str, Tensor]) -> Tensor:
        """Ultralytics' models return the decoded tensor `(N, *, *)` with their feature maps."""
        has_rows = any(x.ndim == 3 for x in outputs.values()) and self.output is None
        dimensions = (3,) if has_rows else (3, 4)
        expected = f"{_EXPECTED_OUTPUT}, or one YOLO-style tensor,"
        return self.select_output(outputs, lambda x: x.ndim in dimensions, (), expected)

    @staticmethod
    def _reject_separate_boxes(outputs: dict[str, Tensor]) -> None:
        if any(x.ndim == 3 and x.shape[2] == 4 for x in outputs.values()):
            raise ModelSetupError(
                f"The format of the boxes in {format_shapes(outputs)} is unknown. Return "
                f"{_EXPECTED_OUTPUT}, as xyxy pixels and probabilities."
            )

    def _get_class_count(self) -> int:
        if not self.class_count:
            raise ModelSetupError(
                "The detector returns only its final detections, so its class count is unknown. "
                "Pass --num_classes, and include any background class."
            )
        return self.class_count

    def _restore_boxes(self, boxes: Tensor, images: Tensor) -> Tensor:
        """Map `boxes` from the network's input to `images`."""
        if self.resize is None:
            return boxes
        geometry = compute_geometry(self.resize.preprocess, *images.shape[2:])
        return geometry.invert().transform_boxes(boxes)


def _validate_outputs(outputs: DenseOutputs, image_count: int) -> None:
    boxes, scores = outputs["boxes"], outputs["scores"]
    if scores.ndim != 3 or boxes.shape != (image_count, scores.shape[1], 4):
        raise ModelSetupError(f"Expected {_EXPECTED_OUTPUT}, got {format_shapes(outputs)}.")
    if ((scores < -1e-3) | (scores > 1 + 1e-3)).any():
        low, high = scores.detach().aminmax()
        raise ModelSetupError(
            f"The detector's scores must be probabilities, got values in [{low:.3g}, {high:.3g}]. "
            "Apply the sigmoid or softmax in the model, or check --detector_layout."
        )
