"""Read images from a .npz archive, or from the .npy files of one directory."""

import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from sparsegan.config import Layout, Task
from sparsegan.data.columns import (
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    add_columns,
    record_split_column,
    resolve_column,
    select_split_rows,
)
from sparsegan.data.layout import get_task
from sparsegan.data.names import find_column, format_truncated_list, normalize_column_name
from sparsegan.data.source import Source, make_index_ids
from sparsegan.data.splits import SPLIT_ALIASES, find_split_token, select_split, tokenize_name
from sparsegan.utils.errors import DataError, reraise_as_user_error

MAX_ARCHIVE_BYTES = 8 * 2**30


def convert_to_channels_last(images: np.ndarray, origin: object) -> np.ndarray:
    """Return `(N, H, W, C)` from `(N, H, W)`, `(N, H, W, C)` or `(N, C, H, W)`."""
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[1] in (1, 3) and shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    opaque = 255 if images.dtype == np.uint8 else 1
    if images.ndim == 4 and images.shape[3] == 4 and (images[..., 3] == opaque).all():
        images = images[..., :3]
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        hint = " A fourth band could be alpha or data." if 4 in shape[1::2] else ""
        raise DataError(f"{origin}: expected N images of 1 or 3 channels, got shape {shape}.{hint}")
    return images


def convert_to_uint8(images: np.ndarray, origin: object, bits: int | None = None) -> np.ndarray:
    """Return uint8 `(N, H, W, C)` from integers of `bits` bits (default 8) or floats in [0, 1]."""
    images = convert_to_channels_last(images, origin)
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise DataError(f"{origin}: expected numeric images, got dtype {images.dtype}.")
    low, high, is_integer = images.min(), images.max(), images.dtype.kind in "iu"
    max_value = 2 ** (bits or 8) - 1 if is_integer else 1
    if low >= -1e-5 and high <= max_value + 1e-5:
        return np.rint(images * np.float32(255 / max_value)).astype(np.uint8)
    hint = "Pass uint8, or floats in [0, 1] without normalisation."
    if low >= 0 and is_integer:
        hint = "Pass their bit depth, such as --bits 12."
    elif low >= 0 and 16 < high <= 255:  # normalized images stay far below 16
        hint = "Floats must be in [0, 1]: divide these by 255, or save them as uint8."
    raise DataError(f"{origin}: {images.dtype} images span [{low:.5g}, {high:.5g}]. {hint}")


def read_npz(path: Path, layout: Layout, purpose: str) -> Source:
    def load_array(name: str) -> np.ndarray:
        with reraise_as_user_error(f"Cannot read {path}"):
            return np.asarray(file[name])

    with reraise_as_user_error(f"Cannot read {path}"):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_ARCHIVE_BYTES:
                raise DataError(f"{path} exceeds the limit of 8 GiB uncompressed. Use .parquet.")
        file = np.load(path)
    with file:
        return _read_arrays(list(file), load_array, layout, purpose, path)


def _load_npy(path: Path) -> np.ndarray:
    with reraise_as_user_error(f"Cannot read {path}"):
        return np.load(path, mmap_mode="r")


def _list_npy_files(directory: Path) -> dict[str, Path]:
    return {x.stem: x for x in sorted(directory.iterdir()) if x.suffix.lower() == ".npy"}


def read_npy_directory(directory: Path, layout: Layout, purpose: str) -> Source:
    files = _list_npy_files(directory)
    return _read_arrays(files, lambda name: _load_npy(files[name]), layout, purpose, directory)


def read_npy(path: Path, layout: Layout, purpose: str) -> Source:
    """Read the images in `path`, and their labels from the sibling file with the matching name."""
    select_split([], layout.split, purpose, path)
    images = convert_to_uint8(_load_npy(path), path, layout.bits)
    files = _list_npy_files(path.parent)
    label_name = layout.label_column and layout.label_column.removesuffix(".npy")
    # x_test matches y_test, and fog matches fog_labels.
    qualifiers = set(tokenize_name(path.stem)) - set(IMAGE_COLUMNS)
    tokens = {name: set(tokenize_name(name)) for name in files}
    matches = [name for name, x in tokens.items() if x - set(LABEL_COLUMNS) == qualifiers != x]
    if label_name is None and len(matches) == 1:
        label_name = matches[0]
    splits = None, find_split_token(path.stem)
    columns = {
        name: _load_npy(file)
        for name, file in files.items()
        if name == label_name or (name != path.stem and find_split_token(name) in splits)
    }
    return _build_source(images, columns, label_name, path, get_task(layout))


def _read_arrays(
    names: Iterable[str],
    load: Callable[[str], np.ndarray],
    layout: Layout,
    purpose: str,
    path: Path,
) -> Source:
    """Read named arrays, such as x and y, x_test and y_test, or test_images and test_labels."""
    splits = {name: find_split_token(name) for name in names}
    image_names = (x for x in splits if normalize_column_name(_remove_split(x)) in IMAGE_COLUMNS)
    if {splits[name] for name in image_names} == {None}:  # next to `x`, `test_ids` is not a split
        splits = dict.fromkeys(splits)
    split, requested = None, layout.split or find_split_token(layout.image_column or "")
    if any(splits.values()):
        split = select_split(filter(None, splits.values()), requested, purpose, path)
    arrays = {name: load(name) for name in splits if not splits[name]}
    arrays |= {_remove_split(x): load(x) for x in splits if split and splits[x] == split}
    image_name = _select_image_array(arrays, layout.image_column, path)
    images = convert_to_uint8(arrays.pop(image_name), path, layout.bits)
    columns = {name: x for name, x in arrays.items() if x.shape[:1] == images.shape[:1]}
    indices = None if split else select_split_rows(columns, layout, purpose, path)
    if indices:
        images = images[indices]
        arrays |= {name: column[indices] for name, column in columns.items()}
    label_name = layout.label_column and _remove_split(layout.label_column)
    source = _build_source(images, arrays, label_name, path, get_task(layout))
    source.image_name = image_name
    source.record_split(split, splits.values())
    record_split_column(source, columns, indices or [])
    return source


def _select_image_array(arrays: dict[str, np.ndarray], requested: str | None, path: Path) -> str:
    if requested:
        return resolve_column(list(arrays), _remove_split(requested), "image_column", path)
    candidates = [name for name, array in arrays.items() if array.ndim >= 3]
    if name := find_column(arrays, IMAGE_COLUMNS) or (len(candidates) == 1 and candidates[0]):
        return name
    hint = "Select one with --image_column." if candidates else "None has 3 or more dimensions."
    raise DataError(f"{path} has no array `x`, only {format_truncated_list(arrays)}. {hint}")


def _remove_split(name: str) -> str:
    if not find_split_token(name):
        return name
    return "_".join(token for token in tokenize_name(name) if token not in SPLIT_ALIASES) or "x"


def _build_source(
    images: np.ndarray,
    arrays: dict[str, np.ndarray],
    label_name: str | None,
    path: Path,
    task: Task,
) -> Source:
    count, columns = len(images), {}
    label_keys = [normalize_column_name(label_name)] if label_name else LABEL_COLUMNS
    for name, array in arrays.items():
        array = array.T if array.shape == (1, count) else array
        if array.shape[:1] == (count,) and array.ndim <= 2:
            columns[name] = array
        elif normalize_column_name(name) in label_keys:
            raise DataError(f"{path} has {count} images, but `{name}` has the shape {array.shape}.")
    return add_columns(Source(make_index_ids(count), list(images)), columns, label_name, path, task)
