"""The image transforms of `transfer --through`."""

import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from sparsegan.data.images import to_pil_image
from sparsegan.engine.problem.inputs import convert_to_uint8
from sparsegan.utils.errors import ConfigError, UserError, reraise_as_user_error
from sparsegan.utils.usercode import import_object

ImageTransform = Callable[[Tensor], Tensor]  # uint8 (N, C, H, W) to the same dtype and shape
MAX_RESIZE_FACTOR = 4


def parse_transform(spec: str) -> ImageTransform:
    """Return the transform for `jpeg:QUALITY`, `resize:FACTOR` or `file.py:function`."""
    kind, _, value = spec.lower().partition(":")
    if kind in ("jpeg", "jpg"):
        if not (value.isdecimal() and 1 <= int(value) <= 100):
            raise ConfigError(f"Expected a quality from 1 to 100, as in jpeg:90, got {spec!r}.")
        return partial(_apply_per_image, partial(_compress_jpeg, quality=int(value)))
    if kind == "resize":
        if not (re.fullmatch(r"\d*\.?\d+", value) and 0 < float(value) <= MAX_RESIZE_FACTOR):
            raise ConfigError(f"Expected a factor in (0, {MAX_RESIZE_FACTOR}], got {spec!r}.")
        return partial(_apply_per_image, partial(_resize_round_trip, factor=float(value)))
    if not value:
        raise ConfigError(f"--through takes jpeg:90, resize:0.5 or file.py:function, got {spec!r}.")
    return partial(_apply_user_function, import_object(spec), spec)


def _apply_per_image(function: Callable[[Image.Image], Image.Image], images: Tensor) -> Tensor:
    return torch.stack([pil_to_tensor(function(to_pil_image(image))) for image in images])


def _compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    encoded = io.BytesIO()
    image.save(encoded, "jpeg", quality=quality)
    return Image.open(encoded)


def _resize_round_trip(image: Image.Image, factor: float) -> Image.Image:
    width, height = (max(round(side * factor), 1) for side in image.size)
    scaled = image.resize((width, height), Image.Resampling.BILINEAR)
    return scaled.resize(image.size, Image.Resampling.BILINEAR)


def _apply_user_function(function: Any, spec: str, images: Tensor) -> Tensor:
    """Quantize the function's output to 8 bits, and clamp a filter's overshoot of [0, 1]."""
    hint = "It must map floats in [0, 1] of shape (N, C, H, W) to the same range and shape."
    with reraise_as_user_error(f"{spec} failed", hint), torch.no_grad():
        output = torch.as_tensor(function(images / 255)).cpu()
    if output.shape != images.shape:
        shapes = f"expected output shape {tuple(images.shape)}, got {tuple(output.shape)}"
        raise ConfigError(f"{spec}: {shapes}.")
    if output.is_floating_point() and output.min() >= -0.5 and output.max() <= 1.5:
        output = output.clamp(0, 1)
    try:
        return convert_to_uint8(output)
    except UserError as error:
        raise ConfigError(f"{spec}: {error}") from None
