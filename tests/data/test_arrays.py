"""Reading NumPy and Parquet files."""

import io
import json
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_fixtures import get_class_indices, make_noise, open_spec
from PIL import Image

from sparsegan.data import ImageSet, Preprocess, arrays, parquet
from sparsegan.data.crops import CropBatches
from sparsegan.utils.errors import AmbiguousInputError, DataError

IMAGES, OTHER_IMAGES = make_noise(2, 5, 6, 3), make_noise(3, 5, 6, 3)
MEDMNIST = {"train_images": OTHER_IMAGES, "train_labels": [[0]] * 3, "val_images": OTHER_IMAGES,
            "val_labels": [[0]] * 3, "test_images": IMAGES, "test_labels": [[1], [0]]}  # fmt: skip


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        ({"x": IMAGES, "y": [[1], [0]]}, {}),
        ({"Images": IMAGES.transpose(0, 3, 1, 2) / 255, "labels": [[0, 1], [1, 0]]}, {}),
        ({"x": IMAGES, "y": [[0.05, 0.95], [0.95, 0.05]]}, {}),
        ({"x_train": OTHER_IMAGES, "y_train": [0, 0, 0], "x_test": IMAGES, "y_test": [1, 0]}, {}),
        ({"trainX": OTHER_IMAGES, "trainY": [0, 0, 0], "Xtest": IMAGES, "ytest": [1, 0]}, {}),
        (MEDMNIST, {}),
        ({"x": IMAGES, "y": [1, 0], "train_ids": [0], "test_ids": [1]}, {}),
        ({"x": IMAGES[[0, 0, 1]], "y": [0, 1, 0], "split": ["train", "test", "test"]}, {}),
        (
            {**MEDMNIST, "val_images": IMAGES, "val_labels": [1, 0], "test_images": OTHER_IMAGES},
            {"split": "val"},
        ),
        ({"scans": IMAGES, "diagnosis": [True, False], "names": ["a", "b", "c"]}, {}),
        (
            {"a": IMAGES, "b": IMAGES // 2, "c": [1, 0], "d": [0, 0]},
            {"image_column": "a", "label_column": "c"},
        ),
        (
            {
                "x": np.dstack([IMAGES.reshape(10, 6, 3), [[[255]] * 6] * 10]).reshape(2, 5, 6, 4)
                / 255,
                "y": [1, 0],
            },
            {},
        ),
        ({"x": np.rint(IMAGES / 255 * 4095).astype(np.uint16), "y": [1, 0]}, {"bits": 12}),
    ],
)
def test_read_npz_and_npy_directory(contents, options):
    np.savez("a.npz", **contents)
    Path("d").mkdir()
    for name, array in contents.items():
        np.save(f"d/{name}.npy", array)
    for spec in ("a.npz", "d"):
        source = open_spec(spec, **options)
        assert np.array_equal(source.items, IMAGES)
        assert source.columns["label"] == ["1", "0"]


def test_select_training_split():
    np.savez("m.npz", **MEDMNIST)
    assert len(open_spec("m.npz", "train").ids) == 3


@pytest.mark.parametrize(
    ("image_name", "label_name"),
    [("x", "y"), ("X_test", "y_test"), ("test_images", "test_labels"), ("fog", "labels")],
)
def test_read_sibling_label_npy(image_name, label_name):
    np.save(f"{image_name}.npy", IMAGES)
    np.save("y_train.npy", [0, 0])
    np.save("snow.npy", IMAGES // 2)
    assert "label" not in open_spec(f"{image_name}.npy").columns
    np.save(f"{label_name}.npy", [1, 0])
    source = open_spec(f"{image_name}.npy")
    assert np.array_equal(source.items, IMAGES)
    assert source.columns["label"] == ["1", "0"]


@pytest.mark.parametrize(
    ("contents", "pattern"),
    [
        ({"x": IMAGES / 50 - 2}, r"\[0, 1\]"),
        ({"x": IMAGES.astype(np.uint16) * 16}, "--bits"),
        ({"x": make_noise(2, 5, 6, 4)}, "fourth band"),
        ({"x": make_noise(2, 4, 5, 6)}, "fourth band"),
        ({"x": IMAGES, "y": [[1, 1], [0, 1]]}, "multi-label"),
        ({"x": IMAGES, "y": [[3, 5], [0, 1]]}, "multi-label"),
        ({"x": IMAGES, "y": [0, 1, 1]}, r"2 images.*`y`.*\(3,\)"),
        ({"a": IMAGES, "b": IMAGES}, "--image_column"),
    ],
)
def test_reject_ambiguous_arrays(contents, pattern):
    np.savez("a.npz", **contents)
    with pytest.raises(DataError, match=pattern):
        open_spec("a.npz")


def test_list_candidate_label_arrays():
    np.savez("a.npz", x=IMAGES, age=[40, 7], grade=[2, 3])
    with pytest.raises(AmbiguousInputError, match="--label_column") as error:
        open_spec("a.npz")
    assert error.value.choices == ["age", "grade"]


def test_check_archive_size_before_loading(monkeypatch):
    with zipfile.ZipFile("big.npz", "w") as archive:
        archive.writestr("x.npy", bytes(2000))
    monkeypatch.setattr(arrays, "MAX_ARCHIVE_BYTES", 1000)
    with pytest.raises(DataError, match="limit"):
        open_spec("big.npz")


def encode_images(intensities):
    """Return a Parquet cell with a uniform PNG for each intensity."""
    cells = []
    for intensity in intensities:
        Image.new("L", (3, 3), intensity).save(file := io.BytesIO(), "png")
        cells.append({"bytes": file.getvalue(), "path": None})
    return cells


def list_intensities(source):
    return [int(Preprocess()(item).max()) for item in source.items]


def test_read_hugging_face_parquet():
    info = {"info": {"features": {"label": {"names": ["no", "yes"]}}}}
    Path("d/data").mkdir(parents=True)
    for name, intensities in (("test-0", [4, 0, 3]), ("test-1", [9, 8, 7]), ("train-0", [1, 1, 1])):
        columns = {"img": encode_images(intensities), "label": [0, 1, 1]}
        table = pa.table(columns, metadata={"huggingface": json.dumps(info)})
        pq.write_table(table, f"d/data/{name}.parquet", row_group_size=2)
    source = open_spec("d")
    assert list_intensities(source) == [4, 0, 3, 9, 8, 7]
    assert get_class_indices(source, 2, ["yes", "no"]) == [1, 0, 0] * 2
    assert list_intensities(open_spec("d", "train")) == [1, 1, 1]


def test_read_parquet_with_custom_columns():
    columns = {"scan": encode_images([5, 6, 7]), "split": ["test", "train", "test"]}
    pq.write_table(pa.table({**columns, "dx": [[0, 1], [1, 0], [1, 0]]}), "x.parquet")
    source = open_spec("x.parquet")
    assert (list_intensities(source), source.columns["label"]) == ([5, 7], ["1", "0"])
    pq.write_table(pa.table({**columns, "labels": [[0, 1], [1], [2]]}), "x.parquet")
    with pytest.raises(DataError, match="multi-label"):
        open_spec("x.parquet")


@pytest.mark.parametrize("capacity", [1, 3, 8])
def test_read_each_row_group_once_per_epoch(capacity, monkeypatch):
    pq.write_table(pa.table({"image": encode_images(range(80))}), "x.parquet", row_group_size=10)
    groups = parquet._list_row_groups(Path("x.parquet"))
    max_bytes = max(group.uncompressed_bytes for group in groups)
    monkeypatch.setattr(parquet, "_CACHE_BYTES", capacity * max_bytes)
    source = open_spec("x.parquet")
    source.items.cache.clear()
    source.items._read_row_group = read_row_group = Mock(wraps=source.items._read_row_group)
    batches = CropBatches(ImageSet(source, range(80), Preprocess()), 3, 8, seed=0)
    intensities = [int(image.max()) for index in range(10) for image in batches[index][0]]
    assert sorted(intensities) == list(range(80)) != intensities
    assert read_row_group.call_count == 8


def test_propagate_reader_bug_as_itself(monkeypatch):
    np.savez("a.npz", x=IMAGES)
    monkeypatch.setattr(arrays, "add_columns", Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        open_spec("a.npz")
