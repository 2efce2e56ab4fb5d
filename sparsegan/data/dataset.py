"""`ImageSet`, the dataset that attack and training jobs read."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from sparsegan.data.images import decode_image
from sparsegan.data.names import find_column
from sparsegan.data.preprocess import Preprocess
from sparsegan.data.source import Source

UNLABELLED = -1


@dataclass
class ImageSet(Dataset[tuple[str, Tensor, int]]):
    """A subset of a source. Each item is an id, a uint8 image `(C, H, W)` and a class index.

    Attributes:
        source: The undecoded data.
        positions: The index in `source` of each item.
        preprocess: Applied to each decoded image.
        labels: The class index of each item. If None, each is `UNLABELLED`.
    """

    source: Source
    positions: Sequence[int]
    preprocess: Preprocess
    labels: list[int] | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> tuple[str, Tensor, int]:
        return self.get_id(index), self.preprocess(self.decode_image(index)), self.get_label(index)

    def decode_image(self, index: int) -> Image.Image:
        """Return the image before preprocessing."""
        return decode_image(self.source.items[self.positions[index]], bits=self.source.bits)

    def get_id(self, index: int) -> str:
        return self.source.ids[self.positions[index]]

    def get_ids(self) -> list[str]:
        return [self.source.ids[position] for position in self.positions]

    def get_label(self, index: int) -> int:
        return self.labels[index] if self.labels else UNLABELLED

    def get_column(self, name: str) -> list[str] | None:
        key = find_column(self.source.columns, [name])
        return None if key is None else [self.source.columns[key][i] for i in self.positions]

    def shuffle_indices(self, generator: np.random.Generator) -> np.ndarray:
        """Return a permutation that reads each storage block once, in groups that fit the cache."""
        order, blocks = generator.permutation(len(self)), self.source.blocks
        if blocks is None:
            return order
        block_groups = generator.permutation(blocks.max() + 1) // self.source.cached_block_count
        source_indices = np.asarray(self.positions)[order]
        image_groups = block_groups[blocks[source_indices]]  # if inlined, mypy takes minutes
        return order[image_groups.argsort(kind="stable")]

    def compute_digest(self) -> str:
        """Return a hash of the ids and the image contents. It does not depend on directories."""
        digest = hashlib.sha256()
        for index in self.positions:
            digest.update(json.dumps(self.source.ids[index]).encode())
            item = self.source.items[index]
            if isinstance(item, Image.Image):
                item = decode_image(item, bits=self.source.bits)
            if not isinstance(item, Path):
                digest.update(item if isinstance(item, bytes) else item.tobytes())
            elif item.is_file():
                with item.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]
