"""Class directories, split directories and built-in datasets."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from data_fixtures import get_class_indices, open_spec, save_image

from sparsegan.data import ImageSet, Preprocess
from sparsegan.utils.errors import UserError


def test_read_class_directories():
    for name in ("d/2/1.png", "d/10/1.png", "d/10/1.JPG", "d/100/deep/1.png", "d/.hidden/1.png"):
        save_image(name)
    Path("d/.DS_Store").touch()
    Path("d/2/notes.txt").touch()
    Path("d/2/._1.png").touch()
    source = open_spec("d")
    assert source.ids == ["10/1.JPG", "10/1.png", "100/deep/1.png", "2/1.png"]
    assert get_class_indices(source, 101) == [10, 10, 100, 2]
    assert open_spec("d/10").columns == {}
    save_image("d/extra.png")
    with pytest.raises(UserError, match=r"extra\.png"):
        open_spec("d")


@pytest.mark.parametrize(
    ("splits", "test_split", "train_split"),
    [
        (["train", "val"], "val", "train"),
        (["Training", "Testing", "valid", "extra", "test"], None, "Training"),
        (["seg_train", "seg_test"], "seg_test", "seg_train"),
        (["train", "valid", "test"], "test", "train"),
        (["val"], "val", "val"),
    ],
)
def test_select_split_directory(splits, test_split, train_split):
    for split in splits:
        save_image(f"d/{split}/cat/1.png")
        save_image(f"d/{split}/dog/1.png")
    for purpose, expected in (("test", test_split), ("train", train_split)):
        if expected is None:
            with pytest.raises(UserError, match=r"Testing.*--split"):
                open_spec("d", purpose)
            continue
        source = open_spec("d", purpose)
        assert (source.items[0].parts[1], source.columns["label"]) == (expected, ["cat", "dog"])
    assert open_spec("d", split=splits[0]).items[0].parts[1] == splits[0]


def test_treat_single_train_directory_as_class():
    save_image("d/bus/1.png")
    save_image("d/train/1.png")
    save_image("d/test_tube/1.png")
    assert open_spec("d").columns["label"] == ["bus", "test_tube", "train"]
    with pytest.raises(UserError, match="no splits"):
        open_spec("d/bus", split="val")


def test_read_label_file_of_split():
    save_image("d/train/a.png")
    save_image("d/test/b.png")
    Path("d/test_labels.csv").write_text("id,label\nb,4")
    assert open_spec("d").columns["label"] == ["4"]


def test_warn_of_skipped_files():
    save_image("d/a/1.png")
    save_image("d/a/2.png")
    Path("d/a/3.heic").touch()
    Path("d/a/Thumbs.db").touch()
    Path("d/b").symlink_to("a")
    unread_warning, link_warning = open_spec("d").warnings
    assert unread_warning.endswith(": a/3.heic.")
    assert link_warning.endswith("b.")
    Path("d/labels.csv").write_text("file,label\na/1.png,0")
    (unlisted_warning,) = open_spec("d").warnings
    assert unlisted_warning.endswith("labels.csv: a/2.png.")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 file names")
def test_escape_latin_1_names():
    save_image(os.fsdecode(b"d/th\xe9/caf\xe9.png"))
    image_id, image, _ = ImageSet(source := open_spec("d"), [0], Preprocess())[0]
    assert (image_id, source.columns["label"]) == (r"th\xe9/caf\xe9.png", [r"th\xe9"])
    assert image.shape == (3, 4, 4)


@pytest.mark.parametrize("name", ["samples", "mnist", "cifar10"])
def test_prefer_path_to_builtin_name(name):
    Path(name).mkdir()
    with pytest.raises(UserError, match=f"{name}:test"):
        open_spec(name)
    save_image(f"{name}/1.png")
    assert open_spec(name).ids == ["1.png"]
    assert len(open_spec("samples:test").ids) == 8


def test_read_builtin_dataset_from_cache_or_report_download_failure(monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no network")

    for module in ("cifar", "mnist"):
        monkeypatch.setattr(
            f"torchvision.datasets.{module}.download_and_extract_archive", raise_network_error
        )
    raw_directory = Path(".home/MNIST/raw")
    raw_directory.mkdir(parents=True)
    for split, count in (("train", 3), ("t10k", 2)):
        for name, header, size in (
            ("images-idx3", [2051, count, 28, 28], 784),
            ("labels-idx1", [2049, count], 1),
        ):
            (raw_directory / f"{split}-{name}-ubyte").write_bytes(
                np.array(header, ">i4").tobytes() + bytes([7] * count * size)
            )
    assert open_spec("mnist").columns["label"] == ["7", "7"]
    assert open_spec("MNIST:train").items[2].shape == (28, 28, 1)
    for name in ("cifar10", "cifar100"):
        with pytest.raises(UserError, match=r"no network.*\.npz or \.parquet"):
            open_spec(name)
