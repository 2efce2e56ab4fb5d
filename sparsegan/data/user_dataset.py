"""Read a user's map-style Dataset as a `Source`."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from sparsegan.config import Layout, Task
from sparsegan.data.arrays import convert_to_channels_last, convert_to_uint8
from sparsegan.data.bit_depth import check_bit_depth
from sparsegan.data.columns import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    are_labels_disabled,
    parse_labels,
    resolve_column,
)
from sparsegan.data.layout import CLASS_TASKS, add_task, get_task
from sparsegan.data.names import find_column, format_truncated_list
from sparsegan.data.source import Source, make_index_ids, sample_indices
from sparsegan.utils.errors import DataError, reraise_as_user_error

DETERMINISM_TRIALS = 8  # a random flip passes this many with probability 1/128
_ORIGIN = "The dataset"
_ANNOTATION_KEYS = {
    Task.SEGMENTATION: ("mask", "annotation"),
    Task.EMBEDDING: ("pair", "reference"),
    Task.MULTI_LABEL: ("tags",),
}


class Normalization(NamedTuple):
    mean: list[float]
    std: list[float]


class _DatasetView(Sequence[Any]):
    """Base class of a lazy sequence over a Dataset whose items are images, tuples or dicts."""

    def __init__(self, dataset: Any, layout: Layout) -> None:
        self.dataset, self.layout = dataset, layout

    def __len__(self) -> int:
        return len(self.dataset)

    def read_sample(self, index: int) -> tuple[Any, Any]:
        """Return the image and the label, or None, as the Dataset provides them."""
        with reraise_as_user_error(f"{_ORIGIN} raised an exception at index {index}"):
            item = self.dataset[index]
        is_unlabelled = are_labels_disabled(self.layout)
        if isinstance(item, Mapping):
            image = self._get_field(item, "image_column", IMAGE_COLUMNS)
            if is_unlabelled or len(item) == 1:
                return image, None
            return image, self._get_label(item)
        if not isinstance(item, tuple | list) or not item:
            return item, None
        fields = item[1:] if len(item) > 1 and isinstance(item[0], str) else item  # skip an id
        return fields[0], None if is_unlabelled or len(fields) < 2 else fields[1]

    def _get_label(self, item: Mapping[str, Any]) -> Any:
        task = get_task(self.layout)
        if task == Task.DETECTION and "boxes" in item and not self.layout.label_column:
            return item
        keys = (*_ANNOTATION_KEYS.get(task, ()), *LABEL_COLUMNS, "target")
        return self._get_field(item, "label_column", keys)

    def _get_field(self, item: Mapping[str, Any], option: str, default_keys: Sequence[str]) -> Any:
        keys = [key for key in item if isinstance(key, str)]
        if requested := getattr(self.layout, option):
            return item[resolve_column(keys, requested, option, _ORIGIN)]
        if key := find_column(keys, default_keys):
            return item[key]
        names = format_truncated_list(item)
        raise DataError(f"{_ORIGIN}'s items have the keys {names}. Select one with {option}=.")


class _DatasetImages(_DatasetView):
    """The images, with `normalization` inverted."""

    normalization: Normalization | None = None
    field_index = 0  # 1 selects the second image of a pair

    def __getitem__(self, index: Any) -> Any:
        image, origin = self.read_sample(index)[self.field_index], f"Item {index} of the dataset"
        if isinstance(image, Image.Image):
            return image
        images = _convert_to_array(image)[None]
        if self.normalization:
            mean, std = self.normalization
            images = convert_to_channels_last(images, origin) * std + mean
            # Resampling may overshoot [0, 1] slightly. Incorrect statistics exceed this margin.
            if not (images.min() > -0.2 and images.max() < 1.2):
                raise DataError(f"{origin} is not an image normalized with {mean=}, {std=}.")
            images = images.clip(0, 1)
        return convert_to_uint8(images, origin, self.layout.bits)[0]


class _DatasetLabels(_DatasetView):
    """The labels, cached, because reading one also decodes its image."""

    def __init__(self, dataset: Any, layout: Layout) -> None:
        super().__init__(dataset, layout)
        self._cache: dict[int, str] = {}

    def __getitem__(self, index: Any) -> Any:
        if index not in self._cache:
            label = _convert_to_array(self.read_sample(index)[1])[None]
            self._cache[index] = parse_labels(label, f"Item {index} of the dataset")[0]
        return self._cache[index]


class _DatasetAnnotations(_DatasetView):
    """The annotations, as the Dataset provides them."""

    def __getitem__(self, index: Any) -> Any:
        return self.read_sample(index)[1]


def _convert_to_array(value: Any) -> np.ndarray:
    with reraise_as_user_error(f"{_ORIGIN} must return images, or (image, label) pairs"):
        if isinstance(value, torch.Tensor):
            return (value.float() if value.is_floating_point() else value).numpy(force=True)
        return np.asarray(value)


def read_dataset(
    dataset: Any,
    layout: Layout | None = None,
    declared: Normalization | None = None,
    task: Task = Task.CLASSIFICATION,
) -> tuple[Source, Normalization | None]:
    """Return the source, and the normalization that moves from the Dataset into the model.

    That is the one among its transforms, or else `declared` if its images exceed [0, 1]. `task`
    decides whether the items' second fields are class labels or annotations.
    """
    layout = layout or Layout()
    # In a Dataset of dicts, `label_column` is the key of any task's annotation.
    task_layout = replace(add_task(layout, Task.CLASSIFICATION), task=task)
    images = _DatasetImages(dataset, task_layout)
    with reraise_as_user_error("data must be a map-style Dataset"):
        count = len(dataset)
    if not count:
        raise DataError(f"{_ORIGIN} is empty.")
    if not hasattr(dataset, "__getitem__"):
        raise DataError(f"data must be a map-style Dataset or a spec, got {type(dataset)}.")
    (image, label), *repeats = (images.read_sample(0) for _ in range(DETERMINISM_TRIALS))
    if not all(np.array_equal(_convert_to_array(image), _convert_to_array(x)) for x, _ in repeats):
        raise DataError(f"{_ORIGIN} is not deterministic. Remove its random transforms.")
    indices = sample_indices(count, DETERMINISM_TRIALS)
    sample = (_convert_to_array(images.read_sample(index)[0]) for index in indices)
    if floats := [x for x in sample if x.dtype.kind == "f" and x.size]:
        images.normalization = next(_iter_normalizations(dataset), None)
        if not images.normalization and any(x.min() < -1e-5 or x.max() > 1 + 1e-5 for x in floats):
            if not declared:
                low, high = min(x.min() for x in floats), max(x.max() for x in floats)
                raise DataError(
                    f"{_ORIGIN}'s images span [{low:.3g}, {high:.3g}]. Pass them in [0, 1] without "
                    "normalisation, or pass the mean= and std= that were applied."
                )
            images.normalization = declared
    source = Source(make_index_ids(count), images)
    if task in CLASS_TASKS:
        source.columns = {} if label is None else {"label": _DatasetLabels(dataset, task_layout)}
        source.class_names = _get_class_names(dataset)
    elif label is not None and task != Task.EMBEDDING:
        source.dataset_annotations = _DatasetAnnotations(dataset, task_layout)
    elif label is not None and _convert_to_array(label).ndim >= 2:
        source.dataset_annotations = pairs = copy(images)
        pairs.field_index = 1
    elif label is not None:
        source.warnings.append(f"{_ORIGIN}'s labels are not paired images, so they are not used.")
    source.bits = images.layout.bits
    check_bit_depth(source, _ORIGIN)
    return source, images.normalization


def _get_class_names(dataset: Any) -> list[str] | None:
    """Return `dataset.classes`, as in ImageFolder, also through a Subset."""
    if isinstance(dataset, torch.utils.data.Subset):
        return _get_class_names(dataset.dataset)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    return [", ".join(name) if isinstance(name, tuple) else str(name) for name in names]


def _iter_normalizations(value: Any) -> Iterator[Normalization]:
    """Yield the normalizations among the transforms of a Dataset, or of one that it wraps."""
    if isinstance(value, torch.nn.Module) and hasattr(value, "mean") and hasattr(value, "std"):
        mean, std = (_convert_to_array(x).ravel().tolist() for x in (value.mean, value.std))
        yield Normalization(mean, std)
    elif isinstance(value, list | tuple | torch.nn.Sequential):
        for member in value:
            yield from _iter_normalizations(member)
    elif value is not None:
        for name in ("transform", "transforms", "dataset", "datasets"):
            yield from _iter_normalizations(getattr(value, "__dict__", {}).get(name))
