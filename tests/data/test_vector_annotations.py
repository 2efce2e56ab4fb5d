"""Tags, regression targets and image pairs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from data_fixtures import make_noise, save_image

from sparsegan.config import Layout, Task
from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.data.annotations import collate_annotations, load_annotations
from sparsegan.data.classes import build_class_mapping
from sparsegan.data.user_dataset import read_dataset
from sparsegan.utils.errors import UserError

NAMES = ["cat", "dog", "sea lion"]
TAGS = [[1, 0, 1], [0, 1, 0]]


@pytest.fixture(autouse=True)
def save_images(isolate_working_directory):
    save_image("images/a.png", (1, 1, 1))
    save_image("images/b.png", (2, 2, 2))


def load(task, data, count=3, names=None, path=None, size=None, **layout):
    if isinstance(data, str):
        source = open_source(data, Layout(**layout), "test", task, path)
    else:
        source = read_dataset(data, task=task)[0]
    images = ImageSet(source, range(len(source.ids)), Preprocess(size))
    annotations = load_annotations(task, images, path, build_class_mapping(source, count, names))
    return annotations and collate_annotations([annotations[i] for i in range(len(images))])


def write_table(text):
    Path("table.csv").write_text(text)
    return "table.csv"


@pytest.mark.parametrize(
    ("text", "label_column"),
    [
        ("file,cat,dog,sea lion\na.png,1,0,1\nb.png,0,1,0", None),
        ("File;DOG;Sea_Lion;Cat\n\nA.PNG;no;TRUE;1,0\n;;;\nb.png;x;;0", "dog,sea_lion,cat"),
        ("a.png,1,0,1\nb.png,0,1,0", None),
        ("file,labels\na.png,sea lion|Cat\nb.png,dog", None),
        ("file,tags\na.png,cat sea_lion\nb.png,dog", "tags"),
        ('file,labels\na.png,"[1, 0, 1]"\nb.png,"[0, 1, 0]"', None),
        ('file,labels\na.png,"[0, 2]"\nb.png,[1]', None),
    ],
)
def test_read_tag_variants(text, label_column):
    tags = load(Task.MULTI_LABEL, write_table(text), names=NAMES, label_column=label_column)
    assert tags.tolist() == TAGS


@pytest.mark.parametrize(
    "text",
    [
        "file,x,y\na.png,1.5,-2\nb.png,0.25,1e3",
        "file;y;note;x\na.png;-2;;1,5\nb.png;1000;ok;0,25",
    ],
)
def test_read_regression_variants(text):
    targets = load(Task.REGRESSION, write_table(text), 2, label_column="x,y")
    assert targets.tolist() == [[1.5, -2], [0.25, 1000]]


def test_read_vectors_from_arrays_and_datasets():
    images = make_noise(2, 4, 4, 3)
    np.savez("tags.npz", x=images, y=np.array(TAGS, bool))
    np.savez("ages.npz", x=images, y=[0.5, -1])
    assert load(Task.MULTI_LABEL, "tags.npz", names=NAMES).tolist() == TAGS
    assert load(Task.REGRESSION, "ages.npz", 1).tolist() == [[0.5], [-1]]
    assert load(Task.MULTI_LABEL, list(zip(images, TAGS, strict=True))).tolist() == TAGS
    assert load(Task.REGRESSION, [(images[0], 0.5)], 1).tolist() == [[0.5]]
    assert load(Task.MULTI_LABEL, "images") is None
    with pytest.raises(UserError, match="expected 3 values of 0 or 1"):
        load(Task.MULTI_LABEL, [(images[0], 2)])


@pytest.mark.parametrize(
    ("task", "text", "count", "message"),
    [
        (Task.MULTI_LABEL, "file,label\na.png,1\nb.png,0", 3, "3 outputs, but there are 1"),
        (Task.MULTI_LABEL, "file,label\na.png,2", 1, "label of a.png: expected 0 or 1, got '2'"),
        (Task.MULTI_LABEL, "file,cat,dog,ox\na.png,1,0,1", 3, "'ox' matches none"),
        (Task.REGRESSION, "file,label\na.png,1\nb.png,", 1, "label of b.png: expected a number"),
        (Task.REGRESSION, "file;label\na.png;1,234", 1, "decimal or a thousands separator"),
        (Task.REGRESSION, "file,age,mass\na.png,31,70", 1, "--label_column"),
        (Task.CLASSIFICATION, "file,cat,dog\na.png,1,1", 2, "--criterion MultiLabelError"),
    ],
)
def test_reject_invalid_columns(task, text, count, message):
    with pytest.raises(UserError, match=message):
        load(task, write_table(text), count, NAMES[:count])


@pytest.mark.parametrize(
    "text",
    [
        "file,pair\na.png,b.png\nb.png,other/c.png",
        "Target;Same;Image\n\nother\\C.png;0;b.png\nimages/b.png;1;images/A.PNG",
        "a.png\tb.png\nb.png\tother/c.png",
    ],
)
def test_read_pair_variants(text):
    save_image("other/c.png", (3, 3, 3), (8, 8))
    pairs = load(Task.EMBEDDING, "images", path=write_table(text), size=(4, 4))
    assert (pairs.dtype, pairs.shape) == (torch.uint8, (2, 3, 4, 4))
    assert pairs[:, 0, 0, 0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,pair\na.png,b.png", r"no pairs for b\.png"),
        ("file,pair\na.png,b.png\na.png,a.png\nb.png,a.png", r"2 pairs for a\.png"),
        ("file,pair\na.png,b.png\nb.png,d.png", r"'d\.png', which matches no files"),
        ("file,pair\na.png,b.png\nb.png,other/c.png", "Pass --size"),
        ("file,label\na.png,cat\nb.png,dog", "two columns of images"),
    ],
)
def test_reject_invalid_pairs(text, message):
    save_image("other/c.png", size=(8, 8))
    with pytest.raises(UserError, match=message):
        load(Task.EMBEDDING, "images", path=write_table(text))


def test_read_pairs_from_dataset():
    first, second = torch.from_numpy(make_noise(2, 3, 4, 5))
    assert load(Task.EMBEDDING, [(first / 255, second / 255)]).equal(second[None])
    assert "not paired images" in read_dataset([(first, 1)], task=Task.EMBEDDING)[0].warnings[0]
