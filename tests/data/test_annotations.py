"""Boxes and label maps: their formats, their classes, and how they follow the image."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from sparsegan.config import Layout, Task
from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.data.annotations import collate_annotations, load_annotations
from sparsegan.data.classes import build_class_mapping
from sparsegan.data.geometry import compute_geometry
from sparsegan.data.user_dataset import read_dataset
from sparsegan.models.transforms import decompose_transform
from sparsegan.utils.errors import UserError

WIDTH, HEIGHT = 80, 40
BOX = [24, 8, 48, 20]
YOLO_LINE = "1 0.45 0.35 0.3 0.3"
NAMES = ["cat", "dog"]


def make_label_map():
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    labels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 1
    return labels


def save_image(name, array=None, orientation=1):
    """Save `array`, which by default is white inside `BOX`."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image, exif = Image.fromarray(255 * make_label_map() if array is None else array), Image.Exif()
    exif[0x0112] = orientation
    image.save(name, exif=exif)


def write_text(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())


def write_coco(file="a.png", size=(WIDTH, HEIGHT), **changes):
    content = {
        "images": [{"id": 7, "file_name": file, "width": size[0], "height": size[1]}],
        "annotations": [
            {"image_id": "7", "category_id": 18, "bbox": [24, 8, 24, 12]},
            {"image_id": 7, "category_id": 17, "bbox": [0, 0, 9, 9], "iscrowd": 1},
        ],
        "categories": [{"id": 18, "name": "Dog"}, {"id": 17, "name": "cat"}],
    }
    write_text("coco.json", json.dumps(content | changes))
    return "coco.json"


def load(task, path, preprocess=None, count=2, names=None, offset=None, data="images", **options):
    if isinstance(data, str):
        source = open_source(data, Layout(), "test", task, path)
    else:
        source = read_dataset(data, task=task)[0]
    images = ImageSet(source, range(len(source.ids)), preprocess or Preprocess())
    classes = build_class_mapping(source, count, names, options.pop("classes", None), offset)
    return load_annotations(task, images, path, classes, **options)


def build_preprocess(*steps):
    return Preprocess(transform=decompose_transform(v2.Compose(steps), "test"))


def assert_box_covers_white_pixels(annotations):
    expected = masks_to_boxes(annotations.images[0][1][:1] > 127) + torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(annotations[0]["boxes"], expected, atol=0.5, rtol=0)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_follow_exif_rotation_resize_and_crop(orientation, suffix):
    save_image(f"images/a.{suffix}", orientation=orientation)
    save_image("labels/a.png", make_label_map())
    write_text("labels/a.txt", YOLO_LINE)
    options = {"preprocess": Preprocess((10, 10), 1.0, "nearest"), "orientation": "stored"}
    assert_box_covers_white_pixels(load(Task.DETECTION, "labels", **options))
    assert_box_covers_white_pixels(load(Task.DETECTION, write_coco(), **options))
    options["preprocess"] = Preprocess((60, 60), 1.0, "nearest")
    maps = load(Task.SEGMENTATION, "labels", **options)
    assert maps[0].equal(maps.images[0][1][0].long() // 255)


def test_infer_orientation_only_from_sizes():
    save_image("images/a.png", orientation=6)
    assert_box_covers_white_pixels(load(Task.DETECTION, write_coco()))
    assert load(Task.DETECTION, write_coco(size=(40, 80)))[0]["boxes"].tolist() == [[24, 8, 40, 20]]
    save_image("labels/a.png", make_label_map(), orientation=6)
    maps = load(Task.SEGMENTATION, "labels")
    assert maps[0].equal(maps.images[0][1][0].long() // 255)
    write_text("labels/a.txt", YOLO_LINE)
    with pytest.raises(UserError, match="--annotation_orientation"):
        load(Task.DETECTION, "labels")
    assert load(Task.DETECTION, "labels", orientation="displayed")[0]["boxes"].tolist() == [
        [12, 16, 24, 40]
    ]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([v2.Resize(256), v2.CenterCrop(224)], (-58, 283, -16, 240)),
        ([v2.Resize(800, max_size=1333)], (0, 1066, 0, 800)),
        ([v2.Resize((48, 64)), v2.Pad([0, 8], fill=114)], (0, 64, 8, 56)),
        ([v2.Resize((30, 50)), v2.RandomHorizontalFlip(1)], (50, 0, 0, 30)),
    ],
)
def test_measure_geometry_of_transform(steps, expected):
    geometry = compute_geometry(build_preprocess(*steps), 480, 640)
    assert (geometry.x.start, geometry.x.end, geometry.y.start, geometry.y.end) == expected


@pytest.mark.parametrize("size", [(17, 23), (100, 700), (255, 255), (333, 500)])
def test_measure_resize_without_offset(size):
    assert compute_geometry(build_preprocess(v2.Resize(200)), *size).is_resize_only


def test_follow_letterbox_and_reject_rotation():
    save_image("images/a.png")
    save_image("labels/a.png", make_label_map())
    letterbox = build_preprocess(v2.Resize((20, 40)), v2.Pad([0, 10]), v2.RandomHorizontalFlip(1))
    assert_box_covers_white_pixels(load(Task.DETECTION, write_coco(), letterbox))
    labels = load(Task.SEGMENTATION, "labels", letterbox)[0]
    assert labels[10:30].equal(torch.from_numpy(make_label_map()[1::2, 1::2]).flip(1).long())
    assert (labels[:10] == 255).all()
    with pytest.raises(UserError, match="cannot follow the transform"):
        load(Task.DETECTION, "coco.json", build_preprocess(v2.RandomRotation((20, 20))))


def test_drop_objects_outside_crop_and_pad_batch():
    save_image("images/a.png")
    save_image("images/b.png")
    write_text("labels/a.txt", f"0 0.1 0.5 0.1 0.1\n{YOLO_LINE}")
    annotations = pickle.loads(pickle.dumps(load(Task.DETECTION, "labels", Preprocess((40, 40)))))
    batch = collate_annotations([annotations[0], annotations[1]])
    assert batch["labels"].tolist() == [[1], [-1]]
    assert batch["boxes"].tolist() == [[[4, 8, 28, 20]], [[0, 0, 0, 0]]]
    assert collate_annotations([annotations[1]])["boxes"].shape == (1, 1, 4)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/A.TXT", f"\ufeff\r\n{YOLO_LINE} \r\n\r\n"),
        ("labels/a.png.txt", "1.0\t0.45\t0.35\t3e-1\t.3"),
        ("labels/a.txt", "1,0.45,0.35,0.3,0.3\n,,,,"),
        ("labels/a.txt", "1, 0.45, 0.35, 0.3, 0.3"),
        ("labels/a.txt", "1;0,45;0,35;0,3;0,3"),
    ],
)
def test_read_yolo_variants_like_coco(name, text):
    save_image("images/a.png")
    write_text(name, text)
    annotations = load(Task.DETECTION, "labels", data=".")
    assert annotations[0]["boxes"].tolist() == [BOX]
    assert annotations.images.source.warnings == []
    coco = load(Task.DETECTION, write_coco("C:\\data\\A.jpg"))
    assert annotations.compute_digest() == coco.compute_digest()


def test_read_box_lists():
    save_image("images/a.png")
    entry = {"file": "a.png", "boxes": [BOX], "labels": [1]}
    write_text("images/labels.json", json.dumps({"classes": NAMES, "images": [entry]}))
    annotations = load(Task.DETECTION, "images/labels.json", names=NAMES[::-1])
    assert {key: x.tolist() for key, x in annotations[0].items()} == {"boxes": [BOX], "labels": [0]}
    assert annotations.images.source.warnings == []


def test_map_categories_to_model_classes():
    save_image("images/a.png")
    write_text("labels/a.txt", YOLO_LINE)

    def get_label(path, **options):
        return load(Task.DETECTION, path, **options)[0]["labels"].item()

    assert get_label(write_coco(), count=3, names=["dog", "N/A", "cat"]) == 0
    assert get_label("coco.json", count=91, offset=0) == 18
    assert get_label("coco.json", count=80, classes="coco") == 16
    assert load(Task.DETECTION, "coco.json").class_names == ["cat", "Dog"]
    with pytest.raises(UserError, match=r"names 2 categories.*--classes.*--label_offset"):
        get_label("coco.json", count=91)
    with pytest.raises(UserError, match="'Dog' matches none"):
        get_label("coco.json", names=["cat", "wolf"])
    with pytest.raises(UserError, match=r"classes\.txt"):
        get_label("labels", count=91, classes="coco")
    write_text("data.yaml", "train: images\nnames:\n  0: cat\n  1: dog\n")
    assert get_label("labels", count=91, classes="coco") == 18


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "1 36 14 24 12", r"line 1: expected fractions"),
        ("a.txt", f"\n{YOLO_LINE} 0.9", r"line 2: .* got 6 values"),
        ("a.txt", "dog 0.5 0.5 0.1 0.1", "as numbers"),
        ("a.txt", "0 nan 0.5 0.1 0.1", "expected fractions"),
        ("a.txt", "2 0.5 0.5 0.1 0.1", r"labels in \[0, 1\]"),
        ("other.txt", YOLO_LINE, "no text file named after an image"),
    ],
)
def test_reject_invalid_yolo_files(name, text, message):
    save_image("images/a.png")
    write_text(f"labels/{name}", text)
    with pytest.raises(UserError, match=message):
        load(Task.DETECTION, "labels")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"file": "b.png"}, r"no annotations for a\.png"),
        ({"size": (160, 80)}, r"at the size \(160, 80\)"),
        ({"images": None}, "no list `images`"),
        ({"annotations": [{"image_id": 8}]}, "image_id 8"),
        ({"annotations": [{"image_id": 7, "category_id": 17}]}, "invalid field.*bbox"),
        ({"annotations": [{"image_id": 7, "category_id": 1, "bbox": BOX}]}, "category 1,"),
        ({"annotations": [{"image_id": 7, "category_id": 17, "bbox": [9, 9, -2, 2]}]}, "negative"),
        ({"annotations": [{"image_id": 7, "category_id": 17, "bbox": [0.2] * 4}]}, "in pixels"),
    ],
)
def test_reject_invalid_coco_files(changes, message):
    save_image("images/a.png")
    with pytest.raises(UserError, match=message):
        load(Task.DETECTION, write_coco(**changes))


def test_skip_unreadable_image():
    save_image("images/a.png")
    write_text("images/b.png", "truncated")
    write_text("images/a.txt", YOLO_LINE)
    assert load(Task.DETECTION, "images")[0]["boxes"].tolist() == [BOX]


def make_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a.png", lambda x: make_palette_image(x, [0, 0, 0, 128, 0, 0])),
        ("a.png", lambda x: make_palette_image(1 - x, [1, 1, 1, 0, 0, 0])),
        ("A_mask.PNG", lambda x: Image.fromarray(x).convert("RGB")),
        ("a.tif", lambda x: Image.fromarray(x.astype(np.uint16))),
        ("a.png", lambda x: Image.fromarray(x > 0)),
        ("a.png", lambda x: Image.fromarray(255 * x)),
    ],
)
def test_read_label_map_variants(name, convert):
    save_image("data/images/a.png")
    Path("data/masks").mkdir()
    convert(make_label_map()).save(f"data/masks/{name}")
    maps = load(Task.SEGMENTATION, "data/masks", data="data")
    assert len(maps) == 1
    assert maps[0].equal(torch.from_numpy(make_label_map()).long())


def test_ignore_and_shift_label_values():
    save_image("images/a.png")
    save_image("labels/a.png", 3 * make_label_map())
    with pytest.raises(UserError, match="value 3, but the model has 3 classes"):
        load(Task.SEGMENTATION, "labels", count=3)
    assert load(Task.SEGMENTATION, "labels", ignore_index=3)[0].unique().tolist() == [0, 255]
    assert load(Task.SEGMENTATION, "labels", count=3, offset=-1)[0].unique().tolist() == [2, 255]


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("a.png", Image.new("RGB", (WIDTH, HEIGHT), "red"), "has colors"),
        ("a.jpg", Image.new("L", (WIDTH, HEIGHT)), "JPEG"),
        ("a.png", Image.new("L", (8, 4)), r"at the size \(8, 4\)"),
        ("b.png", Image.new("L", (WIDTH, HEIGHT)), r"no label maps for a\.png"),
    ],
)
def test_reject_invalid_label_maps(name, image, message):
    save_image("images/a.png")
    Path("labels").mkdir()
    image.save(f"labels/{name}")
    with pytest.raises(UserError, match=message):
        load(Task.SEGMENTATION, "labels")


def test_read_dataset_annotations():
    labels = Image.fromarray(make_label_map())
    image, preprocess = ImageOps.autocontrast(labels), Preprocess((20, 20), 1.0, "nearest")
    boxes = tv_tensors.BoundingBoxes([[24, 8, 24, 12]], format="XYWH", canvas_size=(HEIGHT, WIDTH))
    for item in (
        (image, {"boxes": boxes, "labels": torch.tensor([1])}),
        {"image": image, "boxes": [BOX], "labels": [1]},
    ):
        assert_box_covers_white_pixels(load(Task.DETECTION, None, preprocess, data=[item]))
    for item in ((image, labels), {"image": image, "mask": make_label_map()[None]}):
        maps = load(Task.SEGMENTATION, None, preprocess, data=[item])
        assert maps[0].equal(maps.images[0][1][0].long() // 255)
    for task, message in ((Task.DETECTION, "a dict of `boxes`"), (Task.SEGMENTATION, "label map")):
        with pytest.raises(UserError, match=f"Item 0 of the dataset: expected .*{message}"):
            load(task, None, data=[(image, 1)])
