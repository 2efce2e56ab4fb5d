"""Unpack and validate batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsegan.criteria.classification import convert_to_class_indices
from sparsegan.engine.problem.inputs import convert_to_uint8
from sparsegan.utils.errors import DataError

# Images `(N, C, H, W)`, uint8 or float in [0, 1], or a sequence of images, labels `(N,)`, ...
type Batch = Tensor | Sequence[Tensor]
_RANGE_TOLERANCE = 1e-6


def get_images(batch: Batch) -> Tensor:
    return batch[0] if isinstance(batch, Sequence) else batch


def split_batch(batch: Batch) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, Sequence) or len(batch) < 2:
        raise DataError(f"Expected batches of (images, labels), got {type(batch).__name__}.")
    return batch[0], batch[1]


def convert_images(batch: Batch) -> Tensor:
    """Return the validated images as uint8. This synchronises with the host if they are floats."""
    images = convert_to_uint8(get_images(batch))
    if images.shape[1] not in (1, 3):
        raise DataError(f"Expected images with 1 or 3 channels, got {images.shape[1]}.")
    return images


def convert_labelled_batch(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return validated uint8 images and int64 labels. This synchronises with the host."""
    images, labels = split_batch(batch)
    images = convert_images(images)
    return images, convert_to_class_indices(labels, "labels", len(images), images.device)


class BatchValidator:
    """Converts training batches without a host synchronisation in each step.

    Shapes, dtypes and the first batch's values are checked immediately. Later values are clamped,
    so that no kernel asserts, and their ranges accumulate on the device for `raise_if_invalid`.
    """

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[Tensor, Tensor]] = {}
        self._has_checked_images = False
        self._class_count = 0

    def convert_images(self, images: Tensor) -> Tensor:
        """Return `images` as uint8 `(N, C, H, W)`."""
        if self._has_checked_images and isinstance(images, Tensor) and images.is_floating_point():
            self._record_range("images", images.detach())
            images = (images.detach().float() * 255).round_().clamp_(0, 255).byte()
        self._has_checked_images = True
        return convert_images(images)

    def convert_labels(self, labels: Tensor, images: Tensor, class_count: int) -> Tensor:
        """Return `labels` as int64 `(N,)`, clamped to `[0, class_count)`."""
        is_first_batch, self._class_count = not self._class_count, class_count
        if is_first_batch or not isinstance(labels, Tensor) or labels.shape != images.shape[:1]:
            labels = convert_to_class_indices(labels, "labels", len(images), images.device)
        if labels.is_floating_point():
            self._record_range("label_fractions", labels.frac())
        labels = labels.to(images.device, torch.int64)
        self._record_range("labels", labels)
        if is_first_batch:
            self.raise_if_invalid()
        return labels.clamp(0, class_count - 1)

    def raise_if_invalid(self) -> None:
        """Raise DataError if a batch since the last call was out of range. This synchronises."""
        ranges = {name: torch.stack(bounds).tolist() for name, bounds in self._ranges.items()}
        self._ranges = {}
        low, high = ranges.get("images", (0, 0))
        if not (low >= -_RANGE_TOLERANCE and high <= 1 + _RANGE_TOLERANCE):
            raise DataError(
                f"Expected float images in [0, 1], got [{low:.3g}, {high:.3g}]. "
                "Move the normalisation into the model."
            )
        if any(ranges.get("label_fractions", ())):
            raise DataError("Expected integer labels, got fractional values.")
        low, high = ranges.get("labels", (0, -1))
        if low < 0 or high >= self._class_count:
            raise DataError(
                f"Expected labels in [0, {self._class_count - 1}] (num_classes="
                f"{self._class_count}), got [{low}, {high}]."
            )

    def _record_range(self, name: str, values: Tensor) -> None:
        low, high = values.aminmax()
        if previous := self._ranges.get(name):
            low, high = low.minimum(previous[0]), high.maximum(previous[1])
        self._ranges[name] = low, high
