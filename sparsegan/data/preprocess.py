"""Resize and crop an image to the model's input size, once, before the attack."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sparsegan.data.images import MAX_FILE_PIXELS, MAX_SIDE, ImageDecodeError, decode_image
from sparsegan.data.source import Item
from sparsegan.utils.errors import ConfigError


@dataclass(frozen=True)
class Preprocess:
    """Converts an image to a uint8 tensor `(C, H, W)`.

    Attributes:
        size: The output (height, width). Images of this size are not resized, so that saved
            adversarial examples stay unchanged. None keeps each image's size.
        crop: The fraction of the resized side that the center crop keeps. None resizes without
            preserving the aspect ratio.
        interpolation: The name of a Pillow resampling filter.
        channels: 1 or 3. None keeps each image's channels.
        transform: A function from a PIL image to uint8 `(C, H, W)`, which replaces these steps.
    """

    size: tuple[int, int] | None = None
    crop: float | None = 1.0
    interpolation: str = "bicubic"
    channels: int | None = None
    transform: Callable[[Image.Image], Tensor] | None = None

    def __post_init__(self) -> None:
        if not all(1 <= side <= MAX_SIDE for side in self.size or ()):
            raise ConfigError(f"size must be in [1, {MAX_SIDE}], got {self.size}.")
        if self.crop is not None and not 0.1 <= self.crop <= 1.5:
            raise ConfigError(f"crop must be in [0.1, 1.5], got {self.crop}.")
        if self.channels not in (None, 1, 3):
            raise ConfigError(f"channels must be 1 or 3, got {self.channels}.")

    def __call__(self, item: Item) -> Tensor:
        image = decode_image(item)
        has_size = self.size == (image.height, image.width)
        if self.transform and not has_size:
            return self.transform(image)
        if self.channels:
            image = image.convert("L" if self.channels == 1 else "RGB")
        if self.size and not has_size:
            image = self._resize(image, *self.size)
        return to_uint8_tensor(image)

    def plan_resize(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Return the resized (width, height) of such an image, then the crop's (left, top)."""
        crop_height, crop_width = self.size or (height, width)
        if self.crop is None:
            return crop_width, crop_height, 0, 0
        scale = max(int(crop_height / self.crop) / height, int(crop_width / self.crop) / width)
        new_width, new_height = (int(side * scale + 1e-6) for side in (width, height))
        if new_width * new_height > MAX_FILE_PIXELS:
            raise ImageDecodeError(f"{width}x{height} is too narrow to resize")
        left, top = round((new_width - crop_width) / 2), round((new_height - crop_height) / 2)
        return new_width, new_height, left, top

    def _resize(self, image: Image.Image, height: int, width: int) -> Image.Image:
        new_width, new_height, left, top = self.plan_resize(image.height, image.width)
        resized = image.resize(
            (new_width, new_height), Image.Resampling[self.interpolation.upper()]
        )
        return resized.crop((left, top, left + width, top + height))

    def without_resizing(self) -> Preprocess:
        return replace(self, size=None, crop=1.0, transform=None)

    def to_dict(self) -> dict[str, Any]:
        """Return the form that a run's identity stores."""
        values = {key: getattr(self, key) for key in ("size", "crop", "interpolation", "channels")}
        return {**values, "transform": str(self.transform)} if self.transform else values


def to_uint8_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
