"""Loading torch.export, TorchScript and ONNX files."""

import copy

import model_fixtures
import pytest
import torch
import torchscript
from torch import nn

from sparsegan.attacks import ATOA, GreedyFool
from sparsegan.config import ModelOptions
from sparsegan.models import load_model
from sparsegan.models.outputs import extract_scores
from sparsegan.utils.errors import AmbiguousInputError, ModelSetupError

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = model_fixtures.make_images(5) / 255


def compute_scores_and_gradient(model, images=IMAGES):
    """Return the scores, and the input gradient of class 0."""
    images = images.clone().requires_grad_()
    scores = extract_scores(model(images))
    return scores.detach(), torch.autograd.grad(scores[:, 0].sum(), images)[0]


def export_onnx(net, example=IMAGES[:2], batch="n", **options):
    axes = {"dynamic_axes": {"x": {0: batch}}} if batch else {}
    torch.onnx.export(net.eval(), (example,), "m.onnx", input_names=["x"], dynamo=False, **axes)
    return load_model("m.onnx", ModelOptions(**options))


@pytest.mark.parametrize(
    "dynamic_shapes",
    [None, ({0: torch.export.Dim("n")},), ({0: torch.export.Dim("n", max=3)},)],
    ids=["fixed", "dynamic", "bounded"],
)
def test_load_exported_program(dynamic_shapes):
    net = model_fixtures.build_small_cnn()
    images, labels = model_fixtures.make_labelled_images(net, 5)
    torch.export.save(
        torch.export.export(net, (images[:2] / 255,), dynamic_shapes=dynamic_shapes), "m.pt2"
    )
    model = load_model("m.pt2")
    assert model.preprocess.size == (12, 12)
    for attack in (GreedyFool(), ATOA(budget=200, region=0.0)):
        assert attack(model, images, labels).pixels.equal(attack(net, images, labels).pixels)


@pytest.mark.parametrize(
    "script",
    [
        torchscript.script,
        lambda net: torchscript.trace(net, IMAGES),
        lambda net: torchscript.freeze(torchscript.script(net)),
    ],
    ids=["scripted", "traced", "frozen"],
)
def test_load_torchscript(script):
    torchscript.save(script(model_fixtures.build_small_cnn()), "m.pt")
    torch.testing.assert_close(
        *map(compute_scores_and_gradient, (load_model("m.pt"), model_fixtures.build_small_cnn())),
        atol=1e-4,
        rtol=0,
    )


def test_run_dynamically_quantized_model_per_image():
    net = torch.ao.quantization.quantize_dynamic(model_fixtures.build_small_cnn(), {nn.Linear})
    torchscript.save(torchscript.script(net), "m.pt")
    with torch.no_grad():
        expected = torch.cat([net(image[None]) for image in IMAGES])
        for spec in (net, "m.pt"):
            torch.testing.assert_close(extract_scores(load_model(spec)(IMAGES)), expected)


@pytest.mark.parametrize("batch", ["n", None], ids=["any batch", "fixed batch"])
@pytest.mark.parametrize(
    ("wrap_network", "example"),
    [
        (lambda net: net, IMAGES[:2]),
        (
            lambda net: model_fixtures.WrappedModel(net, postprocess=lambda z: z.softmax(1)),
            IMAGES[:2],
        ),
        (
            lambda net: model_fixtures.WrappedModel(
                net, preprocess=lambda x: x.permute(0, 3, 1, 2)
            ),
            IMAGES[:2].permute(0, 2, 3, 1),
        ),
    ],
    ids=["logits", "softmax", "channels last"],
)
def test_load_onnx(wrap_network, example, batch):
    model = export_onnx(wrap_network(model_fixtures.build_small_cnn()), example, batch)
    assert (model.preprocess.size, model.preprocess.channels) == ((12, 12), 3)
    torch.testing.assert_close(
        compute_scores_and_gradient(model),
        compute_scores_and_gradient(model_fixtures.build_small_cnn()),
        atol=1e-4,
        rtol=0,
    )
    assert extract_scores(copy.deepcopy(model)(IMAGES)).equal(compute_scores_and_gradient(model)[0])


def test_load_onnx_with_external_data():
    torch.onnx.export(
        model_fixtures.build_small_cnn(), (IMAGES[:1],), "m.onnx", external_data=True, verbose=False
    )
    torch.testing.assert_close(
        *map(compute_scores_and_gradient, (load_model("m.onnx"), model_fixtures.build_small_cnn())),
        atol=1e-4,
        rtol=0,
    )


def test_differentiate_float16_onnx():
    actual = compute_scores_and_gradient(
        export_onnx(model_fixtures.build_small_cnn().half(), IMAGES[:2].half())
    )
    torch.testing.assert_close(
        actual[0].float(),
        compute_scores_and_gradient(model_fixtures.build_small_cnn())[0],
        atol=0.1,
        rtol=0,
    )
    assert (
        torch.cosine_similarity(
            actual[1].ravel(),
            compute_scores_and_gradient(model_fixtures.build_small_cnn())[1].ravel(),
            0,
        )
        > 0.95
    )


def test_load_onnx_with_uint8_input():
    net = model_fixtures.WrappedModel(
        model_fixtures.build_small_cnn(), preprocess=lambda x: x.float() / 255
    )
    with torch.no_grad():
        scores = extract_scores(export_onnx(net, model_fixtures.make_images(2))(IMAGES))
        torch.testing.assert_close(
            scores, model_fixtures.build_small_cnn()(IMAGES), atol=1e-4, rtol=0
        )


def test_discard_mismatched_conversion(monkeypatch):
    monkeypatch.setattr("onnx2pytorch.ConvertModel", lambda _: model_fixtures.build_perturbed_cnn())
    scores = extract_scores(
        export_onnx(model_fixtures.build_small_cnn())(IMAGES.clone().requires_grad_())
    )
    assert not scores.requires_grad
    torch.testing.assert_close(
        scores, compute_scores_and_gradient(model_fixtures.build_small_cnn())[0], atol=1e-4, rtol=0
    )


def test_select_onnx_output():
    net = model_fixtures.WrappedModel(
        model_fixtures.build_small_cnn(), lambda z: (z[:, :2].exp(), z)
    )
    with pytest.raises(AmbiguousInputError, match="--output"):
        compute_scores_and_gradient(export_onnx(net))
    torch.testing.assert_close(
        *map(
            compute_scores_and_gradient,
            (export_onnx(net, output=1), model_fixtures.build_small_cnn()),
        )
    )


def test_reject_onnx_without_image_input():
    with pytest.raises(ModelSetupError, match=r"\[.n., 4\]"):
        export_onnx(nn.Linear(4, 2), torch.zeros(2, 4))
