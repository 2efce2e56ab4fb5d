"""Tags and regression targets, from label columns or from a user's Dataset."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegan.config import Task
from sparsegan.data.annotations.base import Annotations, convert_to_tensor, get_dataset_annotation
from sparsegan.data.classes import ClassMapping
from sparsegan.data.dataset import ImageSet
from sparsegan.data.names import fold_case, format_truncated_list, parse_integer
from sparsegan.data.source import convert_to_strings
from sparsegan.utils.errors import DataError

_FLAG_WORDS = {"true": 1, "yes": 1, "y": 1, "x": 1, "false": 0, "no": 0, "n": 0, "": 0}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED_INTEGER = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # 1,234 may also be a decimal fraction
_LIST_CHARACTERS = "[]()'\" "


class ColumnVectors(Annotations):
    """Each item is float32 `(D,)`: a 0 or 1 per tag, or the regression targets."""

    def __init__(self, images: ImageSet, classes: ClassMapping, task: Task) -> None:
        super().__init__(images, classes)
        self.classes, has_tags = classes, task == Task.MULTI_LABEL
        columns = self._split_columns(has_tags)
        if (
            has_tags
            and len(columns) == 1
            and classes.count > 1
            and not _are_flags(*columns.values())
        ):
            self.values = self._parse_tag_lists(*columns.values())
            return
        parse_column = self._parse_flags if has_tags else self._parse_numbers
        values = torch.tensor([parse_column(*column) for column in columns.items()]).float().T
        self.values = values[:, self._order_columns(list(columns), has_tags)]

    def __getitem__(self, index: int) -> Tensor:
        return self.values[index]

    def _split_columns(self, has_tags: bool) -> dict[str, list[str]]:
        """Return the selected images' cells by column. A column of vectors becomes several."""
        columns, positions = {}, list(self.images.positions)
        self.has_column_names = True
        for name, cells in self.images.source.label_columns.items():
            rows = np.asarray(cells, object)[positions].reshape(len(positions), -1)
            if rows.shape[1] == 1 and len(self.images.source.label_columns) == 1:
                rows = _split_vectors(convert_to_strings(rows[:, 0]), self.classes.count, has_tags)
            self.has_column_names &= rows.shape[1] == 1 and not name.isdigit()
            for index, column in enumerate(rows.T):
                key = name if rows.shape[1] == 1 else f"{name}[{index}]"
                columns[key] = [cell.strip() for cell in convert_to_strings(column)]
        return columns

    def _order_columns(self, names: list[str], has_tags: bool) -> list[int]:
        """Return the column of each output: by name where both have names, and else in order."""
        classes = self.classes
        if len(names) != classes.count:
            raise DataError(
                f"The model has {classes.count} outputs, but there are {len(names)} label columns "
                f"({format_truncated_list(names, 5)}). List one per output in --label_column."
            )
        if self.has_column_names and not classes.class_list:
            self.class_names = names
        may_match = self.has_column_names and len(names) > 1 and not classes.labels_are_indices
        if may_match and classes.class_list and (has_tags or any(map(classes.find_matches, names))):
            indices = classes.map_labels(names)
            if len(set(indices)) < len(names):
                raise DataError(f"Two of the columns {names} name the same output.")
            return np.argsort(indices).tolist()
        return list(range(len(names)))

    def _reject_cell(self, name: str, cells: list[str], index: int, expected: str) -> DataError:
        image_id = self.images.get_id(index)
        return DataError(f"Column {name} of {image_id}: expected {expected}, got {cells[index]!r}.")

    def _parse_flags(self, name: str, cells: list[str]) -> list[float]:
        flags = list(map(_parse_flag, cells))
        if None in flags:
            raise self._reject_cell(name, cells, flags.index(None), "0 or 1")
        return [flag or 0 for flag in flags]

    def _parse_numbers(self, name: str, cells: list[str]) -> list[float]:
        cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in cells]
        for index, cell in enumerate(cells):
            if not _NUMBER.fullmatch(cell):
                raise self._reject_cell(name, cells, index, "a number without units or grouping")
        # All rows decide the meaning of a comma, so that --limit does not change it.
        all_cells = convert_to_strings(self.images.source.label_columns.get(name, cells))
        with_commas = [cell for cell in all_cells if _NUMBER.fullmatch(cell) and "," in cell]
        is_ambiguous = all(map(_GROUPED_INTEGER.fullmatch, with_commas))
        if with_commas and (is_ambiguous or any("." in cell for cell in all_cells)):
            raise DataError(
                f"Column {name}: the comma in {with_commas[0]!r} may be a decimal or a thousands "
                "separator. Write the numbers with a decimal point, and without grouping."
            )
        return [float(cell.replace(",", ".")) for cell in cells]

    def _parse_tag_lists(self, cells: list[str]) -> Tensor:
        """Parse cells such as `cat;dog`, `cat dog` or `[3, 7]`."""
        values = torch.zeros(len(cells), self.classes.count)
        has_delimiters = any(re.search("[;|,]", cell) for cell in cells)
        for row, cell in zip(values, cells, strict=True):
            is_one_name = bool(self.classes.find_matches(cell))
            tokens = [cell] if is_one_name else re.split("[;|,]" if has_delimiters else r"\s", cell)
            if tags := [tag for token in tokens if (tag := token.strip(_LIST_CHARACTERS))]:
                row[self.classes.map_labels(tags)] = 1
        return values


class DatasetVectors(Annotations):
    """The vectors in a user's Dataset, in the order of the model's outputs."""

    def __init__(self, images: ImageSet, classes: ClassMapping, task: Task) -> None:
        super().__init__(images, classes)
        self.has_tags = task == Task.MULTI_LABEL

    def __getitem__(self, index: int) -> Tensor:
        target, origin = get_dataset_annotation(self.images, index)
        count = len(self.class_names)
        expected = f"{count} {'values of 0 or 1' if self.has_tags else 'finite numbers'}"
        values = convert_to_tensor(target, origin, expected).float().flatten()
        is_valid = (values == 0) | (values == 1) if self.has_tags else values.isfinite()
        if len(values) != count or not is_valid.all():
            actual = format_truncated_list(values.tolist(), 5)
            raise DataError(f"{origin}: expected {expected}, got [{actual}].")
        return values


def _parse_flag(cell: str) -> int | None:
    value = _FLAG_WORDS.get(fold_case(cell), parse_integer(cell))
    return value if value in (0, 1) else None


def _are_flags(cells: Sequence[str]) -> bool:
    return any(cells) and None not in map(_parse_flag, cells)


def _split_vectors(cells: list[str], count: int, has_tags: bool) -> Any:
    """Return an array `(N, count)` if each cell is a vector such as `[0, 1]`, and else `(N, 1)`."""
    rows = [re.split(r"[\s,;|]+", cell.strip(_LIST_CHARACTERS)) for cell in cells]
    are_vectors = count > 1 and all(
        len(row) == count and (not has_tags or _are_flags(row)) for row in rows
    )
    # A single number with a decimal comma is not a vector of two.
    if are_vectors and (has_tags or not any(map(_NUMBER.fullmatch, cells))):
        return np.array(rows, object)
    return np.array(cells, object)[:, None]
