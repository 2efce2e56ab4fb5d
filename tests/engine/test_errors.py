"""Only the model's exceptions are a ModelError, and no fallback is silent."""

import pytest
import torch
from model_fixtures import WrappedModel, build_small_cnn, make_labelled_images

import sparsegan
from sparsegan import attacks as A
from sparsegan.engine.fast_paths import prepared_weights
from sparsegan.engine.surrogates import backward_rules
from sparsegan.utils.errors import ModelSetupError, UserError

ATTACK = A.GreedySwap(budget=20)


@pytest.mark.parametrize(
    ("preprocess", "cause"),
    [(lambda x: 1 / 0, ZeroDivisionError), (lambda x: x @ x[0, 0, :5], RuntimeError)],
)
def test_a_model_exception_is_a_model_error(preprocess, cause):
    with pytest.raises(sparsegan.ModelError, match=r"test_errors\.py") as caught:
        ATTACK(
            WrappedModel(build_small_cnn(), preprocess=preprocess),
            *make_labelled_images(build_small_cnn()),
        )
    assert isinstance(caught.value.__cause__, cause)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (backward_rules, "compute_smoothed_derivative"),
        (backward_rules, "smooth_max_pool"),
        (prepared_weights, "bind_norm_arguments"),
    ],
)
def test_an_engine_exception_propagates(module, name, monkeypatch):
    monkeypatch.setattr(module, name, lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="must match") as caught:
        ATTACK(build_small_cnn(), *make_labelled_images(build_small_cnn()))
    assert not isinstance(caught.value, UserError)


def test_a_surrogate_without_a_gradient_is_reported(monkeypatch):
    expected = ATTACK(build_small_cnn(), *make_labelled_images(build_small_cnn())).execution
    assert (expected.precisions, expected.surrogates) == (
        {"float32"},
        {"smoothed+straight_through"},
    )
    assert not expected.fallbacks
    monkeypatch.setattr(backward_rules, "compute_smoothed_derivative", lambda *_: torch.zeros(()))
    actual = ATTACK(build_small_cnn(), *make_labelled_images(build_small_cnn())).execution
    assert actual.surrogates == {"true_gradient"}
    assert {fallback.component for fallback in actual.fallbacks} == {"surrogate"}


def test_a_rejected_precision_is_reported():
    model = WrappedModel(build_small_cnn(), postprocess=lambda z: z + 0 * z.detach().numpy().sum())
    model.model.insert(
        3, WrappedModel(torch.nn.Identity(), lambda y: y + 0 * y.detach().numpy().sum())
    )
    report = A.GreedyFool(precision="bfloat16")(
        model, *make_labelled_images(build_small_cnn())
    ).execution
    assert report.precisions == {"float32"}
    assert "BFloat16" in dict(report.fallbacks)["bfloat16"]


def test_inference_mode_weights_are_rejected_without_side_effects():
    model = build_small_cnn()
    images, labels = make_labelled_images(model)
    with torch.inference_mode():
        model[0].weight = torch.nn.Parameter(0.9 * model[0].weight)
    with pytest.raises(ModelSetupError, match="inference_mode=False"):
        ATTACK(model, images, labels)
    assert all(parameter.requires_grad for parameter in model.parameters())
