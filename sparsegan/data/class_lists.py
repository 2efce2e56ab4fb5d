"""Read the file that --classes names: class names, in the model's order or with their indices."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sparsegan.data.names import (
    find_column,
    normalize_class_name,
    normalize_column_name,
    parse_integer,
)
from sparsegan.data.tables import Row, Table, read_table
from sparsegan.utils.errors import DataError, reraise_as_user_error
from sparsegan.utils.files import read_text

_NAME_COLUMNS = ("name", "names", "classname", "classnames", "labelname", "displayname",
                 "categoryname", "class", "classes", "label", "labels", "category",
                 "categories")  # fmt: skip
_INDEX_COLUMNS = ("index", "idx", "classindex", "classidx", "classid", "labelid", "id", "number")
# The keys of the class list in a training config or a Hugging Face config.
_CONFIG_KEYS = ("id2label", "label2id", "class_to_idx", *_NAME_COLUMNS[1:])


@dataclass
class ClassList:
    entries: list[tuple[int, list[str]]]  # a class index, then its name and any synonyms
    origin: str
    is_positional: bool  # the indices follow from the order, so no class may be missing


def make_ordered_class_list(names: Sequence[str], origin: str) -> ClassList:
    return ClassList([(i, [name]) for i, name in enumerate(names)], origin, is_positional=True)


def read_class_list(path: Path) -> ClassList:
    is_structured = path.suffix.lower() in (".json", ".yaml", ".yml") or read_text(path)[:1] == "{"
    class_list = _read_structured_file(path) if is_structured else _read_delimited_file(path)
    if not class_list.entries:
        raise DataError(f"{path} names no classes.")
    return class_list


def _read_structured_file(path: Path) -> ClassList:
    text = read_text(path)
    with reraise_as_user_error(f"Cannot read {path}"):
        # Names such as `no` and `010` must remain strings.
        if path.suffix.lower() == ".json":
            content: Any = json.loads(text, parse_int=str, parse_float=str) or []
        else:
            content = yaml.load(text, yaml.BaseLoader) or []
    if isinstance(content, dict) and (key := find_column(content, _CONFIG_KEYS)):
        content = content if isinstance(content[key], str) else content[key]
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return make_ordered_class_list(content, str(path))
    if isinstance(content, list) and all(isinstance(entry, dict) for entry in content):
        header = list(content[0])
        cells = ([str(entry.get(name, "")) for name in header] for entry in content)
        return _parse_table(Table(header, [Row(*pair) for pair in enumerate(cells, 1)]), path)
    if isinstance(content, dict):
        for keys, values in ((content.values(), content), (content, content.values())):
            indices = [parse_integer(key) if isinstance(key, str) else None for key in keys]
            # Keras lists a WordNet id before the name.
            names = [[*map(str, x[::-1])] if isinstance(x, list) else [str(x)] for x in values]
            if None not in indices:
                entries = [(index or 0, x) for index, x in zip(indices, names, strict=True)]
                return ClassList(entries, str(path), is_positional=False)
    raise DataError(f"{path} must list the classes in the model's order, or map names to indices.")


def _read_delimited_file(path: Path) -> ClassList:
    def score_row(row: Row) -> int:
        cells = row.nonempty_cells
        return len(cells) > 1 and any(parse_integer(cell) is not None for cell in cells)

    table = read_table(path, {*_NAME_COLUMNS, *_INDEX_COLUMNS}, score_row, ",;\t|")
    if table.header is None and len(table.rows) == 1 and not score_row(table.rows[0]):
        return make_ordered_class_list(table.rows[0].nonempty_cells, str(path))  # all on one line
    return _parse_table(table, path)


def _parse_table(table: Table, path: Path) -> ClassList:
    header = [normalize_column_name(name) for name in table.header or ()]
    width = max((len(row.cells) for row in table.rows), default=0)
    columns = [[x.cells[i] if i < len(x.cells) else "" for x in table.rows] for i in range(width)]
    index_column = _find_index_column(columns, header, path)
    candidates = [header.index(name) for name in _NAME_COLUMNS if name in header]
    name_columns = [i for i in candidates if i != index_column and i < width and any(columns[i])]
    entries = []
    for row_index, row in enumerate(table.rows):
        values = [column[row_index] for column in columns]
        index = row_index if index_column is None else parse_integer(values[index_column])
        cells = [" ".join(x.split()) for i, x in enumerate(row.cells) if x and i != index_column]
        # Without a name column, the cells are one name that contains commas.
        names = [values[name_columns[0]], *cells] if name_columns else [", ".join(cells)]
        if index is None or not names[0]:
            missing_field = "integer index" if index is None else "name"
            raise DataError(f"{path}, line {row.line}: the class has no {missing_field}.")
        entries.append((index, names))
    if index_column is None:
        entries = _parse_inline_indices([names[0] for _, names in entries]) or entries
    return ClassList(entries, str(path), is_positional=index_column is None)


def _find_index_column(columns: list[list[str]], header: list[str], path: Path) -> int | None:
    """Return the column of class indices, if there is one in addition to the names."""
    values = {i: tuple(map(parse_integer, cells)) for i, cells in enumerate(columns) if any(cells)}
    numeric = [i for i, integers in values.items() if 2 * integers.count(None) < len(integers)]
    if len(values) < 2 or not numeric:
        return None
    named = [i for i in numeric if i < len(header) and header[i] in _INDEX_COLUMNS]
    permutations = [i for i in numeric if _is_index_permutation(values[i])]
    for candidates in (named, permutations, numeric):
        if len({values[i] for i in candidates}) == 1:
            return candidates[0]
    raise DataError(f"{path} has several integer columns. Name that of the class indices `index`.")


def _is_index_permutation(values: Sequence[int | None]) -> bool:
    """Return whether `values` are consecutive integers from 0 or 1, in any order."""
    return any(set(values) == set(range(start, start + len(values))) for start in (0, 1))


def _parse_inline_indices(lines: list[str]) -> list[tuple[int, list[str]]] | None:
    """Return the entries if every line has the form `0 cat`, `0: cat` or `cat 0`."""
    for pattern in (r"(?P<index>\d+)[\s:=.)-]+(?P<name>.+)", r"(?P<name>.+?)[\s:=]+(?P<index>\d+)"):
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        indices = [int(match["index"]) for match in matches]
        name_count = len({normalize_class_name(match["name"]) for match in matches})
        if name_count == len(lines) and _is_index_permutation(indices):
            return [(int(x["index"]) - min(indices), [x["name"], x[0]]) for x in matches]
    return None
