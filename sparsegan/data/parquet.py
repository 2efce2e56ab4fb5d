"""Read Parquet files with a column of encoded images, as in Hugging Face datasets."""

import json
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsegan.config import Layout
from sparsegan.data.arrays import MAX_ARCHIVE_BYTES
from sparsegan.data.columns import (
    FILE_COLUMNS,
    IMAGE_COLUMNS,
    MULTI_LABEL_MESSAGE,
    add_columns,
    record_split_column,
    resolve_column,
    select_split_rows,
)
from sparsegan.data.layout import get_task
from sparsegan.data.names import find_column, format_truncated_list
from sparsegan.data.shards import group_shards
from sparsegan.data.source import Item, Source, make_index_ids
from sparsegan.data.splits import ALL_SPLITS, select_split
from sparsegan.utils.errors import DataError, reraise_as_user_error

_CACHE_BYTES = 2**30


class _RowGroup(NamedTuple):
    path: Path
    index_in_file: int
    row_count: int
    uncompressed_bytes: int


class _ParquetImages(Sequence[Item]):
    """The encoded images in the rows `indices`, read through an LRU cache of row groups."""

    def __init__(self, groups: list[_RowGroup], column: str, indices: list[int]) -> None:
        self.groups, self.column = groups, column
        row_counts = [group.row_count for group in groups]
        self.group_indices = np.repeat(np.arange(len(groups)), row_counts)[indices]
        self.offsets = np.array(indices) - np.cumsum([0, *row_counts])[self.group_indices]
        self.capacity = max(_CACHE_BYTES // max([1, *(x.uncompressed_bytes for x in groups)]), 1)
        self.cache: OrderedDict[int, Any] = OrderedDict()

    def __len__(self) -> int:
        return len(self.group_indices)

    def __getitem__(self, index: Any) -> Any:
        group_index = int(self.group_indices[index])
        if group_index not in self.cache:
            if len(self.cache) >= self.capacity:
                self.cache.popitem(last=False)
            self.cache[group_index] = self._read_row_group(self.groups[group_index])
        self.cache.move_to_end(group_index)
        cell = self.cache[group_index][int(self.offsets[index])].as_py()
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path") or ""
        return cell if isinstance(cell, bytes) else self.groups[group_index].path.parent / str(cell)

    def _read_row_group(self, group: _RowGroup) -> Any:
        from pyarrow.parquet import ParquetFile

        with reraise_as_user_error(f"Cannot read {group.path}"), ParquetFile(group.path) as file:
            return file.read_row_group(group.index_in_file, [self.column])[0]


def read_parquet_shards(directory: Path, names: list[str], layout: Layout, purpose: str) -> Source:
    """Read the shards of one split, which is named by their file names or their directories."""
    splits = group_shards(names)
    if not splits or layout.split == ALL_SPLITS:
        return read_parquet([directory / name for name in names], layout, purpose)
    selected_split = select_split(splits.values(), layout.split, purpose, directory)
    paths = [directory / name for name, split in splits.items() if split == selected_split]
    source = read_parquet(paths, replace(layout, split=ALL_SPLITS), purpose)
    source.record_split(selected_split, splits.values())
    return source


def read_parquet(paths: list[Path], layout: Layout, purpose: str) -> Source:
    import pyarrow as pa
    import pyarrow.parquet as pq

    origin = paths[0]
    with reraise_as_user_error(f"Cannot read {origin}"):
        schema = pq.read_schema(origin)
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    binary_names = [field.name for field in schema if _is_encoded_image_type(field.type)]
    image_name = _select_image_column(schema.names, binary_names, layout.image_column, origin)
    names = [x.name for x in schema if _is_scalar_or_list_type(x.type) and x.name != image_name]
    names = [x for x in names if x not in binary_names and not x.startswith("__index_level")]
    with reraise_as_user_error(f"Cannot read {origin}"):
        groups = [group for path in paths for group in _list_row_groups(path)]
        tables = [pq.ParquetFile(path).read(names) for path in paths]
        table = pa.concat_tables(tables, promote_options="permissive")
        columns = {name: _convert_to_array(table[name]) for name in names}
    row_count = sum(group.row_count for group in groups)
    indices = select_split_rows(columns, layout, purpose, origin) or list(range(row_count))
    images = _ParquetImages(groups, image_name, indices)
    source = Source(make_index_ids(len(indices)), images, image_name=image_name)
    source.blocks, source.cached_block_count = images.group_indices, images.capacity
    record_split_column(source, columns, indices)
    selected = {name: cells[indices] for name, cells in columns.items()}
    add_columns(source, selected, layout.label_column, origin, get_task(layout))
    if (name := source.label_name) and not source.label_columns:
        if columns[name].ndim == 1 and schema.field(name).type.num_fields:
            raise DataError(f"{origin} has ragged lists in `{name}`. {MULTI_LABEL_MESSAGE}")
        source.class_names = info.get("features", {}).get(name, {}).get("names")
    return source


def _is_encoded_image_type(data_type: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))


def _is_scalar_or_list_type(data_type: Any) -> bool:
    return not data_type.num_fields or not getattr(data_type, "value_type", data_type).num_fields


def _convert_to_array(column: Any) -> np.ndarray:
    """Return a row per image. Lists of equal length become an axis, and ragged lists strings."""
    cells = column.to_pylist()
    if column.type.num_fields and len({len(cell or ()) for cell in cells}) > 1:
        return np.array([str(cell) for cell in cells], object)
    return np.array(cells, None if column.type.num_fields else object)


def _select_image_column(
    names: list[str], binary_names: list[str], requested: str | None, path: Path
) -> str:
    if requested:
        return resolve_column(names, requested, "image_column", path)
    name = binary_names[0] if len(binary_names) == 1 else find_column(binary_names, IMAGE_COLUMNS)
    if name := name or find_column(names, IMAGE_COLUMNS + FILE_COLUMNS[:6]):
        return name
    choices = format_truncated_list(names)
    raise DataError(f"{path} has no `image` column. Select one of {choices} with --image_column.")


def _list_row_groups(path: Path) -> list[_RowGroup]:
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(path)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if any(group.total_byte_size > MAX_ARCHIVE_BYTES for group in groups):
        raise DataError(f"{path} has a row group that exceeds the limit of 8 GiB.")
    return [_RowGroup(path, i, x.num_rows, x.total_byte_size) for i, x in enumerate(groups)]
