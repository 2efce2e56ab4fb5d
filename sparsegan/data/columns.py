"""Find the label and split columns of a label file, a NumPy archive or a Parquet file."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparsegan.config import Layout, Task
from sparsegan.data.layout import NO_LABELS, VECTOR_TASKS
from sparsegan.data.names import (
    find_column,
    format_truncated_list,
    normalize_column_name,
    parse_integer,
)
from sparsegan.data.source import Source, convert_to_strings
from sparsegan.data.splits import ALL_SPLITS, find_split_token, select_split
from sparsegan.utils.errors import AmbiguousInputError, DataError

# Normalized column names, in order of preference.
IMAGE_COLUMNS = ("x", "images", "image", "img", "imgs", "data", "pixelvalues", "arr0")
FILE_COLUMNS = ("file", "filename", "filepath", "path", "imagepath", "imagefile", "imagename",
                "image", "img", "imageid", "id", "name")  # fmt: skip
_PRIMARY_LABEL_COLUMNS = ("label", "labels", "truelabel", "y", "finelabel", "arr1")
_SECONDARY_LABEL_COLUMNS = ("labelid", "classid", "class", "classname", "category", "wnid",
                            "predictionstring")  # fmt: skip
LABEL_COLUMNS = _PRIMARY_LABEL_COLUMNS + _SECONDARY_LABEL_COLUMNS
_SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "partition", "usage")
_NON_LABEL_COLUMNS = (*FILE_COLUMNS, *_SPLIT_COLUMNS, "index", "ids", "note", "notes", "remark",
                      "remarks", "comment", "comments", "url", "license", "width",
                      "height")  # fmt: skip
# Used as the labels only if there is no other candidate column.
_FALLBACK_LABEL_COLUMN = re.compile(
    r".*(label|class|category|categories|classes|target)(s|id|idx|index|name|number)?"
    r"|diagnosis|dx|groundtruth|gt|truth|lbl|ys|ytrue|breed|species|digit|grade|kind"
)
_WITHHELD_LABELS = {"-1", "-1.0", ""}  # Hugging Face sets the labels of a test split to -1
MULTI_LABEL_MESSAGE = (
    "A classifier needs one class per image. For multi-label data, pass --criterion "
    "MultiLabelError, and for regression targets RegressionError."
)
Columns = Mapping[str, Any]  # each a list of strings, or an array with a row per image


def are_labels_disabled(layout: Layout) -> bool:
    return (layout.label_column or "").lower() == NO_LABELS


def resolve_column(columns: Sequence[str], name: str, option: str, origin: object) -> str:
    """Return the member of `columns` that `--option name` refers to."""
    column = name if name in columns else find_column(columns, [name])
    if column is None:
        raise DataError(f"--{option} {name}: {origin} has only {format_truncated_list(columns)}.")
    return column


def select_split_rows(
    columns: Columns, layout: Layout, purpose: str, origin: object
) -> list[int] | None:
    """Return the row indices of the selected split, or None to use all rows."""
    name = find_column(columns, _SPLIT_COLUMNS)
    cells = convert_to_strings(columns[name]) if name else []
    if layout.split == ALL_SPLITS or not (layout.split or any(map(find_split_token, set(cells)))):
        return None
    split = select_split(cells, layout.split, purpose, origin)
    return [index for index, cell in enumerate(cells) if cell == split] or None


def record_split_column(source: Source, columns: Columns, row_indices: Sequence[int]) -> None:
    """Record the split of the rows `row_indices`, if they all have the same."""
    if (name := find_column(columns, _SPLIT_COLUMNS)) and row_indices:
        cells = convert_to_strings(columns[name])
        if len({cells[i] for i in row_indices}) == 1 and any(map(find_split_token, set(cells))):
            source.record_split(cells[row_indices[0]], cells)


def add_columns(
    source: Source, columns: Columns, requested: str | None, origin: object, task: Task
) -> Source:
    """Set `source.columns`, with the labels under `label`. `requested` is --label_column.

    Tags and regression targets are stored unparsed in `source.label_columns`.
    """
    names = _select_label_columns(columns, requested, origin)
    source.columns = strings = {
        name: convert_to_strings(cells)
        for name, cells in columns.items()
        if _is_one_dimensional(cells) and normalize_column_name(name) != "label"
    }
    if task in VECTOR_TASKS:
        source.label_columns = {name: columns[name] for name in names}
        source.label_name = ",".join(names) or None
    elif len(names) > 1:
        try:
            rows = [[float(x.replace(",", ".") or 0) for x in strings[name]] for name in names]
        except (KeyError, ValueError) as error:
            raise DataError(f"{origin}: one-hot columns must hold numbers ({error}).") from None
        strings["label"] = _decode_one_hot(np.array(rows).T, origin)
        source.class_names = source.one_hot_names = names
    elif names:
        labels, source.label_name = parse_labels(columns[names[0]], origin), names[0]
        if normalize_column_name(names[0]) == "predictionstring":
            labels = [cell.partition(" ")[0] for cell in labels]  # ImageNet: WordNet id, then boxes
        source.labels_withheld = set(labels) <= _WITHHELD_LABELS
        if not source.labels_withheld:
            strings["label"] = labels
    return source


def _is_one_dimensional(cells: Any) -> bool:
    return isinstance(cells, list) or cells.ndim == 1


def _select_label_columns(columns: Columns, requested: str | None, origin: object) -> list[str]:
    """Return one label column, one column per class, or none."""
    names = list(columns)
    if requested is not None:
        if requested.lower() == NO_LABELS:
            return []
        requested_names = [requested] if requested in names else requested.split(",")
        return [resolve_column(names, x.strip(), "label_column", origin) for x in requested_names]
    if primary := find_column(names, _PRIMARY_LABEL_COLUMNS):
        return [primary]
    secondary = [name for key in _SECONDARY_LABEL_COLUMNS if (name := find_column(names, [key]))]
    if secondary and all(_are_equivalent(columns[secondary[0]], columns[x]) for x in secondary[1:]):
        return secondary[:1]
    candidates = [name for name in names if normalize_column_name(name) not in _NON_LABEL_COLUMNS]
    if len(candidates) == 1:
        if _FALLBACK_LABEL_COLUMN.fullmatch(normalize_column_name(candidates[0])):
            return candidates
    elif all(_is_binary(columns[name]) for name in candidates):
        return candidates
    raise AmbiguousInputError(
        f"{origin} has no `label` column. Select one of {format_truncated_list(candidates)} with "
        f"--label_column, or pass --label_column {NO_LABELS}.",
        "label_column",
        secondary or candidates,
    )


def _are_equivalent(first: Any, second: Any) -> bool:
    """Return whether the values of two columns correspond one to one."""
    first, second = convert_to_strings(first), convert_to_strings(second)
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _is_binary(cells: Any) -> bool:
    """Return whether most cells are 0 or 1, and none is another integer."""
    if not _is_one_dimensional(cells):
        return False
    counts = Counter(parse_integer(cell or "0") for cell in convert_to_strings(cells))
    return counts.keys() <= {0, 1, None} and 2 * counts[None] < len(cells)


def parse_labels(cells: Any, origin: object) -> list[str]:
    """Return a label per image, from scalars or from one-hot rows in an array or in strings."""
    if not _is_one_dimensional(cells):
        rows = cells.reshape(len(cells), -1)
        is_scalar = rows.shape[1] == 1
        return convert_to_strings(rows[:, 0]) if is_scalar else _decode_one_hot(rows, origin)
    labels = convert_to_strings(cells)
    lists = {label: _parse_integer_list(label) for label in set(labels)}
    if not any(lists.values()):
        return labels
    if len({len(integers) for integers in lists.values()}) == 1:
        return parse_labels(np.array([lists[label] for label in labels]), origin)
    example = next(label for label in labels if lists[label])
    raise DataError(f"{origin} has several classes in {example!r}. {MULTI_LABEL_MESSAGE}")


def _parse_integer_list(label: str) -> list[int]:
    """Return the integers of a cell such as `[0, 1, 0]` or `3 7`, or none for a scalar."""
    values = [parse_integer(token) for token in re.split(r"[\s,;|]+", label.strip("[]() "))]
    is_list = parse_integer(label) is None and None not in values
    return [value for value in values if value is not None] if is_list else []


def _decode_one_hot(rows: np.ndarray, origin: object) -> list[str]:
    """Return the class index of each row. Label smoothing is allowed."""
    if rows.dtype.kind not in "biuf":
        raise DataError(f"{origin} has several labels per image. {MULTI_LABEL_MESSAGE}")
    rows = rows.astype(np.float32)
    is_one_hot = (np.abs(rows.sum(1) - 1) < 1e-2) & (rows.max(1) > 0.5) & (rows.min(1) >= 0)
    if not is_one_hot.all():
        index = int(is_one_hot.argmin())
        values = format_truncated_list(f"{value:g}" for value in rows[index])
        raise DataError(
            f"{origin}: image {index + 1} has the labels [{values}], which are not one-hot. "
            f"{MULTI_LABEL_MESSAGE}"
        )
    return convert_to_strings(rows.argmax(1))
