"""`Annotations`, the base class of every task's ground truth, and its batching."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sparsegan.data.classes import ClassMapping
from sparsegan.data.dataset import ImageSet
from sparsegan.data.images import ImageDecodeError
from sparsegan.utils.errors import DataError, reraise_as_user_error

IGNORE_INDEX = 255  # in label maps
PADDING_LABEL = -1  # in a batch of objects
Annotation = Tensor | dict[str, Tensor]


class Annotations(ABC):
    """Maps an index in `images` to the annotation of that image after its preprocessing.

    Attributes:
        class_names: The model's, or else those in the annotations, or else the indices.
    """

    def __init__(self, images: ImageSet, classes: ClassMapping) -> None:
        self.images, self.class_names = images, classes.get_names()
        self._digest: str | None = None

    def __len__(self) -> int:
        return len(self.images)

    @abstractmethod
    def __getitem__(self, index: int) -> Annotation:
        """Raises `ImageDecodeError` if the image is unreadable, and its size is needed."""

    def compute_digest(self) -> str:
        """Return a hash of all annotations. It depends on neither their format nor their path."""
        if self._digest is None:
            digest = hashlib.sha256()
            for index in range(len(self)):
                with suppress(ImageDecodeError):
                    value = self[index]
                    for tensor in value.values() if isinstance(value, Mapping) else [value]:
                        digest.update(f"{index}{tuple(tensor.shape)}".encode())
                        digest.update(tensor.numpy().tobytes())
            self._digest = digest.hexdigest()[:16]
        return self._digest


def collate_annotations(annotations: Sequence[Any]) -> Annotation:
    """Stack the annotations of a batch. Objects are padded to at least one, with the label -1."""
    if not isinstance(annotations[0], Mapping):
        return torch.stack(list(annotations))
    boxes = [torch.zeros(1, 4), *(x["boxes"] for x in annotations)]
    labels = [torch.tensor([PADDING_LABEL]), *(x["labels"] for x in annotations)]
    return {
        "boxes": pad_sequence(boxes, batch_first=True)[1:],
        "labels": pad_sequence(labels, batch_first=True, padding_value=PADDING_LABEL)[1:],
    }


def get_dataset_annotation(images: ImageSet, index: int) -> tuple[Any, str]:
    """Return the annotation that a user's Dataset provides, and its origin for error messages."""
    assert images.source.dataset_annotations is not None
    position = images.positions[index]
    return images.source.dataset_annotations[position], f"Item {position} of the dataset"


def convert_to_tensor(value: Any, origin: str, expected: str) -> Tensor:
    """Return numbers in any container as a plain CPU tensor."""
    with reraise_as_user_error(f"{origin}: expected {expected}", error_type=DataError):
        return torch.as_tensor(value).detach().cpu().as_subclass(Tensor)
