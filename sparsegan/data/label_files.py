"""Read a label file, which has one row per image with its path and its label."""

import os
import re
from functools import cache
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from sparsegan.config import Layout
from sparsegan.data.columns import (
    FILE_COLUMNS,
    LABEL_COLUMNS,
    add_columns,
    record_split_column,
    resolve_column,
    select_split_rows,
)
from sparsegan.data.images import has_image_suffix
from sparsegan.data.layout import VECTOR_TASKS, get_task
from sparsegan.data.names import (
    escape_file_name,
    find_column,
    fold_case,
    format_truncated_list,
    normalize_column_name,
)
from sparsegan.data.source import Source
from sparsegan.data.tables import SNIFF_ROW_COUNT, Row, Table, read_table
from sparsegan.utils.errors import DataError

_TOTAL_ROW_NAMES = ("total", "totals", "sum", "grandtotal")
_RUN_COLUMNS = {"status", "checksum", "file"}  # these identify a run's results.csv
_ABSOLUTE_PATH = re.compile(r"[/\\]|[A-Za-z]:[/\\]|[A-Za-z][\w+.-]+://")  # POSIX, Windows or a URL
_StringColumns = dict[str, list[str]]


class FileResolver:
    """Resolves the paths in a label file, which may lack a suffix or differ in letter case."""

    def __init__(self, table: Path, root: str | None) -> None:
        names = ("", "images", table.stem, f"{table.stem}_images", "val", "ILSVRC/Data/CLS-LOC/val")
        self.directories = [Path(root).expanduser()] if root else [table.parent / x for x in names]
        self.table, self.has_root = table, bool(root)
        self._get_aliases = cache(_list_file_aliases)

    def remove_prefix(self, name: str) -> str:
        """Return the longest suffix of another machine's absolute path that exists under `root`.

        Relative paths, paths that exist, and all paths if `root` is not set, are unchanged.
        """
        root = self.directories[0]
        if not (self.has_root and _ABSOLUTE_PATH.match(name)) or self.find_matches(root, name):
            return name
        for path in _list_path_variants(name.replace("\\", "/")):
            parts = [part for part in path.split("/") if part]
            for start in range(len(parts)):
                suffix = "/".join(parts[start:])
                if ".." not in parts[start:] and self.find_matches(root, suffix):
                    return suffix
        return name

    def find_matches(self, directory: Path, name: str) -> list[Path]:
        path = directory / os.fsdecode(name.replace("\\", "/").encode())  # UTF-8 in any locale
        if path.is_file():
            return [path]
        alias = fold_case(escape_file_name(path.name))
        return self._get_aliases(path.parent).get(alias, []) if name else []

    def score_file_name(self, cell: str) -> int:
        """Return 2 if `cell` names an existing file, 1 if it has an image suffix, and else 0."""
        if any(self.find_matches(x, self.remove_prefix(cell)) for x in self.directories):
            return 2
        return int(has_image_suffix(cell) and not re.search(r"[,;\t|]", cell))

    def resolve_paths(self, names: list[str]) -> tuple[Path, list[Path]]:
        """Return the first directory that has any of the files, and their paths."""
        for directory in self.directories:
            matches = [(directory / name, self.find_matches(directory, name)) for name in names]
            for path, candidates in matches:
                if len(candidates) > 1:
                    raise DataError(f"{path} is ambiguous: {format_truncated_list(candidates)}.")
            if not names or any(candidates for _, candidates in matches):
                return directory, [(candidates or [path])[0] for path, candidates in matches]
        root, is_absolute = self.directories[0], _ABSOLUTE_PATH.match(names[0])
        if not self.has_root:
            hint = "Pass their directory as --root."
            hint += " It replaces the prefix of absolute paths and URLs." if is_absolute else ""
        elif is_absolute:
            hint = f"No suffix of that absolute path is a file under --root {root}."
        else:
            hint = "--root must be the directory that the paths are relative to, prefix included."
        example = names[0] if is_absolute else root / names[0]
        raise DataError(f"None of the files in {self.table} exist, such as {example}. {hint}")


def _list_path_variants(name: str) -> list[str]:
    """Return `name`, then the paths that it contains if it is a URL. Nothing is downloaded."""
    try:
        url = urlsplit(name)
    except ValueError:
        return [name]
    # Label Studio serves local files as /data/local-files/?d=PATH.
    return list(dict.fromkeys([name, unquote(url.path), *parse_qs(url.query).get("d", [])]))


def _list_file_aliases(directory: Path) -> dict[str, list[Path]]:
    """Return the images in `directory` by case-folded name, with and without the suffix."""
    aliases: dict[str, list[Path]] = {}
    for file in sorted(directory.iterdir()) if directory.is_dir() else ():
        if has_image_suffix(file.name):
            for alias in (file.name, file.stem):
                aliases.setdefault(fold_case(escape_file_name(alias)), []).append(file)
    return aliases


def read_label_file(path: Path, layout: Layout, purpose: str = "test") -> Source:
    resolver = FileResolver(path, layout.root)

    def score_row(row: Row) -> int:
        # An integer scores less, because a label or a year may match a file such as 1.png.
        return max(0, *(resolver.score_file_name(x) - x.isdigit() for x in row.nonempty_cells))

    requested = [normalize_column_name(x) for x in (layout.image_column, layout.label_column) if x]
    table = read_table(path, {*FILE_COLUMNS, *LABEL_COLUMNS, *requested}, score_row, ",;\t| ")
    for row in table.rows[-1:]:
        if not score_row(row) and normalize_column_name(row.nonempty_cells[0]) in _TOTAL_ROW_NAMES:
            table.rows.pop()
    if not table.rows:
        raise DataError(f"There are no images in {path}.")
    columns = extract_columns(table, path)
    is_from_run = columns.keys() >= _RUN_COLUMNS
    image_name = _select_file_column(columns, resolver, layout.image_column)
    files = [resolver.remove_prefix(name) for name in columns.pop(image_name)]
    label_column, task = layout.label_column, get_task(layout)
    if table.header is None and task in VECTOR_TASKS:
        label_column = label_column or ",".join(columns) or None
    elif table.header is None:
        columns = dict(zip(("label", "target"), columns.values(), strict=False))
    indices = select_split_rows(columns, layout, purpose, path) or range(len(files))
    indices = [i for i in indices if files[i] or not is_from_run]  # a run saves only successes
    lines = [table.rows[i].line for i in indices]
    names = [files[i].replace("\\", "/").removeprefix("./") for i in indices]
    if "" in names:
        raise DataError(f"{path}, line {lines[names.index('')]}: the file name is empty.")
    root, paths = resolver.resolve_paths(names)
    source = Source(names, paths, image_name=image_name, root=root, preprocessed=is_from_run)
    record_split_column(source, columns, indices)
    columns = {name: [cells[i] for i in indices] for name, cells in columns.items()}
    _validate_rows(add_columns(source, columns, label_column, path, task), columns, lines, path)
    return source


def extract_columns(table: Table, path: Path) -> _StringColumns:
    """Return the columns by name. Without a header, the names are "1", "2" and so on."""
    names = table.header or [str(i) if x else "" for i, x in enumerate(table.rows[0].cells, 1)]
    keys = list(filter(None, map(normalize_column_name, names)))
    if duplicates := {key for key in keys if keys.count(key) > 1}:
        raise DataError(f"{path} has two columns named {format_truncated_list(duplicates)}.")
    for line, cells in table.rows:
        if any(cells[len(names) :]):
            raise DataError(f"{path}, line {line}: more cells than columns.")
        cells += [""] * (len(names) - len(cells))
    return {name: [row.cells[i] for row in table.rows] for i, name in enumerate(names) if name}


def _select_file_column(
    columns: _StringColumns, resolver: FileResolver, requested: str | None
) -> str:
    """Return the `requested` column, else `file`, else the one that names the most files."""
    path = resolver.table
    if requested or find_column(columns, ["file"]):
        return resolve_column(list(columns), requested or "file", "image_column", path)
    scores = {
        name: sum(
            resolver.score_file_name(x) + has_image_suffix(x) for x in {*cells[:SNIFF_ROW_COUNT]}
        )
        for name, cells in columns.items()
    }
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if column := find_column(best, FILE_COLUMNS) or (len(best) == 1 and best[0]):
        return column
    if not any(scores.values()):
        raise DataError(
            f"{path} has no `file` column, and none of its cells names an image in "
            f"{resolver.directories[0]}. Pass the image directory as --root."
        )
    names = format_truncated_list(best)
    raise DataError(f"{path} names images in {names}. Select one with --image_column.")


def _validate_rows(source: Source, columns: _StringColumns, lines: list[int], path: Path) -> None:
    labels, first_lines = source.columns.get("label"), dict[str, int]()
    if source.labels_withheld and not source.split:  # only an entire split may have empty labels
        labels = columns.get(source.label_name or "")
    for index, (line, name) in enumerate(zip(lines, source.ids, strict=True)):
        if labels and not labels[index]:
            raise DataError(f"{path}, line {line}: {name} has no label.")
        first_line = first_lines.setdefault(os.path.normpath(str(source.items[index])), line)
        if first_line != line:
            raise DataError(f"{path}, line {line}: {name} is listed twice (see line {first_line}).")
