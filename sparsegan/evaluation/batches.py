"""Read a run's images in batches of one shape."""

import threading
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sparsegan.criteria.tensors import map_tensors, select_rows
from sparsegan.data import ImageDecodeError, ImageSet, Preprocess
from sparsegan.data.images import MAX_SIDE, decode_image
from sparsegan.data.masks import Masks
from sparsegan.data.source import Item
from sparsegan.data.workers import count_host_workers
from sparsegan.utils.errors import DataError

FILES_PER_THREAD = 16  # read ahead of decoding; also bounds the delay of a cancellation


@dataclass
class DecodedBatch:
    """Images of one shape, or an image that could not be read."""

    indices: list[int]
    images: Tensor = field(default_factory=lambda: torch.empty(0))
    masks: Tensor | None = None
    error: str = ""


@dataclass
class AttackBatch:
    """The inputs of one attack call in a run, or one unreadable image with its `error`."""

    indices: list[int]  # in the task's images
    ids: list[str]
    images: Tensor  # uint8 `(N, C, H, W)`
    labels: Any  # class indices `(N,)`, the criterion's annotations, or None if there are neither
    targets: Tensor | None = None
    masks: Tensor | None = None
    error: str = ""
    shard_index: int = 0
    is_last_in_shard: bool = False

    def select(self, subset: slice) -> Self:
        changes: dict[str, Any] = {
            name: x[subset] for name, x in vars(self).items() if isinstance(x, Tensor | list)
        }
        return replace(self, **changes | {"labels": select_rows(self.labels, subset)})

    def to(self, device: torch.device | str) -> Self:
        changes: dict[str, Any] = {
            name: map_tensors(lambda tensor: tensor.to(device), x)
            for name, x in vars(self).items()
            if isinstance(x, Tensor | dict)
        }
        return replace(self, **changes)


def load_batches(
    images: ImageSet,
    indices: Sequence[int],
    masks: Masks | None = None,
    thread_count: int | None = None,
    cancel_event: threading.Event | None = None,
) -> list[DecodedBatch]:
    """Return a batch for each unreadable image, then one for each image shape.

    Only image files are decoded in several threads. The source, a user's Dataset and a user's
    transform need not be thread-safe: they are called from the calling thread.

    Args:
        thread_count: The threads that decode files. If None, one for each core.
        cancel_event: Once it is set, loading raises `CancelledError`.
    """
    batches, groups = [], dict[tuple[int, ...], list[tuple[int, np.ndarray]]]()
    with closing(_decode_images(images, indices, thread_count or count_host_workers())) as decoded:
        for index, image in zip(indices, decoded, strict=True):
            if cancel_event and cancel_event.is_set():
                raise CancelledError
            if isinstance(image, str):
                batches.append(DecodedBatch([index], error=image))
            else:
                groups.setdefault(image.shape, []).append((index, image))
    for shape, group in groups.items():
        stacked = torch.empty((len(group), *shape), dtype=torch.uint8, device="cpu")
        np.stack([image for _, image in group], out=stacked.numpy())
        batch = DecodedBatch([index for index, _ in group], stacked)
        if masks:
            batch.masks = torch.stack(
                [masks.read_mask(i, stacked.shape[1:]) for i in batch.indices]
            )
        batches.append(batch)
    return batches


def _decode_images(
    images: ImageSet, indices: Sequence[int], thread_count: int
) -> Generator[np.ndarray | str]:
    """Yield `_decode_item` of each image, in order."""
    decode_item, files = partial(_decode_item, images), list[Item]()
    is_parallel = thread_count > 1 and not images.preprocess.transform
    with ThreadPoolExecutor(thread_count, "sparsegan-decoder") as executor:
        for index in indices:
            item = images.source.items[images.positions[index]]
            is_deferred = is_parallel and isinstance(item, Path | bytes)
            if is_deferred:
                files.append(item)
            if files and (not is_deferred or len(files) == FILES_PER_THREAD * thread_count):
                yield from executor.map(decode_item, files)
                files = []
            if not is_deferred:
                yield decode_item(item)
        yield from executor.map(decode_item, files)


def _decode_item(images: ImageSet, item: Item) -> np.ndarray | str:
    """Return the preprocessed uint8 image `(C, H, W)`, or the reason why it is unreadable."""
    if isinstance(item, np.ndarray) and _is_preprocessed(item, images.preprocess):
        image = item.transpose(2, 0, 1).copy()  # a Dataset may reuse its buffer
    else:
        try:
            image = images.preprocess(decode_image(item, bits=images.source.bits)).numpy()
        except ImageDecodeError as error:
            return str(error)
    if max(image.shape[1:]) > MAX_SIDE:
        return f"its height or width exceeds the limit of {MAX_SIDE}; resize it with --size"
    return image


def _is_preprocessed(array: np.ndarray, preprocess: Preprocess) -> bool:
    """Return whether `preprocess` would leave the pixels of an `(H, W, C)` array unchanged."""
    height, width, channels = array.shape
    has_size = preprocess.size == (height, width) or not (preprocess.size or preprocess.transform)
    return has_size and preprocess.channels in (None, channels)


def sample_batches(images: ImageSet, count: int) -> list[DecodedBatch]:
    """Return the readable images of a seeded random sample. The data may be sorted by class."""
    indices = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:count]
    batches = load_batches(images, sorted(indices.tolist()))
    if readable_batches := [batch for batch in batches if not batch.error]:
        return readable_batches
    image_id = images.get_id(batches[0].indices[0])
    raise DataError(f"Cannot read the images, such as {image_id}: {batches[0].error}.")
