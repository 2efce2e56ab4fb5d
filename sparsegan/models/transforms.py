"""Decompose a transform into an 8-bit geometric part and a per-channel normalization.

The attack perturbs 8-bit images of the model's input size, so the first part runs before it and
the second inside the model. Both are measured with probe images, so any library's transform works.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sparsegan.data import ImageDecodeError
from sparsegan.data.images import MAX_FILE_PIXELS
from sparsegan.data.preprocess import to_uint8_tensor
from sparsegan.data.user_dataset import DETERMINISM_TRIALS
from sparsegan.models.classifier import Classifier
from sparsegan.utils.errors import ModelSetupError, UserError, reraise_as_user_error

PROBE_SIZE = (320, 240)  # width, height
_MAX_ASPECT_RATIO = MAX_FILE_PIXELS // 2**18  # up to which a resized image fits in memory


@dataclass(frozen=True)
class Transform:
    """Applies `function` to a PIL image, and inverts its normalization to get uint8 `(C, H, W)`."""

    function: Callable[[Any], Any]
    name: str
    mode: str = "RGB"
    mean: tuple[float, ...] | None = None  # None if `function` returns an 8-bit image
    std: tuple[float, ...] | None = None
    bgr: bool = False

    def __str__(self) -> str:
        return self.name

    def compute_output(self, image: Image.Image) -> Tensor:
        """Return the output of `function` as a tensor `(C, H, W)` in RGB order."""
        with reraise_as_user_error("The transform fails on a PIL image"):
            output = self.function(image.convert(self.mode))
            is_image = isinstance(output, Image.Image)
            tensor = to_uint8_tensor(output) if is_image else torch.as_tensor(output)
        if tensor.ndim != 3 or len(tensor) not in (1, 3):
            raise ModelSetupError(f"The transform must return C x H x W, got {[*tensor.shape]}.")
        tensor = tensor.as_subclass(Tensor)
        return tensor.flip(0) if self.bgr else tensor

    def __call__(self, image: Image.Image) -> Tensor:
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise ImageDecodeError(f"{image.width}x{image.height} is too narrow to resize")
        try:
            values = self.compute_output(image)
        except UserError as error:
            raise ImageDecodeError(str(error).rstrip(".")) from error
        if self.mean is None or self.std is None:
            return values
        mean, std = torch.tensor([self.mean, self.std]).view(2, -1, 1, 1)
        return ((values * std + mean) * 255).round().clamp(0, 255).byte()

    def probe_color(self, color: tuple[int, int, int]) -> Tensor:
        """Return the central output pixel `(C,)` for a uniform image."""
        values = self.compute_output(Image.new("RGB", PROBE_SIZE, color))
        return values[:, values.shape[1] // 2, values.shape[2] // 2].double()


def decompose_transform(
    function: Callable[[Any], Any], name: str, channels: int | None = None
) -> Transform:
    """Measure the normalization and channel order of `function`, which must be deterministic."""
    noise = np.random.default_rng(0).integers(0, 256, (*PROBE_SIZE[::-1], 3), np.uint8)
    image, transform = Image.fromarray(noise), Transform(function, name)
    if channels == 1 and len(transform.compute_output(image)) != 1:
        transform = replace(transform, mode="L")
    output, *repeats = (transform.compute_output(image) for _ in range(DETERMINISM_TRIALS))
    if not all(map(output.equal, repeats)):
        raise ModelSetupError("The transform is not deterministic. Remove its random steps.")
    if output.dtype == torch.uint8:
        return transform
    black, white = transform.probe_color((0, 0, 0)), transform.probe_color((255, 255, 255))
    red = (transform.probe_color((255, 0, 0)) - black) / (white - black)
    transform = replace(transform, bgr=bool(red[-1] - red[0] > 0.5))
    black, gray, white = (transform.probe_color((value,) * 3) for value in (0, 85, 255))
    scale = white - black
    if not ((scale > 0) & (((gray - black) / scale - 1 / 3).abs() < 2e-3)).all():
        raise ModelSetupError(
            "The transform's intensity mapping is not an increasing affine function. Move those "
            "steps into the model, so that they also apply to the perturbed images."
        )
    mean, std = round_significant_digits(-black / scale), round_significant_digits(1 / scale)
    return replace(transform, mean=mean, std=std)


def round_significant_digits(values: Tensor) -> tuple[float, ...]:
    """Round to 6 significant digits, which removes float32 error, and replace -0.0 with 0.0."""
    return tuple(float(f"{value:.6g}") + 0 for value in values.tolist())


def set_transform(model: Classifier, transform: Transform, always: bool = False) -> None:
    """Set the model's preprocessing. Unless `always`, images of its output size bypass it."""
    landscape = transform(Image.new("RGB", PROBE_SIZE)).shape
    portrait = transform(Image.new("RGB", PROBE_SIZE[::-1])).shape
    channels, height, width = landscape
    size = (height, width) if landscape == portrait and not always else None
    model.preprocess = replace(model.preprocess, size=size, channels=channels, transform=transform)
    if transform.mean is not None:
        model.set_normalization(transform.mean, transform.std)
        model.bgr = transform.bgr
