"""Convert the `model` and `data` arguments of the API functions."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data as torch_data

from sparsegan.config import Selection
from sparsegan.config.parser import build_settings
from sparsegan.models.specs import Model
from sparsegan.runs.settings import PYTHON_OBJECT
from sparsegan.utils.errors import ConfigError, DataError, reraise_as_user_error

type Array = Tensor | np.ndarray
type ModelLike = Model | str | Path
type DataLike = (
    torch_data.Dataset[Any]
    | torch_data.DataLoader[Any]
    | tuple[Array, Array | Sequence[int]]
    | Array
    | Sequence[Any]
    | str
    | Path
)

# These samplers draw from the entire dataset, so only their order would matter.
_FULL_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
)


def get_spec(value: Any) -> str:
    """Return what config.yaml stores for a model or data argument."""
    return str(value) if isinstance(value, str | Path) else PYTHON_OBJECT


def build_job_settings[Settings](
    settings_class: type[Settings], options: Mapping[str, Any], **inputs: Any
) -> Settings:
    """Build settings with the specs of `inputs`. W&B is disabled unless `options` has `wandb`."""
    specs = {name: get_spec(value) for name, value in inputs.items()}
    return build_settings(settings_class, {"wandb": {"mode": "disabled"}, **options, **specs})


def get_model_object(model: ModelLike | None) -> Model | None:
    """Return `model` if it is a module or a function, and None if it is a spec."""
    if isinstance(model, str | Path | None):
        return None
    if not callable(model):
        raise ConfigError(
            f"model: expected a module, a function or a spec, got {type(model).__name__}."
        )
    return model


def convert_to_dataset(data: DataLike, selection: Selection) -> Any:
    """Return `data` as a map-style dataset, or None if it is a spec."""
    if isinstance(data, str | Path):
        return None
    if isinstance(data, torch_data.DataLoader):
        return _convert_loader(data, selection)
    if isinstance(data, torch_data.IterableDataset):
        return _read_samples(iter(data), data, selection)
    if isinstance(data, tuple | list) and len(data) == 2 and _is_array_pair(*data):
        if len(data[0]) != len(data[1]):
            raise DataError(f"data: expected {len(data[0])} labels, got {len(data[1])}.")
        return torch_data.StackDataset(*data)
    if isinstance(data, Mapping) or not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        raise DataError(
            "data: expected a Dataset, a DataLoader, (images, labels) or a spec, got "
            f"{type(data).__name__}."
        )
    return data


def _is_array_pair(images: Any, labels: Any) -> bool:
    """Distinguish (images, labels) from a list of two images."""
    are_labels = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) in (1, 2)
    return are_labels and getattr(images, "ndim", 0) >= 3


def _convert_loader(loader: torch_data.DataLoader[Any], selection: Selection) -> Any:
    """Return the samples of `loader` in dataset order, so that shuffling changes no result."""
    dataset: Any = loader.dataset
    if loader.batch_sampler is None:  # batch_size=None: the loader yields single samples
        return _read_samples(iter(loader), dataset, selection)
    if isinstance(dataset, torch_data.IterableDataset):
        return _read_samples(chain.from_iterable(map(_unbatch, loader)), dataset, selection)
    if loader.collate_fn is not torch_data.default_collate:
        dataset = _CollatedDataset(dataset, loader.collate_fn)
    if isinstance(getattr(loader.batch_sampler, "sampler", None), _FULL_SAMPLERS):
        return dataset
    indices = {int(index) for batch in loader.batch_sampler for index in batch}
    return torch_data.Subset(dataset, sorted(indices))


def _read_samples(samples: Iterator[Any], dataset: Any, selection: Selection) -> list[Any]:
    """Read all samples into memory, or those that `selection` needs if there may be no end."""
    count = None
    if not isinstance(dataset, Sized):
        if selection.limit is None:
            raise DataError("data is an IterableDataset without a length. Pass limit.")
        count = max(selection.skip + selection.limit, 1)
    with reraise_as_user_error("Cannot iterate over data"):
        return list(islice(samples, count))


def _unbatch(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    return list(zip(*batch, strict=True)) if isinstance(batch, tuple | list) else list(batch)


class _CollatedDataset(torch_data.Dataset[Any]):
    """Applies a custom `collate_fn`, which may preprocess images, to one sample at a time."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate
        self.classes = getattr(dataset, "classes", None)
        self.target_transform = getattr(dataset, "target_transform", None)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return _unbatch(self.collate([self.dataset[index]]))[0]
