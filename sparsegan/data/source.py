"""`Source`, the return type of every data reader."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

# An undecoded image: a path, a file's bytes, a PIL image, or a uint8 array (H, W, C).
Item = Path | bytes | Image.Image | np.ndarray
_LABEL_SAMPLE_SIZE = 256


@dataclass
class Source:
    """Undecoded images and their metadata.

    Attributes:
        ids: A unique id per image.
        items: The images.
        columns: One string per image in each column, such as `label` and `target`.
        class_names: The names that integer labels index.
        warnings: Messages for the summary, such as files that the reader skipped.
        bits: The bit depth of 16-bit images.
        label_name: The column that the labels were read from.
        one_hot_names: The columns that they were read from, if there is one per class.
        image_name: The column that the images were read from.
        label_file: Its path, if it was found in a directory.
        root: The directory that a label file's paths are relative to.
        split: The selected split.
        other_splits: The splits that were not selected.
        labels_withheld: Whether the label column has only -1 or empty cells.
        preprocessed: Whether a run saved these images. Labels are then its model's class indices.
        blocks: The index of the storage block of each image, if blocks are read as a unit.
        cached_block_count: The number of blocks that fit in the reader's cache.
        label_columns: The unparsed columns of tags or regression targets, by name.
        dataset_annotations: What a user's Dataset returns with each image, unless that is a class.
    """

    ids: list[str]
    items: Sequence[Item]
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    class_names: list[str] | None = None
    warnings: list[str] = field(default_factory=list)
    bits: int | None = None
    label_name: str | None = None
    one_hot_names: list[str] | None = None
    image_name: str | None = None
    label_file: Path | None = None
    root: Path | None = None
    split: str | None = None
    other_splits: list[str] = field(default_factory=list)
    labels_withheld: bool = False
    preprocessed: bool = False
    blocks: np.ndarray | None = None
    cached_block_count: int = 1
    label_columns: Mapping[str, Any] = field(default_factory=dict)
    dataset_annotations: Sequence[Any] | None = None

    def record_split(self, split: str | None, names: Iterable[str | None]) -> None:
        """Record that `split`, if it is set, was selected from the splits `names`."""
        if split:
            self.split, self.other_splits = split, sorted({x for x in names if x and x != split})

    def sample_labels(self) -> tuple[np.ndarray, list[str]]:
        """Return image indices and their labels: a sample if labels are lazy, and else all."""
        labels = self.columns.get("label", [])
        if isinstance(labels, list):
            return np.arange(len(labels)), labels
        indices = sample_indices(len(labels), _LABEL_SAMPLE_SIZE)
        return np.array(indices), [labels[index] for index in indices]


def sample_indices(total: int, count: int) -> list[int]:
    """Return a sorted sample of at most `count` of `range(total)`, with a fixed seed."""
    return sorted(np.random.default_rng(0).permutation(total)[:count].tolist())


def make_index_ids(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def convert_to_strings(values: object) -> list[str]:
    """Format each value as a CSV cell. None and NaN become empty."""
    return [_format_cell(value) for value in np.asarray(values).tolist()]


def _format_cell(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, bool) else value)
