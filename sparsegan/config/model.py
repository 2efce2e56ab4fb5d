"""Settings that select and load a model."""

from dataclasses import dataclass
from typing import Any, Literal

from sparsegan.utils.errors import ConfigError


@dataclass(kw_only=True)
class ModelSpec:
    """The model to load.

    Args:
        model: timm:NAME, torchvision:NAME, hf:REPO, file.py:name, package.module:name, an ONNX,
            TorchScript or .pt2 file, a run directory or file from `train`, cifar10-nin,
            or the URL of a served model, as http://HOST/v2/models/NAME.
    """

    model: str = "timm:resnet18.a1_in1k"


@dataclass(kw_only=True)
class ModelOptions:
    """Options for loading a model. Each overrides the model's metadata.

    Args:
        weights: A state dict or checkpoint (.safetensors, .pt, .pth, .ckpt), or a run directory of
            `harden`.
        weights_key: The state dict's key in a checkpoint, such as ema.
        num_classes: The class count of a timm or torchvision network that loads --weights, or of a
            detector that returns only its final detections.
        transform_input: That argument of torchvision's googlenet or inception_v3, for --weights.
        output: The name or index of the output with the scores.
        assume_scores: Accept an output that resembles an embedding, tags or a top-k list.
        max_queries: The most images that this command sends to a served model, over all checks,
            retries and ranks.
        request_size: The most images in one request to a served model. By default up to 32.
        size: The model's input size, as a side length or [height, width]. Images are resized to it.
        crop: The fraction of the resized image that the center crop keeps, such as 0.875.
        channels: 1 or 3.
        mean: Subtracted from images in [0, 1] before the model, such as [0.485, 0.456, 0.406].
        std: Divides the images after `mean` is subtracted.
        transform: A custom torchvision transform, as file.py:name.
        resize_inside: Attack images at their original size, through the model's resize and crop.
        bgr: Whether the model expects its channels in the order blue, green, red.
        detector_layout: The layout of a detector's single output tensor, if it cannot be inferred.
        zero_shot_classes: The class names that make CLIP a classifier, as a list or a file.
        prompt: The text for each of those classes. If None, "a photo of a {}."
    """

    weights: str | None = None
    weights_key: str | None = None
    num_classes: int | None = None
    transform_input: bool | None = None
    output: int | str | None = None
    assume_scores: bool = False
    max_queries: int | None = None
    request_size: int | None = None
    size: int | list[int] | None = None
    crop: float | None = None
    channels: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    transform: Any = None
    resize_inside: bool = False
    bgr: bool | None = None
    detector_layout: Literal["yolov5", "yolov8", "fastestdet", "end2end"] | None = None
    zero_shot_classes: list[str] | str | None = None
    prompt: str | None = None

    def get_input_size(self) -> tuple[int, int] | None:
        size = [self.size] * 2 if isinstance(self.size, int) else self.size
        if size is not None and len(size) != 2:
            raise ConfigError(f"size: expected a side length or [height, width], got {size}.")
        return None if size is None else (size[0], size[1])
