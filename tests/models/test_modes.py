"""Temporary switches between training and evaluation mode."""

from copy import deepcopy

import mode_fixtures
import model_fixtures
import pytest
import torch
from torch import nn
from torch.ao import quantization

from sparsegan.attacks import GreedySwap
from sparsegan.models import Classifier
from sparsegan.models.modes import set_evaluation_mode

IMAGES = model_fixtures.make_images(4) / 255


def list_modes(model):
    return [module.training for module in model.modules()]


def assert_state_equal(model, expected_state):
    torch.testing.assert_close(model.state_dict(), expected_state, atol=0, rtol=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "build_model",
    [
        mode_fixtures.build_adapter_model,
        mode_fixtures.LazyCacheModel,
        mode_fixtures.EagerCacheModel,
    ],
)
def test_outputs_match_eval_and_state_is_restored_after_an_exception(build_model, training):
    model = Classifier(build_model().train(training))
    state, modes = deepcopy(model.state_dict()), list_modes(model)
    expected = deepcopy(model).eval()(IMAGES)
    with pytest.raises(KeyError), set_evaluation_mode(model):
        assert model(IMAGES).equal(expected)
        raise KeyError
    assert list_modes(model) == modes
    assert_state_equal(model, state)


def test_mixed_modes_and_the_cache_are_restored():
    model = mode_fixtures.LazyCacheModel()
    model.network = mode_fixtures.build_adapter_model()
    modes, state = list_modes(model), deepcopy(model.state_dict())
    with set_evaluation_mode(model):
        model(IMAGES)
    assert (list_modes(model), model.cache, model.network[-1].is_merged) == (modes, {}, True)
    assert_state_equal(model, state)


def test_train_method_that_is_a_training_loop_is_not_called():
    class Estimator(nn.Linear):
        def train(self, epoch_count=10):
            raise AssertionError("the training loop ran")

    with set_evaluation_mode(model := Estimator(2, 2)):
        assert not model.training
    assert model.training


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return x


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("observer_type", ["quantization_aware", "calibration", "custom"])
def test_attack_leaves_observers_unchanged(observer_type):
    model = nn.Sequential(quantization.QuantStub(), *model_fixtures.build_small_cnn()).train()
    if observer_type == "quantization_aware":
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        model = quantization.prepare_qat(model)
    elif observer_type == "calibration":
        model.qconfig = quantization.default_qconfig
        model = quantization.prepare(model)
    else:
        model[0] = RunningMean()
    labels = model.eval()(IMAGES).argmax(1)
    state = deepcopy(model.state_dict())
    assert GreedySwap(budget=20)(model, IMAGES, labels).success.any()
    assert_state_equal(model, state)
