"""The adapters against reference implementations, with published weights and real images."""

import importlib

import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from sparsegan.config import ModelOptions, Task
from sparsegan.data import ImageSet, open_source
from sparsegan.data.annotations import load_annotations
from sparsegan.data.classes import build_class_mapping
from sparsegan.models import load_model
from sparsegan.models.conversion import has_conversion
from sparsegan.utils.errors import UserError

pytestmark = [pytest.mark.real_data, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def data_directory(real_data_directory):
    return real_data_directory / "data"


def load_last_images(model, directory, annotations, class_count, count=1, **options):
    """Return the last `count` images as floats, their annotations, and the last image's path."""
    source = open_source(str(directory), task=model.task, annotations=str(annotations))
    images = ImageSet(source, range(len(source.ids))[-count:], model.preprocess)
    classes = build_class_mapping(source, class_count, model.class_names)
    batch = torch.stack([images[index][1] for index in range(count)]) / 255
    return (
        batch,
        load_annotations(model.task, images, annotations, classes, **options),
        source.items[-1],
    )


def assert_best_detection_is_annotated(detections, objects):
    best = detections["scores"].argmax()
    boxes = objects["boxes"][objects["labels"] == detections["labels"][best]]
    assert box_iou(detections["boxes"][best][None], boxes).max() > 0.5


@torch.no_grad()
def test_match_detr_postprocessing(data_directory):
    import transformers

    name, coco = "facebook/detr-resnet-50", data_directory / "coco"
    model = load_model(f"hf:{name}", task=Task.DETECTION)
    images, objects, path = load_last_images(model, coco, coco / "labels.json", 91)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    output = model.net.network(**processor(Image.open(path), return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0.5, [(800, 800)])
    outputs = model(images)
    scores, labels = outputs["scores"][0].max(1)
    assert labels[scores > 0.5].equal(expected["labels"])
    torch.testing.assert_close(scores[scores > 0.5], expected["scores"], atol=1e-3, rtol=0)
    torch.testing.assert_close(
        outputs["boxes"][0, scores > 0.5], expected["boxes"], atol=0.1, rtol=0
    )
    assert_best_detection_is_annotated(model.detect(images)[0], objects[0])


def test_match_fastestdet_decoding(data_directory):
    coco = data_directory / "coco"
    model = load_model(str(data_directory / "weights/coco_fastestdet.onnx"), task=Task.DETECTION)
    images, objects, _ = load_last_images(model, coco, coco / "labels.json", 80, count=3)
    outputs, expected = model(images), importlib.import_module("tasks").Detector()(images)
    assert (model.layout, model.bgr, has_conversion(model)) == ("fastestdet", True, True)
    torch.testing.assert_close(outputs["scores"], expected["scores"], atol=1e-3, rtol=0)
    torch.testing.assert_close(outputs["boxes"], expected["boxes"], atol=0.05, rtol=0)
    assert_best_detection_is_annotated(model.detect(images)[0], objects[0])


def test_segment_camvid_with_espnet(data_directory):
    camvid = data_directory / "camvid"
    model = load_model(str(data_directory / "weights/camvid_espnet.onnx"), task=Task.SEGMENTATION)
    images, maps, _ = load_last_images(model, camvid, camvid / "labels", 12, ignore_index=11)
    logits, expected = model(images), importlib.import_module("tasks").Segmenter()(images)
    assert has_conversion(model)
    torch.testing.assert_close(logits, expected, atol=1e-2, rtol=0)
    assert (logits[0].argmax(0) == maps[0])[maps[0] != 255].float().mean() > 0.7


@torch.no_grad()
def test_match_dinov2_embeddings(data_directory):
    import transformers

    name, path = "facebook/dinov2-small", max((data_directory / "photos/images").iterdir())
    model = load_model(f"hf:{name}", ModelOptions(), Task.EMBEDDING)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(
        Image.open(path), return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output
    actual = model(model.preprocess(path)[None] / 255)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    with pytest.raises(UserError, match="--criterion EmbeddingDistance"):
        load_model(f"hf:{name}")
