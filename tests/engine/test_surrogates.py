"""Surrogate gradients through operations that mask or distort the true gradient."""

import pytest
import torch
import torchscript
import torchvision
from model_fixtures import (
    WrappedModel,
    build_small_cnn,
    make_images,
    make_labelled_images,
    make_linear_problem,
    open_problem,
)
from torch import nn
from torch.nn import functional as F

from benchmarks.zoo.preprocessing import PREPROCESSORS
from sparsegan import attacks as A
from sparsegan.engine import Flag, diagnose_gradients
from sparsegan.engine.fast_paths.torchscript import create_interpreted_model
from sparsegan.engine.surrogates.bpda import PreprocessingApproximation, fit_approximation


class ReversedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def copy_through_numpy(x):
    return torch.from_numpy(x.detach().numpy().copy())


def compute_clean_gradient(model, images):
    with open_problem(model, images, smoothing=1) as problem:
        return problem.gradient.flatten(1)


def compute_gradient_similarity(model):
    """Return the minimum cosine between the gradients of `model` and of the small CNN."""
    images = make_images(4)
    return F.cosine_similarity(
        *(compute_clean_gradient(m, images) for m in (model, build_small_cnn()))
    ).min()


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x: (x * 255).round() / 255,
        lambda x: (x * 255 + 0.5).to(torch.uint8) / 255,
        lambda x: (torch.arange(256) / 255)[(x * 255).round().long()],
        lambda x: torch.div(x * 255 + 0.5, 1, rounding_mode="floor") / 255,
        copy_through_numpy,
        lambda x: torch.tensor(x.numpy()),
        lambda x: x + 0.01 * torch.sin(255 * torch.pi * x),
        lambda x: x + (x - x).sqrt(),
        ReversedGradient.apply,
    ],
    ids=["round", "cast", "lookup", "div", "detach", "numpy", "ripple", "nan", "reversed"],
)
def test_identity_preprocessing_does_not_change_the_gradient(preprocess):
    assert (
        compute_gradient_similarity(WrappedModel(build_small_cnn(), preprocess=preprocess)) > 0.99
    )


@pytest.mark.parametrize(
    "operation",
    [
        lambda y: (y * 2**12).round() / 2**12,
        lambda y: torch.fake_quantize_per_tensor_affine(y, 2**-12, 0, -(2**20), 2**20),
        lambda y: (y * 2**12).int() / 2**12,
        copy_through_numpy,
        lambda y: y.square().sqrt(),
    ],
    ids=["round", "fake-quantise", "cast", "numpy", "nan"],
)
def test_a_non_differentiable_operation_between_layers(operation):
    model = build_small_cnn()
    model.insert(4, WrappedModel(nn.Identity(), operation))
    assert compute_gradient_similarity(model) > 0.9


@pytest.mark.parametrize(
    "call",
    [lambda net, x: torch.no_grad()(net)(x), lambda net, x: torch.compile(net, backend="eager")(x)],
    ids=["no_grad", "compiled"],
)
def test_no_grad_and_compile_do_not_change_the_gradient(call):
    net = build_small_cnn().requires_grad_(False)
    assert compute_gradient_similarity(lambda x: call(net, x)) > 0.999


@pytest.mark.parametrize(
    "convert",
    [
        torchscript.script,
        lambda net: torchscript.trace(net, torch.rand(2, 3, 12, 12)),
        lambda net: torchscript.freeze(torchscript.script(net)),
    ],
    ids=["script", "trace", "freeze"],
)
def test_torchscript_is_smoothed_too(convert):
    assert compute_gradient_similarity(WrappedModel(convert(build_small_cnn()))) > 0.999


def test_the_interpreter_matches_torchscript():
    script = torchscript.script(torchvision.models.shufflenet_v2_x0_5().eval())
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(create_interpreted_model(script)(images), script(images))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_quantised_network_is_fooled():
    quantization = torch.ao.quantization
    model = quantization.QuantWrapper(build_small_cnn()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(model, inplace=True)(make_images(16) / 255)
    quantization.convert(model, inplace=True)
    assert A.GreedySwap(budget=200)(model, *make_labelled_images(model, 3)).success.all()


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        ("uint8", PreprocessingApproximation()),
        ("threshold", PreprocessingApproximation()),
        ("numpy", PreprocessingApproximation()),
        ("pillow-median", PreprocessingApproximation(filter="median")),
        ("erosion", PreprocessingApproximation(filter="minimum")),
        ("blur", PreprocessingApproximation(filter="box")),
        ("scipy-blur", PreprocessingApproximation(filter="gaussian")),
        ("jpeg", PreprocessingApproximation(filter="chroma")),
        ("nearest", PreprocessingApproximation(geometry="nearest")),
        ("pillow-resize", PreprocessingApproximation()),
    ],
)
def test_the_approximation_matches_the_preprocessing(preprocess, expected):
    images = make_images(4, (3, 16, 16)) / 255
    assert fit_approximation(images, PREPROCESSORS[preprocess](images))[0] == expected


def test_an_ensemble_with_one_member_outside_torch():
    first, second = build_small_cnn(), build_small_cnn(seed=2)
    images, blur = make_images(4), PREPROCESSORS["blur"]
    torch_gradient, detached_gradient = (
        compute_clean_gradient(
            lambda x, copy=copy: 0.1 * first(x) + second(blur(copy(x).flip(1))), images
        )
        for copy in (torch.clone, lambda x: torch.tensor(x.tolist()))
    )
    assert F.cosine_similarity(torch_gradient, detached_gradient).min() > 0.95


def test_an_inaccurate_approximation_is_rejected():
    """The preprocessing is near the identity, but the model depends on the residual."""
    linear, image = make_linear_problem(min_pixels=4)

    class UnmixingModel(nn.Module):
        def forward(self, x):
            mixed = F.conv2d(x + 0.3 * x.flip(3), torch.eye(3).view(3, 3, 1, 1))
            return linear((mixed - 0.3 * mixed.flip(3)) / 0.91)

    with open_problem(UnmixingModel(), image, smoothing=1) as problem:
        weights = linear[1].weight[0]
        assert F.cosine_similarity(problem.gradient.flatten(), weights, 0) > 0.9
    assert A.GreedySwap()(UnmixingModel(), image, [0]).pixels == 4


def test_a_reversed_gradient_falls_back_to_queries():
    model, image = make_linear_problem(min_pixels=4)
    result = A.GreedySwap()(WrappedModel(model, ReversedGradient.apply), image, [0])
    assert result.pixels == 4
    assert result.flags[Flag.GRADIENT_FREE]


def test_a_contrast_stretch_is_not_reported_as_robust():
    model, image = make_linear_problem(min_pixels=4)
    image = image.where(image < 100, 0)
    stretched = WrappedModel(model, preprocess=lambda x: (2 * x - 0.2).clamp(0, 1))
    label = stretched(image / 255).argmax(1)
    stretched.model[1].bias.data[label] += 8
    truncated = A.GreedyFool(steps=2)(stretched, image, label)
    assert (truncated.success, truncated.error) == (False, True)
    assert A.GreedySwap()(stretched, image, label).success


def test_probabilities_with_an_exact_zero():
    model, image = make_linear_problem(min_pixels=4)
    padded = WrappedModel(model, lambda z: F.pad(z.softmax(1), (0, 1)))
    torch.testing.assert_close(
        A.GreedySwap(kappa=2)(padded, image, [0]).images,
        A.GreedySwap(kappa=2)(model, image, [0]).images,
    )


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        (lambda x: x, "usable"),
        (torch.round, "zero"),
        (copy_through_numpy, "zero"),
        (lambda x: x + (x - x).sqrt(), "not finite"),
        (lambda x: torch.tensor(x.numpy()), "unavailable"),
    ],
)
def test_diagnose_gradients_classifies_the_true_gradient(preprocess, expected):
    model = WrappedModel(build_small_cnn(), preprocess=preprocess)
    assert diagnose_gradients(model, *make_labelled_images(model))[0] == expected
