"""Data in the export formats of annotation tools and dataset hubs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_fixtures import make_noise, open_spec, save_image

from sparsegan.data.shards import group_shards
from sparsegan.utils.errors import DataError


def write_shard(name, labels):
    save_image("image.png")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    images = [Path("image.png").read_bytes()] * len(labels)
    pq.write_table(pa.table({"image": images, "label": pa.array(labels, pa.int64())}), name)


@pytest.mark.parametrize(
    "expected",
    [
        {
            "test-00000-of-00002-9f": "test",
            "test-00001-of-00002-3c": "test",
            "test_c-0-of-1": "test_c",
        },
        {"data/test/0": "test", "data/test/1": "test", "data/test_fog/0": "test_fog"},
        {"test_0": "test", "test_1": "test", "test.part2": "test", "val-test": "val-test"},
        {"clean/test-0-of-1": "clean/test", "fog/test-0-of-1": "fog/test"},
        {"split=test/y=0/a": "test", "split=test/y=1/b": "test", "split=train/y=0/c": "train"},
        {"test/test-0": "test", "train/train-0": "train"},
        {"clean-0-of-1": "clean", "fog-0-of-1": "fog"},
    ],
)
def test_group_shards_by_split(expected):
    assert [*group_shards([f"{x}.parquet" for x in expected]).values()] == [*expected.values()]


def test_read_shards_of_one_split():
    write_shard("data/test-00000-of-00001.parquet", [0])
    write_shard("data/test_fog-00000-of-00001.parquet", [1, 1])
    assert open_spec("data").columns["label"] == ["0"]
    assert open_spec("data", split="test_fog").columns["label"] == ["1", "1"]
    assert len(open_spec("data", split="all").ids) == 3
    write_shard("configs/clean/test.parquet", [0])
    write_shard("configs/fog/test.parquet", [1])
    with pytest.raises(DataError, match=r"clean/test, fog/test.*--split"):
        open_spec("configs")


@pytest.mark.parametrize("spec", ["negative", "null", "arrays.npz", "table.csv", "directories"])
def test_warn_of_test_split_without_labels(spec):
    for directory, label in {"negative": -1, "null": None}.items():
        write_shard(f"{directory}/test.parquet", [label])
        write_shard(f"{directory}/val.parquet", [1])
    np.savez("arrays.npz", x_test=make_noise(1, 4, 4, 3), x_val=make_noise(1, 4, 4, 3), y_val=[1])
    save_image("directories/test/a.png")
    save_image("directories/val/1/b.png")
    Path("table.csv").write_text("file,label,split\nimage.png,,test\ndirectories/val/1/b.png,1,val")
    source = open_spec(spec)
    assert "label" not in source.columns
    assert source.warnings[-1].startswith("The split test has")
    assert source.warnings[-1].endswith("--split: val.")
    assert open_spec(spec, split="val").columns["label"] == ["1"]


@pytest.mark.parametrize("separator", [",", ", "])
def test_read_one_hot_classes_file(separator):
    save_image("data/test/a.png")
    save_image("data/test/b.png")
    save_image("data/train/c.png")
    lines = "filename,cat,dog\na.png,0,1\nb.png,1,0".replace(",", separator)
    Path("data/test/_classes.csv").write_text(lines)
    source = open_spec("data")
    assert (source.columns["label"], source.class_names) == (["1", "0"], ["cat", "dog"])
    assert "label" not in open_spec("data", label_column="none").columns
    Path("data/test/_classes.csv").write_text(f"{lines}\n../train/c.png,NA,1")
    with pytest.raises(DataError, match=r"one-hot columns must hold numbers.*NA"):
        open_spec("data")


def test_warn_of_unread_label_file():
    save_image("data/a.png")
    Path("data/annotations.csv").write_text("file,label\na.png,1")
    assert f"--data {Path('data/annotations.csv')}" in open_spec("data").warnings[0]


@pytest.mark.parametrize(
    "template",
    [
        "/data/upload/3/{}/a b.png",
        "C:\\Users\\ann\\{}\\a b.png",
        "s3://bucket/export/{}/a b.png",
        "https://example.invalid/files/{}/a%20b.png?signature=1",
        "/data/local-files/?d=export/{}/a%20b.png",
    ],
)
def test_resolve_absolute_paths_under_root(template):
    save_image("media/x/a b.png")
    save_image("media/y/a b.png")
    save_image("media/a b.png")
    save_image("other/c.png")
    rows = [f"{template.format(name)},{label}" for label, name in enumerate("xy")]
    Path("export.csv").write_text("\n".join(["image,label", *rows]))
    assert open_spec("export.csv", root="media").items == [Path(f"media/{x}/a b.png") for x in "xy"]
    with pytest.raises(DataError, match="--root"):
        open_spec("export.csv")
    with pytest.raises(DataError, match="absolute path"):
        open_spec("export.csv", root="other")
