"""Training batches, each of which is a function of the seed and its index."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset, get_worker_info

from sparsegan.data.dataset import ImageSet
from sparsegan.data.images import ImageDecodeError
from sparsegan.data.names import format_truncated_list
from sparsegan.utils.errors import DataError

log = logging.getLogger("sparsegan")
CACHE_BYTES, MIN_WORKER_CACHE_BYTES = 2**30, 2**28
Batch = tuple[Tensor, Tensor]


class CropBatches(Dataset[Batch]):
    """Maps a batch index to random uint8 crops `(N, C, side, side)` and their labels `(N,)`.

    An epoch has every image once or, with `balance_classes`, every class equally often. If `side`
    is None, the images are not cropped.
    """

    def __init__(
        self,
        images: ImageSet,
        side: int | None,
        batch_size: int,
        seed: int,
        balance_classes: bool = False,
    ) -> None:
        self.images, self.side, self.batch_size = images, side, batch_size
        self.seed, self.balance_classes = seed, balance_classes
        self._cache: dict[int, Tensor | None] = {}
        self._cached_bytes = 0
        self._epoch, self._order = -1, np.arange(0)

    def _get_epoch_order(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            generator = np.random.default_rng([self.seed, epoch])
            if self.balance_classes:
                indices = _sample_balanced_indices(np.array(self.images.labels), generator)
                subset = select_subset(self.images, indices.tolist())
                self._order = indices[subset.shuffle_indices(generator)]
            else:
                self._order = self.images.shuffle_indices(generator)
            self._epoch = epoch
        return self._order

    def _load_image(self, index: int) -> Tensor | None:
        if index in self._cache:
            return self._cache[index]
        try:
            image = self.images[index][1]
        except ImageDecodeError as error:
            log.warning("Skipping %s: %s", self.images.get_id(index), error)
            self._cache[index] = None
            return None
        limit = CACHE_BYTES
        if worker := get_worker_info():  # each worker process has its own cache
            limit = max(CACHE_BYTES // worker.num_workers, MIN_WORKER_CACHE_BYTES)
        if self._cached_bytes + image.numel() <= limit:
            self._cache[index] = image
            self._cached_bytes += image.numel()
        return image

    def _load_next_decodable(self, start: int) -> tuple[Tensor, int]:
        """Return the image and label at `start`, or the next ones if it cannot be decoded."""
        for offset in range(len(self.images)):
            index = (start + offset) % len(self.images)
            if (image := self._load_image(index)) is not None:
                return image, self.images.get_label(index)
        raise DataError(f"None of the {len(self.images)} images can be read.")

    def __getitem__(self, batch_index: int) -> Batch:
        offsets = np.random.default_rng([self.seed, batch_index, 1]).random((self.batch_size, 2))
        crops, labels = [], []
        for sample_index, offset in enumerate(offsets.tolist(), batch_index * self.batch_size):
            epoch, index = divmod(sample_index, len(self.images))
            image, label = self._load_next_decodable(int(self._get_epoch_order(epoch)[index]))
            crops.append(_crop_square(image, self.side, *offset) if self.side else image)
            labels.append(label)
        if len(sizes := {f"{crop.shape[1]}x{crop.shape[2]}" for crop in crops}) > 1:
            examples = format_truncated_list(sorted(sizes), 3)
            raise DataError(f"Training needs images of one size, got {examples}. Pass --size.")
        return torch.stack(crops), torch.tensor(labels)


def _crop_square(image: Tensor, side: int, top_fraction: float, left_fraction: float) -> Tensor:
    height, width = image.shape[1:]
    if min(height, width) < side:
        image = F.pad(image, (0, max(side - width, 0), 0, max(side - height, 0)), mode="replicate")
    top = int(top_fraction * (image.shape[1] - side + 1))
    left = int(left_fraction * (image.shape[2] - side + 1))
    return image[:, top : top + side, left : left + side]


def _sample_balanced_indices(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return `len(labels)` indices, equally many per class, with as few repetitions as possible."""
    order = generator.permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    quota, remainder = divmod(len(labels), len(groups))
    quotas = quota + (generator.permutation(len(groups)) < remainder)
    return np.concatenate([np.resize(x, count) for x, count in zip(groups, quotas, strict=True)])


def select_subset(images: ImageSet, indices: list[int]) -> ImageSet:
    labels = images.labels and [images.labels[i] for i in indices]
    return replace(images, positions=[images.positions[i] for i in indices], labels=labels)
