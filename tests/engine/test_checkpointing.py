"""Models with activation checkpoints."""

import pytest
import torch
from model_fixtures import WrappedModel, build_small_cnn, make_labelled_images, open_problem
from torch.utils.checkpoint import checkpoint

from sparsegan import attacks as A
from sparsegan.engine import diagnose_gradients

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")


class Square(torch.autograd.Function):
    """Saves a tensor without passing through a function mode."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def add_checkpoints(network, use_reentrant):
    """The first ends between a convolution and the batch norm that would be folded into it."""

    def run_segments(x):
        x = checkpoint(network.model[0], network.input_transform(x), use_reentrant=use_reentrant)
        return network.model[4:](checkpoint(network.model[1:4], x, use_reentrant=use_reentrant))

    model = WrappedModel(torch.nn.Identity(), run_segments)
    model.network = network
    return model


def compute_gradient(model, images, **options):
    with open_problem(model, images, **options) as problem:
        return problem.evaluate(torch.arange(len(images)), problem.clean, True).gradient


@pytest.fixture
def network():
    model = build_small_cnn()
    model[3] = WrappedModel(model[3], Square.apply)
    return WrappedModel(model)


@pytest.mark.parametrize(("use_reentrant", "smoothing"), [(False, 0), (False, 1), (True, 0)])
def test_checkpoints_do_not_change_the_gradient(network, use_reentrant, smoothing):
    images, _ = make_labelled_images(network)
    actual = compute_gradient(add_checkpoints(network, use_reentrant), images, smoothing=smoothing)
    expected = compute_gradient(network, images, smoothing=smoothing)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("use_reentrant", "fallbacks"), [(False, set()), (True, {"prepared_weights", "surrogate"})]
)
def test_only_reentrant_checkpoints_fall_back(network, use_reentrant, fallbacks):
    model, batch = add_checkpoints(network, use_reentrant), make_labelled_images(network)
    result = A.GreedySwap(budget=40)(model, *batch)
    assert result.success.all()
    assert {fallback.component for fallback in result.execution.fallbacks} == fallbacks
    assert diagnose_gradients(model, *batch)[0] == "usable"
    assert A.ATOA().compute_heat_map(model, *batch)[1].std() > 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_checkpoints_outside_the_model_still_recompute_during_an_attack(network):
    calls, x = [], torch.ones(2, requires_grad=True)
    with open_problem(network, make_labelled_images(network)[0]), torch.enable_grad():
        checkpoint(lambda y: calls.append(1) or y.exp(), x, use_reentrant=False).sum().backward()
    assert len(calls) == 2
