"""Outputs that are not class scores are rejected by name, and classifiers are accepted."""

import pytest
import torch
import torchscript
from model_fixtures import WrappedModel, build_small_cnn, make_labelled_images
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from sparsegan.attacks import GreedySwap
from sparsegan.config import AttackSettings
from sparsegan.evaluation.preflight import run_preflight
from sparsegan.evaluation.task_loading import load_task
from sparsegan.utils.errors import ConfigError, ModelSetupError

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES, LABELS = make_labelled_images(build_small_cnn(10), 24)
PROJECTION = torch.randn(10, 128, generator=torch.Generator().manual_seed(0))


def load_and_check(model, *tensors, **options):
    dataset = TensorDataset(*tensors or [IMAGES])
    task = load_task(AttackSettings(**options), torch.device("cpu"), model, dataset)
    return run_preflight(task, GreedySwap())


def create_model(head, model_format="eager", class_count=10):
    model = WrappedModel(build_small_cnn(class_count), head).eval()
    if model_format == "onnx":
        torch.onnx.export(model, (IMAGES[:2] / 255,), "model.onnx", dynamo=False)
        return "model.onnx"
    if model_format == "torchscript":
        return torchscript.trace(model, IMAGES[:2] / 255)

    def call_opaque_model(images):
        with torch._C.DisableTorchFunction():  # hides the operators, as a remote model does
            return model(images).detach().numpy()

    return call_opaque_model if model_format == "numpy" else model


@pytest.mark.parametrize("model_format", ["eager", "onnx", "torchscript"])
@pytest.mark.parametrize(
    ("head", "message"),
    [
        (F.normalize, "embedding.*unit length"),
        (lambda z: (z / 9).sigmoid(), "multi-label"),
        (lambda z: z.softmax(1).topk(2).values, r"top-k list \(k=2\)"),
        (lambda z: tuple(z.topk(5, sorted=False)), r"top-k list \(k=5\)"),
        (lambda z: tuple(z.softmax(1).max(1)), r"top-k list \(k=1\)"),
    ],
)
def test_reject_non_score_outputs_in_each_format(head, message, model_format):
    with pytest.raises(ModelSetupError, match=f"{message}.*--assume_scores"):
        load_and_check(create_model(head, model_format))


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda z: 30 * F.normalize(z), "every row has the length 30"),
        (lambda z: z @ PROJECTION, "128 is a common feature width"),
        (lambda z: (z @ PROJECTION[:, :48]).relu(), "48 is a common feature width"),
        (lambda z: 1 / (1 + (-5 * z).exp()), "multi-label"),
        (lambda z: (z > 0).float(), "multi-label"),
        (lambda z: z.sort(1).values, "top-k"),
    ],
)
def test_reject_non_score_outputs_by_values_alone(head, message):
    with pytest.raises(ModelSetupError, match=message):
        load_and_check(create_model(head, "numpy"))


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda z: {"image_embeds": z @ PROJECTION[:, :20]}, "named image_embeds"),
        (lambda z: F.normalize(z @ PROJECTION), "embedding"),
        (lambda z: z.sigmoid(), "multi-label"),
        (lambda z: z.topk(10).values, "top-k"),
    ],
)
def test_reject_non_score_outputs_despite_labels(head, message):
    with pytest.raises(ModelSetupError, match=message):
        load_and_check(create_model(head), IMAGES, LABELS)


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z.softmax(1),
        lambda z: (z @ PROJECTION).log_softmax(1),
        lambda z: 100 * (z @ PROJECTION).softmax(1),
        lambda z: z.softmax(1)[:, :6],
        lambda z: 0.25 + 0.1 * z.tanh(),
        lambda z: F.one_hot(z.argmax(1), 128).float(),
        lambda z: 2 * F.one_hot(z.argmax(1), 10).float() - 1,
        lambda z: (z, z.argsort(1)),
        lambda z: (z[:, 0].sigmoid(), (z[:, 0] > 0).long()),
        lambda z: z.amax(1),
        lambda z: 1e-3 * z - torch.arange(10),
    ],
)
def test_accept_class_scores(head):
    assert load_and_check(create_model(head))["images"] == len(IMAGES)


@pytest.mark.parametrize(
    "head", [F.normalize, lambda z: (z - z.topk(2).values.mean(1, True)).sigmoid()]
)
def test_accept_unusual_scores_that_labels_confirm(head):
    assert load_and_check(create_model(head), IMAGES, LABELS)["accuracy"] == 1


def test_accept_scores_that_are_sorted_because_images_share_a_class():
    class OrdinalModel(nn.Module):
        def forward(self, images):
            return -(images.mean((1, 2, 3))[:, None] - torch.linspace(0, 1, 5)).abs()

    assert load_and_check(OrdinalModel(), IMAGES // 10)["classes"] == 5
    images, labels = make_labelled_images(build_small_cnn(2), 24)
    assert load_and_check(build_small_cnn(2), images[labels == 0])["classes"] == 2


def test_name_short_opaque_top_k_list_as_possible_cause():
    model = create_model(lambda z: z.topk(3).values, "numpy")
    with pytest.raises(ConfigError, match=r"same class.*top-k"):
        load_and_check(model, IMAGES, 1 + LABELS % 2)


def test_override_rejection_with_assume_scores():
    model = create_model(torch.sigmoid)
    assert load_and_check(model, IMAGES, LABELS, assume_scores=True)["accuracy"] == 1
