"""Decode images to 8 bits, applying EXIF orientation and alpha compositing."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from sparsegan.data.names import escape_file_name
from sparsegan.data.source import Item
from sparsegan.utils.errors import DataError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
                  ".avif", ".jfif")  # fmt: skip
MAX_FILE_PIXELS = 120_000_000
MAX_SIDE = 4096
_TIFF_SAMPLES_PER_PIXEL, _TIFF_EXTRA_SAMPLES = 277, 338


class ImageDecodeError(DataError):
    """One image cannot be decoded or preprocessed. A run continues with the others."""


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


@contextmanager
def open_image(item: Item) -> Iterator[Image.Image]:
    """Yield `item` in its stored mode. Pillow's errors in the block become `ImageDecodeError`."""
    try:
        if isinstance(item, np.ndarray):
            yield Image.fromarray(item[..., 0] if item.shape[2] == 1 else item)
        elif isinstance(item, Image.Image):
            yield item
        else:
            with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item) as image:
                if image.width * image.height > MAX_FILE_PIXELS:
                    raise ValueError(f"its size {image.size} exceeds the 120-megapixel limit")
                yield image
    except UnidentifiedImageError as error:  # its message contains a memory address
        raise ImageDecodeError("it is in no image format that Pillow reads") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ImageDecodeError(escape_file_name(str(error))) from error


def decode_image(item: Item, background: str = "white", bits: int | None = None) -> Image.Image:
    """Return an 8-bit image in mode L or RGB, composited over `background`."""
    with open_image(item) as image:
        _check_bands(image)
        # A PIL image from a user's Dataset already has the orientation that the model expects.
        oriented = image if image is item else ImageOps.exif_transpose(image)
        return _convert_to_8_bit(oriented, background, bits or 16)


def _check_bands(image: Image.Image) -> None:
    """Reject a TIFF whose fourth band is not tagged as alpha, such as an infrared band."""
    tags: Any = getattr(image, "tag_v2", {})
    band_count = tags.get(_TIFF_SAMPLES_PER_PIXEL, 1)
    has_alpha = tuple(tags.get(_TIFF_EXTRA_SAMPLES, ())) in ((1,), (2,))
    if band_count > 3 and image.mode != "CMYK" and not has_alpha:
        raise ValueError(f"expected 1 or 3 bands of data, got {band_count} bands")


def _convert_to_8_bit(image: Image.Image, background: str, bits: int) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point files have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        values, max_value = np.asarray(image), 2**bits - 1
        if values.min() < 0 or values.max() > max_value:
            raise ValueError(f"its range [{values.min()}, {values.max()}] exceeds {bits} bits")
        return Image.fromarray((values / (max_value / 255)).round().astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        canvas = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(canvas, image.convert("RGBA"))
    return image.convert(mode)


def to_pil_image(image: Tensor) -> Image.Image:
    """Convert a uint8 tensor `(C, H, W)`."""
    return decode_image(image.permute(1, 2, 0).cpu().numpy())
