"""The adapters of detectors, segmenters, embedders, taggers and regressors."""

import model_fixtures
import onnx
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

from sparsegan.config import ModelOptions, Task
from sparsegan.models import load_model
from sparsegan.models.conversion import has_conversion
from sparsegan.models.outputs import extract_scores
from sparsegan.utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = model_fixtures.make_images(2, (3, 32, 64)) / 255


@pytest.fixture(autouse=True)
def seed_weights():
    torch.manual_seed(0)


def load(model, task, **options):
    return load_model(model, ModelOptions(**options), task).eval()


def export_model(net, **metadata):
    torch.onnx.export(net.eval(), (IMAGES[:1],), "model.onnx", dynamo=False)
    model = onnx.load("model.onnx")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "model.onnx")
    return "model.onnx"


def assert_differentiable(function):
    images = IMAGES.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(images).square().sum(), images)
    assert gradient.isfinite().all()
    assert gradient.flatten(1).any(1).all()


def assert_detections_among_anchors(model, images=IMAGES):
    """Each image's best detection must be the best anchor's score, class and box."""
    outputs = model(images)
    for index, detections in enumerate(model.detect(images)):
        best = detections["scores"].argmax()
        scores = outputs["scores"][index]
        torch.testing.assert_close(detections["scores"][best], scores.max())
        is_same = scores[:, detections["labels"][best]].isclose(scores.max())
        distances = (outputs["boxes"][index, is_same] - detections["boxes"][best]).abs().amax(1)
        assert distances.min() < 1e-3


def build_torchvision_detector(kind):
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.Tanh())
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    sizes = {"min_size": 48, "max_size": 80}
    if kind == "SSD":
        backbone.out_channels = [32]
        return detection.ssd.SSD(
            backbone, detection.anchor_utils.DefaultBoxGenerator([[2]]), (48, 48), 3
        )
    if kind != "FasterRCNN":
        return getattr(detection, kind)(
            backbone, 3, **sizes, anchor_generator=anchors, score_thresh=0
        )
    return detection.FasterRCNN(
        backbone,
        **sizes,
        rpn_anchor_generator=anchors,
        rpn_post_nms_top_n_test=100,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(128, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
    )


@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet", "FCOS", "SSD"])
def test_match_torchvision_postprocessing(kind):
    net = build_torchvision_detector(kind).eval()
    model = load(net, Task.DETECTION)
    assert model(IMAGES)["scores"].shape[::2] == (2, 3)
    torch.testing.assert_close(model.detect(IMAGES), net(IMAGES))
    assert_detections_among_anchors(model)
    assert_differentiable(lambda images: model(images)["scores"])
    with pytest.raises(UserError, match="--criterion ObjectVanishing"):
        load_model(net)


def test_accept_final_detections():
    net = nn.Sequential(build_torchvision_detector("SSD")).eval()
    with pytest.raises(UserError, match="--num_classes"):
        load(net, Task.DETECTION)(IMAGES)
    model = load(net, Task.DETECTION, num_classes=3)
    assert model.detect(IMAGES)[0]["scores"].equal(net(IMAGES)[0]["scores"])
    assert_differentiable(lambda images: model(images)["scores"])


class TinyYolo(nn.Module):
    """Has YOLO's three strides and two classes. Its boxes are centers and sizes in pixels."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.width = layout, 7 if layout == "yolov5" else 6
        channels = 21 if layout == "yolov5" else 6
        self.heads = nn.ModuleList(nn.Conv2d(3, channels, x, x) for x in (8, 16, 32))

    def forward(self, images):
        levels = [head(images).view(len(images), self.width, -1) for head in self.heads]
        boxes, scores = torch.cat(levels, 2).sigmoid().split([4, self.width - 4], 1)
        columns = torch.cat([32 * boxes, scores], 1)
        return columns if self.layout == "yolov8" else columns.transpose(1, 2)


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
def test_infer_yolo_layout_of_onnx_file(layout):
    net = TinyYolo(layout)
    model = load(export_model(net, names="{0: 'cat', 1: 'dog'}"), Task.DETECTION)
    outputs, rows = model(IMAGES), net(IMAGES) if layout == "yolov5" else net(IMAGES).mT
    assert (model.layout, model.class_names, model.preprocess.crop) == (
        layout,
        ["cat", "dog"],
        None,
    )
    objectness = rows[..., 4:5] if layout == "yolov5" else 1
    torch.testing.assert_close(outputs["scores"], objectness * rows[..., -2:])
    torch.testing.assert_close(outputs["boxes"][..., 2:], rows[..., :2] + rows[..., 2:4] / 2)
    assert len(model.detect(IMAGES)[0]["scores"]) < rows.shape[1] / 2
    assert_detections_among_anchors(model)
    assert has_conversion(model)
    assert_differentiable(lambda images: model(images)["scores"])


def test_require_layout_of_ambiguous_tensor():
    net = TinyYolo("transposed")
    with pytest.raises(UserError, match=r"N x 42 x 6\. Pass --detector_layout"):
        load(net, Task.DETECTION)(IMAGES)
    assert load(net, Task.DETECTION, detector_layout="yolov5")(IMAGES)["scores"].shape == (2, 42, 1)
    with pytest.raises(UserError, match="must be probabilities"):
        load(net, Task.DETECTION, detector_layout="yolov8")(IMAGES)
    with pytest.raises(UserError, match="Check --detector_layout"):
        load(net, Task.DETECTION, detector_layout="fastestdet")(IMAGES)
    with pytest.raises(UserError, match="format of the boxes"):
        load(lambda x: net(x).split([4, 2], 2), Task.DETECTION)(IMAGES)


def test_decode_end_to_end_rows():
    rows = torch.tensor([[[1, 2, 9, 9, 0.5, 2], [1, 2, 9, 8, 0.75, 2]]])
    model = load(lambda _: rows, Task.DETECTION, detector_layout="end2end", num_classes=3)
    assert model(IMAGES[:1])["scores"][0, :2].tolist() == [[0, 0, 0.75], [0, 0, 0.5]]
    assert model.detect(IMAGES[:1])[0]["boxes"].tolist() == [[1, 2, 9, 8], [1, 2, 9, 9]]


@pytest.mark.parametrize("bgr", [None, False])
def test_infer_fastestdet_layout_and_channel_order(bgr):
    convolution = nn.Conv2d(3, 7, 16, 16)

    def run_network(images):
        cells = convolution(images)
        return torch.cat([cells[:, :1].sigmoid(), 0 * cells[:, 1:5], cells[:, 5:].softmax(1)], 1)

    outputs = load(run_network, Task.DETECTION, bgr=bgr)(IMAGES)
    cells = run_network(IMAGES.flip(1) if bgr is None else IMAGES)[:, :, 1, 2]
    torch.testing.assert_close(outputs["scores"][:, 6], cells[:, :1] ** 0.6 * cells[:, 5:] ** 0.4)
    assert outputs["boxes"][0, 6].tolist() == [16, 8, 48, 24]


class OwnDetector(nn.Module):
    def forward(self, images):
        boxes = torch.tensor([2.0, 4, 8, 12]).expand(len(images), 1, 4)
        return {"boxes": boxes, "scores": images.mean((2, 3))[:, None]}

    def detect(self, images):
        return [{"boxes": [[2.0, 4, 8, 12]], "scores": [0.25], "labels": [2]}] * len(images)


def test_map_own_boxes_through_inner_resize():
    model = load(OwnDetector(), Task.DETECTION, size=16, resize_inside=True)
    model = load_model(model)  # keeps the adapter
    assert model(IMAGES)["boxes"][0].tolist() == [[8, 8, 32, 24]]
    detections = {key: x.tolist() for key, x in model.detect(IMAGES)[0].items()}
    assert detections == {"boxes": [[8, 8, 32, 24]], "scores": [0.25], "labels": [2]}


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("has_activation", [False, True])
def test_resize_segmentation_logits(channels, has_activation, is_exported):
    convolution = nn.Conv2d(3, channels, 1)
    activation = nn.Sigmoid() if channels == 1 else nn.Softmax(1)
    net = nn.Sequential(convolution, activation if has_activation else nn.AvgPool2d(4))
    model = load(export_model(net) if is_exported else net, Task.SEGMENTATION)
    logits = convolution(IMAGES) if has_activation else net(IMAGES)
    expected = F.pad(F.interpolate(logits, (32, 64), mode="bilinear"), [0] * 4 + [channels == 1, 0])
    torch.testing.assert_close(model(IMAGES).softmax(1), expected.softmax(1))
    assert_differentiable(model)


def test_select_segmentation_output():
    model = load(lambda x: x.permute(0, 2, 3, 1) - 1, Task.SEGMENTATION)
    assert model(IMAGES).equal(IMAGES - 1)
    assert load(lambda x: {"aux": x, "out": -x}, Task.SEGMENTATION)(IMAGES).equal(-IMAGES)
    assert load(lambda x: (x, -x), Task.SEGMENTATION, output=1)(IMAGES).equal(-IMAGES)
    for function, options, message in [
        (lambda x: (x, -x), {}, "--output"),
        (lambda x: x.argmax(1), {}, "as floats"),
        (lambda x: x, {"size": 16, "crop": 0.5, "resize_inside": True}, "must not crop"),
    ]:
        with pytest.raises(UserError, match=message):
            load(function, Task.SEGMENTATION, **options)(IMAGES)


def test_load_torchvision_segmenter_and_detector_weights():
    for name, task in [
        ("lraspp_mobilenet_v3_large", Task.SEGMENTATION),
        ("ssdlite320_mobilenet_v3_large", Task.DETECTION),
    ]:
        state = torchvision.models.get_model(
            name, num_classes=3, weights_backbone=None
        ).state_dict()
        torch.save(state, "weights.pt")
        model = load(f"torchvision:{name}", task, weights="weights.pt", num_classes=3, size=32)
        assert list(model.parameters())[-1].equal(list(state.values())[-1])
        assert (model.task, model.preprocess.crop) == (task, None)
        assert (model.mean is None) == (task == Task.DETECTION)
        with pytest.raises(UserError, match=r"--criterion (ObjectVanishing|SegmentationError)"):
            load_model(f"torchvision:{name}")


@pytest.mark.parametrize("is_exported", [False, True])
def test_invert_sigmoid_only_for_tags(is_exported):
    net = nn.Sequential(nn.Conv2d(3, 2, (32, 64)), nn.Flatten(), nn.Sigmoid())
    spec = export_model(net) if is_exported else net
    torch.testing.assert_close(load(spec, Task.MULTI_LABEL)(IMAGES), net[:2](IMAGES))
    for task in (Task.REGRESSION, Task.EMBEDDING):
        torch.testing.assert_close(load(spec, task)(IMAGES), net(IMAGES))


def test_keep_small_logits_and_restore_squeezed_dimensions():
    convolution = nn.Conv2d(3, 1, (32, 64))
    nn.init.zeros_(convolution.weight)
    nn.init.constant_(convolution.bias, 0.25)
    model = load(lambda x: convolution(x).squeeze(), Task.MULTI_LABEL)
    assert model(IMAGES).tolist() == [[0.25], [0.25]]
    assert model(IMAGES[:1]).tolist() == [[0.25]]


def test_load_timm_network_without_head():
    net = timm.create_model("test_resnet", num_classes=0).eval()
    torch.save(net.state_dict(), "weights.pt")
    model = load("timm:test_resnet", Task.EMBEDDING, weights="weights.pt")
    assert model(IMAGES).equal(net(model.prepare_inputs(IMAGES)))


def test_name_criterion_for_other_outputs():
    with pytest.raises(UserError, match="--criterion ObjectVanishing"):
        extract_scores(OwnDetector()(IMAGES))
    with pytest.raises(UserError, match="--criterion SegmentationError"):
        load(nn.Identity(), Task.EMBEDDING)(IMAGES)
