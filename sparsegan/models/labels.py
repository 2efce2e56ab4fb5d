"""Convert the output of a model that returns a class index or name to one-hot scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.data.classes import ClassMapping
from sparsegan.utils.errors import DataError, ModelSetupError

DEFAULT_CLASS_COUNT = 1024  # of the one-hot scores, where the class count is unknown
_MAX_ZERO_LOG_PROBABILITY = -80  # the engine clamps the logarithm of 0 to below this


def extract_labels(output: Any, count: int, choice: int | str | None = None) -> list[Any] | None:
    """Return the `count` integers or names in `output`, or None if it is anything else."""
    if isinstance(output, Mapping):
        members = {str(index): x for index, x in enumerate(output.values())} | dict(output)
        output = members.get("0" if choice is None and len(output) == 1 else str(choice))
    if isinstance(output, Tensor):
        is_integer = not (output.is_floating_point() or output.is_quantized)
        return output.flatten().tolist() if is_integer and output.numel() == count else None
    if isinstance(output, np.ndarray):
        is_label_array = output.dtype.kind != "f" and output.size == count
        output = output.ravel().tolist() if is_label_array else None
    if not (isinstance(output, list | tuple) and len(output) == count):
        return None
    labels = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in output]
    return labels if all(isinstance(x, str | int | np.integer) for x in labels) else None


def find_one_hot_rows(logits: Tensor) -> Tensor:
    """Return which rows of `logits` are one-hot: as 1 and 0, 1 and -1, or log-probabilities."""
    top, lowest = logits.amax(1), logits.amin(1)
    has_two_values = (logits == lowest[:, None]).sum(1) == logits.shape[1] - 1
    is_indicator = (top == 1) & ((lowest == 0) | (lowest == -1))
    return has_two_values & (is_indicator | ((top == 0) & (lowest < _MAX_ZERO_LOG_PROBABILITY)))


class LabelEncoder:
    """Maps labels to class indices.

    Args:
        classes: The class count and names. If None, names are numbered in order of appearance.
    """

    def __init__(self, classes: ClassMapping | None = None) -> None:
        self._classes, self._indices = classes, dict[str, int]()

    def encode_output(self, output: Any, images: Tensor, choice: int | str | None = None) -> Any:
        """Return one-hot scores (N, classes) if `output` has a label per image, else `output`."""
        if (labels := extract_labels(output, len(images), choice)) is None:
            return output
        count = self._classes.count if self._classes else DEFAULT_CLASS_COUNT
        indices = self._find_indices(labels)
        if invalid := [index for index in indices if not 0 <= index < count]:
            raise ModelSetupError(
                f"The model returned the class {invalid[0]}, expected one in [0, {count - 1}]. "
                "Pass its class count as --num_classes."
            )
        return F.one_hot(torch.tensor(indices, device=images.device), count).float()

    def encode_names(self, labels: Any) -> Any:
        """Return the class indices of a sequence of names, and any other `labels` unchanged."""
        is_sequence = isinstance(labels, list | tuple | np.ndarray) and np.ndim(labels) == 1
        are_names = is_sequence and len(labels) and all(isinstance(x, str) for x in labels)
        return self._find_indices(labels) if are_names else labels

    def _find_indices(self, labels: Sequence[Any]) -> list[int]:
        return [self._find_name_index(x) if isinstance(x, str) else int(x) for x in labels]

    def _find_name_index(self, name: str) -> int:
        if name not in self._indices:
            try:
                index = self._classes.map_labels([name])[0] if self._classes else len(self._indices)
            except DataError as error:
                raise ModelSetupError(
                    f"The model returned the unknown class {name[:60]!r}. Pass --classes a file "
                    "that lists all of its classes."
                ) from error
            self._indices[name] = index
        return self._indices[name]
