"""Read a directory of images, of class or split subdirectories, or of other data files."""

import os
import re
from dataclasses import replace
from pathlib import Path

from sparsegan.config import Layout
from sparsegan.data.arrays import read_npy_directory
from sparsegan.data.columns import are_labels_disabled
from sparsegan.data.images import has_image_suffix
from sparsegan.data.label_files import read_label_file
from sparsegan.data.layout import CLASS_TASKS, TaskLayout, get_task
from sparsegan.data.matching import ANNOTATION_DIRECTORIES
from sparsegan.data.names import escape_file_name, format_truncated_list, normalize_column_name
from sparsegan.data.parquet import read_parquet_shards
from sparsegan.data.source import Source
from sparsegan.data.splits import ALL_SPLITS, SPLIT_ALIASES, find_split_token, select_split
from sparsegan.utils.errors import DataError, UserError

_LABEL_FILES = ("labels.csv", "labels.tsv", "metadata.csv")
_ONE_HOT_LABEL_FILE = "_classes.csv"  # Roboflow exports one per split
_POSSIBLE_LABEL_FILE = re.compile(r"\.[ct]sv$|(label|annot|truth|val|test).*\.txt$", re.IGNORECASE)
_IMAGES_DIRECTORY = re.compile(r"((?:[^/]+/)*)images/")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def list_files(directory: Path) -> tuple[list[str], list[str]]:
    """Return the relative paths of the non-hidden files below `directory`, and the subdirectories
    that were skipped because they are unreadable or were already visited through a link."""
    files, skipped, visited = [], list[str](), set()
    for parent, subdirectories, names in os.walk(
        directory, onerror=lambda error: skipped.append(error.filename), followlinks=True
    ):
        if (real_path := os.path.realpath(parent)) in visited:
            skipped.append(parent)
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(filter(_is_visible, subdirectories))
        prefix = Path(parent).relative_to(directory)
        files += [(prefix / name).as_posix() for name in filter(_is_visible, names)]
    return sorted(files), skipped


def _is_visible(name: str) -> bool:
    return name[0] != "." and name.lower() not in _SYSTEM_FILES


def read_directory(directory: Path, layout: Layout, purpose: str) -> Source:
    """Read the directory's label file, else its data files, one split, or its images."""
    names, skipped = list_files(directory)
    if isinstance(layout, TaskLayout) and layout.task not in CLASS_TASKS:
        names = _exclude_annotations(directory, names, layout.annotation_path)
    images = list(filter(has_image_suffix, names))
    tables = [name for name in names if name.lower() in _LABEL_FILES]
    if _ONE_HOT_LABEL_FILE in names and not are_labels_disabled(layout):
        tables.append(_ONE_HOT_LABEL_FILE)
    if tables:
        return _read_listed_images(directory / tables[0], images, layout, purpose)
    if not images and (shards := [name for name in names if name.lower().endswith(".parquet")]):
        return read_parquet_shards(directory, shards, layout, purpose)
    if not images and any(name.lower().endswith(".npy") and "/" not in name for name in names):
        return read_npy_directory(directory, layout, purpose)
    splits = _find_split_directories(images, layout.split)
    if split := select_split(splits, layout.split, purpose, directory):
        source = _read_split(directory, split, names, replace(layout, split=None), purpose)
        source.record_split(split, splits)
        return source
    source = _read_class_directories(directory, images, layout)
    table = next(filter(_POSSIBLE_LABEL_FILE.search, names), None)
    if table and not source.columns and not layout.label_column:
        path = escape_file_name(str(directory / table))
        hint = f"If {path} holds their labels, pass --data {path}."
        source.warnings.append(f"The images are unlabelled. {hint}")
    _warn_skipped(source, "not an image", [name for name in names if not has_image_suffix(name)])
    _warn_skipped(source, "unreadable or linked twice", skipped)
    return source


def _exclude_annotations(directory: Path, names: list[str], annotations: Path | None) -> list[str]:
    """Remove the files at `annotations`, and those in a `labels` directory beside `images`."""
    root, excluded = directory.resolve(), list[str]()
    if annotations == root:  # YOLO text files beside their images
        return [name for name in names if not name.lower().endswith(".txt")]
    if annotations and annotations.is_relative_to(root):
        excluded.append(f"{annotations.relative_to(root).as_posix()}/".lower())
    parents = {match[1] for name in names if (match := _IMAGES_DIRECTORY.match(name.lower()))}
    excluded += [f"{parent}{name}/" for parent in parents for name in ANNOTATION_DIRECTORIES]
    return [name for name in names if not f"{name.lower()}/".startswith(tuple(excluded))]


def _warn_skipped(source: Source, reason: str, paths: list[str]) -> None:
    if paths:
        total = f" ({len(paths)} in total)" if len(paths) > 3 else ""
        source.warnings.append(f"Skipped as {reason}: {format_truncated_list(paths, 3)}{total}.")


def _find_split_directories(images: list[str], requested: str | None) -> list[str]:
    """Return the subdirectories if they are splits. A single `train` among others is a class."""
    names = sorted({name.partition("/")[0] for name in images if "/" in name})
    exact_count = sum(name.lower() in SPLIT_ALIASES for name in names)
    are_splits = requested or exact_count >= 2 or all(map(find_split_token, names))
    return names if are_splits and requested != ALL_SPLITS else []


def _read_listed_images(table: Path, images: list[str], layout: Layout, purpose: str) -> Source:
    source = read_label_file(table, layout, purpose)
    source.label_file = table
    if "split" not in map(normalize_column_name, source.columns):
        listed_paths = set(map(str, source.items))
        unlisted = [name for name in images if str(table.parent / name) not in listed_paths]
        _warn_skipped(source, f"not listed in {table.name}", unlisted)
    return source


def _read_split(root: Path, split: str, names: list[str], layout: Layout, purpose: str) -> Source:
    """Read a split through a label file such as `test.csv` in `root`, or else its directory."""
    stems = split, f"{split}_labels", f"labels_{split}"
    keys = [normalize_column_name(f"{stem}.csv") for stem in stems]
    tables = [root / x for x in names if "/" not in x and normalize_column_name(x) in keys]
    if not tables:
        return read_directory(root / split, layout, purpose)
    try:
        source = read_label_file(tables[0], layout)
    except UserError:  # its paths may be relative to the split's directory
        source = read_label_file(tables[0], replace(layout, root=layout.root or str(root / split)))
    source.label_file = tables[0]
    return source


def _read_class_directories(directory: Path, images: list[str], layout: Layout) -> Source:
    is_unlabelled = are_labels_disabled(layout)
    if layout.image_column or (layout.label_column and not is_unlabelled):
        raise DataError(f"{directory} has no labels.csv, so no columns. Pass --data a label file.")
    is_unlabelled |= get_task(layout) not in CLASS_TASKS
    top_level = [name for name in images if "/" not in name]
    if 0 < len(top_level) < len(images) and not is_unlabelled:
        raise DataError(
            f"{directory} has class subdirectories, and also images outside them "
            f"({format_truncated_list(top_level, 1)}). Move those, or use a label file."
        )
    ids = [escape_file_name(name) for name in images]
    columns = {} if top_level or is_unlabelled else {"label": [x.split("/")[0] for x in ids]}
    real_path = directory.resolve()
    is_from_run = real_path.name == "images" and real_path.with_name("records.parquet").exists()
    return Source(ids, [directory / name for name in images], columns, preprocessed=is_from_run)
