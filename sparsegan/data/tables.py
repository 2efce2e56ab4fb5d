"""Parse delimited text with an unknown separator, an optional header and optional title rows."""

import csv
import io
import re
from collections.abc import Callable, Collection
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sparsegan.data.names import normalize_column_name, parse_integer
from sparsegan.utils.errors import DataError
from sparsegan.utils.files import read_text

SNIFF_ROW_COUNT = 30  # the leading rows that determine the separator and the header
# Excel's `sep=` line, an exporter's metadata comment, or a Markdown code fence.
_NON_DATA_LINE = re.compile(r'^("?sep=."?|"?# [\w ]+: .*|```\w*)[ \t]*$', re.MULTILINE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def nonempty_cells(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class Table(NamedTuple):
    header: list[str] | None
    rows: list[Row]


def read_table(
    path: Path, known_names: Collection[str], score_row: Callable[[Row], int], separators: str
) -> Table:
    """Return the header and the non-empty data rows.

    `known_names` are normalized column names that identify a header. `score_row` is positive for
    a row that is probably data, and higher if that is more certain.
    """
    text = _NON_DATA_LINE.sub("", read_text(path))

    def score_separator(separator: str) -> tuple[int, int, int]:
        try:
            head = _parse_rows(text, separator, SNIFF_ROW_COUNT)
        except csv.Error:
            return 0, 0, 0
        name_count = max((_count_known_names(row, known_names) for row in head), default=0)
        split_count = sum(len(row.cells) > 1 for row in head) if separator != " " else 0
        return sum(map(score_row, head)), name_count, split_count

    try:
        rows = _parse_rows(text, max(separators, key=score_separator))
    except csv.Error as error:
        raise DataError(f"Cannot read {path}: {error}.") from error
    head = rows[:SNIFF_ROW_COUNT]
    data_indices = [index for index, row in enumerate(head) if score_row(row)]
    header_index, start = _find_known_header(head, data_indices, known_names), 0
    if header_index is None and data_indices:
        # Above the first data row, a row of similar width is a header or more data.
        min_width = max(len(head[data_indices[0]].nonempty_cells) - 1, 2)
        above = [i for i in range(data_indices[0]) if len(head[i].nonempty_cells) >= min_width]
        header_index = next((i for i in reversed(above) if _is_possible_header(head[i])), None)
        start = (above or data_indices)[0]
    if header_index is None:
        return Table(None, rows[start:])
    header = rows[header_index].cells
    return Table(header, [row for row in rows[header_index + 1 :] if row.cells != header])


def _parse_rows(text: str, separator: str, limit: int | None = None) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return list(islice((row for row in rows if any(row.cells)), limit))


def _count_known_names(row: Row, known_names: Collection[str]) -> int:
    return sum(normalize_column_name(cell) in known_names for cell in row.cells)


def _find_known_header(
    rows: list[Row], data_indices: list[int], known_names: Collection[str]
) -> int | None:
    """Return the index of the row with the most known column names."""
    candidates = []
    for index, row in enumerate(rows):
        count = _count_known_names(row, known_names)
        precedes_data = not data_indices or index < data_indices[0]  # else it may be a repetition
        # A single match may be a title or a class name, so the row's position must fit too.
        if count == 1 and data_indices:
            min_width = min(len(rows[data_indices[0]].nonempty_cells), 2)
            count = int(precedes_data and len(row.nonempty_cells) >= min_width)
        elif count == 1:
            count = int(index == 0 or rows[index - 1].line < row.line - 1)
        if count and index not in data_indices:
            candidates.append((count, precedes_data, index if precedes_data else -index))
    return abs(max(candidates)[-1]) if candidates else None


def _is_possible_header(row: Row) -> bool:
    """Return whether `row` has no integers, or at least two consecutive ones such as 0, 1, 2."""
    values = [value for value in map(parse_integer, row.nonempty_cells) if value is not None]
    return not values or values == list(range(values[0], values[0] + max(len(values), 2)))
