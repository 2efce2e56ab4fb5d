"""Differentiable scores before NMS from torchvision's one-stage and two-stage detectors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparsegan.models.adapters.detections import (
    DenseOutputs,
    Detections,
    inherits_from,
    pad_anchors,
    scale_boxes,
)
from sparsegan.models.errors import call_wrapped_model


def is_torchvision_detector(net: nn.Module) -> bool:
    return inherits_from(net, "torchvision", ("GeneralizedRCNN", "RetinaNet", "FCOS", "SSD"))


class TorchvisionDetector(nn.Module):
    """Runs `network` up to its postprocessing. Column k of the scores is the label k."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network
        self.training = network.training

    def forward(self, images: Tensor) -> DenseOutputs:
        from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
        from torchvision.ops import clip_boxes_to_image

        inputs, _ = call_wrapped_model(self.network.transform, list(images))
        features = call_wrapped_model(self.network.backbone, inputs.tensors)
        features = {"0": features} if isinstance(features, Tensor) else features
        if isinstance(self.network, GeneralizedRCNN):
            boxes, scores = self._run_two_stages(inputs, features)
        else:
            boxes, scores = self._run_one_stage(inputs, list(features.values()))
        height, width = inputs.image_sizes[0]
        boxes = clip_boxes_to_image(boxes, (height, width))
        boxes = scale_boxes(boxes, images.shape[3] / width, images.shape[2] / height)
        return {"boxes": boxes, "scores": scores}

    def detect(self, images: Tensor) -> Detections:
        return call_wrapped_model(self.network, list(images))

    def _run_one_stage(self, inputs: Any, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        from torchvision.models.detection.fcos import FCOS
        from torchvision.models.detection.ssd import SSD

        network = self.network
        head = call_wrapped_model(network.head, features)
        anchors = call_wrapped_model(network.anchor_generator, inputs, features)
        coder, logits = network.box_coder, head["cls_logits"]
        decode = coder.decode if isinstance(network, FCOS) else coder.decode_single
        boxes = torch.stack(list(map(decode, head["bbox_regression"], anchors, strict=True)))
        if isinstance(network, FCOS):  # the geometric mean, with a finite derivative at 0
            return boxes, ((F.logsigmoid(logits) + F.logsigmoid(head["bbox_ctrness"])) / 2).exp()
        return boxes, _zero_background(logits) if isinstance(network, SSD) else logits.sigmoid()

    def _run_two_stages(self, inputs: Any, features: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Each proposal is an anchor, with the box of its best class."""
        rpn, heads = self.network.rpn, self.network.roi_heads
        proposals, _ = call_wrapped_model(rpn, inputs, features)
        pooled = call_wrapped_model(heads.box_roi_pool, features, proposals, inputs.image_sizes)
        embeddings = call_wrapped_model(heads.box_head, pooled)
        logits, deltas = call_wrapped_model(heads.box_predictor, embeddings)
        scores = _zero_background(logits)
        class_boxes = heads.box_coder.decode(deltas, proposals).reshape(*scores.shape, 4)
        boxes = class_boxes.take_along_dim(scores.argmax(1)[:, None, None], 1)[:, 0]
        counts, anchor_count = list(map(len, proposals)), rpn.post_nms_top_n()
        return (
            pad_anchors(boxes.split(counts), anchor_count),
            pad_anchors(scores.split(counts), anchor_count),
        )


def _zero_background(logits: Tensor) -> Tensor:
    """Return the softmax, with a score of 0 for class 0, which is never reported."""
    return F.pad(logits.softmax(-1)[..., 1:], (1, 0))
