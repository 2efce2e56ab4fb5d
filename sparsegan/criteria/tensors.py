"""Operations on a batch that is a tensor or a dict of tensors, each with N rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.models.outputs import flatten_outputs
from sparsegan.utils.errors import ConfigError, ModelSetupError

PADDING = -1


def list_tensors(batch: Any) -> list[Tensor]:
    return list(batch.values()) if isinstance(batch, Mapping) else [batch]


def map_tensors(function: Callable[[Any], Tensor], batch: Any) -> Any:
    """Apply `function` to each tensor of `batch`. None stays None."""
    if isinstance(batch, Mapping):
        return {name: function(tensor) for name, tensor in batch.items()}
    return None if batch is None else function(batch)


def select_rows(batch: Any, selection: Tensor | slice) -> Any:
    return map_tensors(lambda tensor: tensor[selection], batch)


def concatenate_batches(batches: Sequence[Any]) -> Any:
    """Concatenate along the first dimension, and pad the others with -1, or False.

    >>> concatenate_batches([torch.tensor([[3]]), torch.tensor([[4, 5]])]).tolist()
    [[3, -1], [4, 5]]
    """
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], Mapping):
        return {name: concatenate_batches([x[name] for x in batches]) for name in batches[0]}
    shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in batches), strict=True)]

    def pad_tensor(x: Tensor) -> Tensor:
        widths = [n for dim in range(x.ndim - 1, 0, -1) for n in (0, shape[dim - 1] - x.shape[dim])]
        return F.pad(x, widths, value=PADDING * x.is_signed()) if any(widths) else x

    return torch.cat([pad_tensor(x) for x in batches])


def format_shapes(tensors: Mapping[str, Tensor]) -> str:
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    return str(shapes.get("0") if list(shapes) == ["0"] else shapes or "no tensor")


def select_tensor(output: Any, names: Sequence[str], ndims: Sequence[int], expected: str) -> Tensor:
    """Return the only float tensor of `output` with one of `ndims`, or the first of `names`."""
    tensors = flatten_outputs(output)
    matches = {k: x for k, x in tensors.items() if x.is_floating_point() and x.ndim in ndims}
    name = (
        next(iter(matches)) if len(matches) == 1 else next((x for x in names if x in matches), "")
    )
    if not name:
        raise ModelSetupError(
            f"The criterion expects one float output of shape {expected}, but the model returns "
            f"{format_shapes(tensors)}."
        )
    return matches[name].float()


def convert_to_indices(values: Sequence[int] | int | None, name: str) -> tuple[int, ...] | None:
    """Validate an option that lists classes, tags or dimensions."""
    if values is None:
        return None
    indices = tuple(values) if isinstance(values, Sequence) else (values,)
    if not indices or not all(isinstance(index, int) and index >= 0 for index in indices):
        raise ConfigError(f"{name} must be one or more indices >= 0, got {values!r}.")
    return indices


def create_index_mask(indices: Sequence[int] | None, name: str, outputs: Tensor) -> Tensor:
    """Return which columns of `outputs` (N, K) are in the option `name`. None selects all."""
    mask = torch.full_like(outputs, indices is None, dtype=torch.bool)
    if indices is not None:
        if max(indices) >= mask.shape[1]:
            raise ConfigError(f"{name} has {max(indices)}, but the model has {mask.shape[1]}.")
        mask[:, list(indices)] = True
    return mask
