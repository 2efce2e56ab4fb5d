"""Dispatch a data spec to its reader. To add a file format, add its suffix to `READERS`."""

from collections.abc import Callable
from pathlib import Path

from sparsegan.config import Layout, Task
from sparsegan.data.arrays import read_npy, read_npz
from sparsegan.data.bit_depth import check_bit_depth
from sparsegan.data.builtin import BUILTIN_DATASETS, read_builtin_dataset
from sparsegan.data.columns import are_labels_disabled
from sparsegan.data.directories import read_directory
from sparsegan.data.images import IMAGE_SUFFIXES
from sparsegan.data.label_files import read_label_file
from sparsegan.data.layout import CLASS_TASKS, add_task
from sparsegan.data.names import escape_file_name, format_truncated_list
from sparsegan.data.parquet import read_parquet
from sparsegan.data.source import Source
from sparsegan.utils.errors import DataError

READERS: dict[str, Callable[[Path, Layout, str], Source]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_label_file),
    ".npz": read_npz,
    ".npy": read_npy,
    ".parquet": lambda path, layout, purpose: read_parquet([path], layout, purpose),
    **dict.fromkeys(IMAGE_SUFFIXES, lambda path, *_: Source([escape_file_name(path.name)], [path])),
}


def open_source(
    spec: str,
    layout: Layout | None = None,
    purpose: str = "test",
    task: Task = Task.CLASSIFICATION,
    annotations: str | None = None,
) -> Source:
    """List the images and labels of a data spec.

    Args:
        spec: A path or, if no such path exists, a built-in dataset as `NAME` or `NAME:SPLIT`.
        layout: Overrides the inferred split, columns, root directory and bit depth.
        purpose: "test" or "train". It selects the default split.
        task: Decides whether the labels are classes, vectors, or not read.
        annotations: The value of --annotations. Files at that path are not listed as images.
    """
    layout, path = add_task(layout or Layout(), task, annotations), Path(spec).expanduser()
    name, _, split = spec.lower().partition(":")
    if path.is_dir():
        source = read_directory(path, layout, purpose)
    elif path.exists() and path.suffix.lower() in READERS:
        source = READERS[path.suffix.lower()](path, layout, purpose)
    elif path.exists():
        formats = "a directory, an image, .csv, .tsv, .txt, .npz, .npy or .parquet"
        raise DataError(f"Cannot read {spec}: expected {formats}.")
    elif name in BUILTIN_DATASETS:
        source = read_builtin_dataset(name, split or layout.split, purpose)
    else:
        builtin_names = ", ".join(BUILTIN_DATASETS)
        raise DataError(f"There is no data at {spec}. Pass a path, or one of {builtin_names}.")
    if not source.ids:
        hint = f" For the built-in data, pass {name}:{purpose}." if name in BUILTIN_DATASETS else ""
        raise DataError(" ".join([f"There are no images in {spec}.{hint}", *source.warnings]))
    source.bits = layout.bits
    check_bit_depth(source, spec)
    if task not in CLASS_TASKS:
        source.columns = {name: x for name, x in source.columns.items() if name != "label"}
        source.class_names = None
    elif purpose == "test" and not are_labels_disabled(layout) and "label" not in source.columns:
        source.warnings += _describe_missing_labels(source, spec)
    return source


def _describe_missing_labels(source: Source, spec: str) -> list[str]:
    """Return a warning if the labels are withheld, or if another split may have them."""
    if not (source.labels_withheld or source.other_splits):
        return []
    subject = f"The split {source.split}" if source.split else escape_file_name(spec)
    state = "has withheld labels (all -1 or empty)" if source.labels_withheld else "has no labels"
    warning = f"{subject} {state}, so clean accuracy is unknown."
    if source.other_splits:
        warning += f" Select another with --split: {format_truncated_list(source.other_splits)}."
    return [warning]
