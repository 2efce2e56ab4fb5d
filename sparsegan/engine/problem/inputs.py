"""Validate the arguments of an attack call, and convert images back to the caller's format."""

from typing import Any

import torch
from torch import Tensor

from sparsegan.data.images import MAX_SIDE
from sparsegan.utils.errors import DataError, reraise_as_user_error


def convert_to_uint8(images: Tensor) -> Tensor:
    """Return uint8 images of shape (N, C, H, W), from uint8 or from floats in [0, 1]."""
    if not isinstance(images, Tensor):
        raise DataError(f"images must be a tensor, got {type(images)}.")
    shape = tuple(images.shape)
    is_channels_last = images.ndim == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
    if images.ndim != 4 or not 1 <= shape[1] <= 4 or is_channels_last or not images.numel():
        raise DataError(f"images must have shape (N, C, H, W) with C <= 4, got {shape}.")
    if max(shape[2:]) > MAX_SIDE:
        raise DataError(f"The height and width must be at most {MAX_SIDE}, got {shape[2:]}.")
    if images.dtype == torch.uint8:
        return images
    low, high = torch.stack([images.min(), images.max()]).tolist()
    if not (images.is_floating_point() and low >= -1e-6 and high <= 1 + 1e-6):
        raise DataError(
            f"images must be uint8, or float in [0, 1], got {images.dtype} in "
            f"[{low:.3g}, {high:.3g}]. Normalize inside the model."
        )
    return _quantize_images(images)


def _quantize_images(images: Tensor) -> Tensor:
    return (images.detach().float() * 255).round().byte()


def convert_to_mask(mask: Any, images: Tensor) -> Tensor:
    """Return a bool tensor in the shape of `images`, from (H, W), (N, H, W) or (N, C, H, W)."""
    with reraise_as_user_error(f"The mask does not fit images of {tuple(images.shape)}"):
        is_mutable = torch.as_tensor(mask).to(images.device) != 0
        is_mutable = is_mutable[:, None] if is_mutable.ndim == 3 else is_mutable
        if is_mutable.shape[-2:] != images.shape[2:]:
            raise DataError(
                f"The mask is {tuple(is_mutable.shape)}, but the images are {tuple(images.shape)}."
            )
        return is_mutable.expand_as(images)


def convert_to_input_format(images: Tensor, originals: Tensor) -> Tensor:
    """Convert intensities in [0, 255] to the shape, dtype, range and device of `originals`.

    Unchanged values keep the exact bits of `originals`.
    """
    images = images.view(originals.shape).to(originals.device)
    if not originals.is_floating_point():
        return images.to(originals.dtype)
    scaled = images.to(torch.promote_types(originals.dtype, images.dtype)) / 255
    is_changed = images != _quantize_images(originals)
    return scaled.to(originals.dtype).where(is_changed, originals.detach())
