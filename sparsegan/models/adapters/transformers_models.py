"""Wrappers that give Hugging Face's detectors, encoders and CLIP models the common interfaces."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparsegan.models.adapters.detections import (
    MIN_SCORE,
    DenseOutputs,
    Detections,
    apply_nms,
    convert_to_corners,
    inherits_from,
    scale_boxes,
)
from sparsegan.models.errors import call_wrapped_model


def is_detr_model(net: nn.Module) -> bool:
    return inherits_from(net, "transformers", ("ForObjectDetection",))


class _Wrapper(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network
        self.training = network.training


class TransformersDetector(_Wrapper):
    """A detector of the DETR family, whose queries are the anchors.

    Args:
        network: Returns `logits` and `pred_boxes`.
        processor: Its image processor, whose postprocessing `detect` uses.
    """

    def __init__(self, network: nn.Module, processor: Any = None) -> None:
        super().__init__(network)
        self.processor = processor

    def forward(self, images: Tensor) -> DenseOutputs:
        output = call_wrapped_model(self.network, images)
        # A model with a "no object" class uses a softmax, and one without it the focal loss.
        has_no_object_class = output.logits.shape[-1] == self.network.config.num_labels + 1
        scores = (
            output.logits.softmax(-1)[..., :-1] if has_no_object_class else output.logits.sigmoid()
        )
        boxes = scale_boxes(output.pred_boxes, images.shape[3], images.shape[2])
        return {"boxes": convert_to_corners(boxes), "scores": scores}

    def detect(self, images: Tensor) -> Detections:
        if self.processor is None:
            return apply_nms(self(images), iou_threshold=1)  # DETR suppresses nothing
        output, sizes = call_wrapped_model(self.network, images), [images.shape[2:]] * len(images)
        postprocess = self.processor.post_process_object_detection
        return call_wrapped_model(postprocess, output, MIN_SCORE, sizes)


class TransformersEmbedder(_Wrapper):
    """Returns the projected image features, else the pooled output, else the class token."""

    def forward(self, images: Tensor) -> Tensor:
        encode = getattr(self.network, "get_image_features", self.network)
        return _get_embeddings(call_wrapped_model(encode, images))


class ZeroShotClassifier(_Wrapper):
    """Returns the logits `(N, classes)` of a CLIP-style model for one tokenized text per class."""

    text_embeddings: Tensor

    def __init__(self, network: nn.Module, tokens: Mapping[str, Tensor]) -> None:
        super().__init__(network)
        self.tokens = dict(tokens)
        self.register_buffer("text_embeddings", None)
        self._embed_texts()
        network.register_load_state_dict_post_hook(self._embed_texts)

    @torch.no_grad()
    def _embed_texts(self, *hook_arguments: object) -> None:
        tokens = {name: x.to(self.network.device) for name, x in self.tokens.items()}
        output = call_wrapped_model(lambda: self.network.get_text_features(**tokens))
        self.text_embeddings = F.normalize(_get_embeddings(output), dim=1)

    def forward(self, images: Tensor) -> Tensor:
        embeddings = _get_embeddings(call_wrapped_model(self.network.get_image_features, images))
        cosines = F.normalize(embeddings, dim=1) @ self.text_embeddings.T
        return cosines * self.network.logit_scale.exp() + getattr(self.network, "logit_bias", 0)


def _get_embeddings(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    pooled = getattr(output, "pooler_output", None)
    return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
