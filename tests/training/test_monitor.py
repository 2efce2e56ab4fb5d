from pathlib import Path

import mode_fixtures
import pytest
import torch
from helpers import create_silent_trainer
from model_fixtures import WrappedModel, build_small_cnn, make_labelled_images
from pytorch_lightning import LightningModule
from run_fixtures import ExactAttack, KnownSizeModel, make_indexed_images
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sparsegan.training import RobustnessMonitor
from sparsegan.utils.errors import ConfigError, DataError
from sparsegan.utils.weights import hash_weights


class UserModule(LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def run_validation(network, images, monitor, batch_size=2):
    loader = DataLoader(TensorDataset(images, torch.zeros(len(images)).long()), batch_size)
    return create_silent_trainer(callbacks=monitor).validate(
        UserModule(network), loader, verbose=False
    )[0]


def test_logged_robust_accuracy_matches_known_sizes():
    monitor = RobustnessMonitor(at=[1, 3], attack=ExactAttack())
    metrics = run_validation(KnownSizeModel([0, 1, 2, 4]), make_indexed_images(4) / 255, monitor)
    assert metrics == {
        "clean_accuracy": 0.75,
        "robust_accuracy_at/1": 0.5,
        "robust_accuracy_at/3": 0.25,
    }


def test_normalized_images_require_mean_and_std():
    network = WrappedModel(KnownSizeModel([0, 1, 2, 4]), preprocess=lambda x: x * 0.25 + 0.5)
    images = (make_indexed_images(4) / 255 - 0.5) / 0.25
    with pytest.raises(DataError, match=r"mean=.*std="):
        run_validation(network, images, RobustnessMonitor())
    monitor = RobustnessMonitor(at=1, attack=ExactAttack(), mean=[0.5], std=[0.25])
    assert run_validation(network, images, monitor) == {
        "clean_accuracy": 0.75,
        "robust_accuracy_at/1": 0.5,
    }


def test_sample_is_independent_of_order_and_batch_size():
    network, images = KnownSizeModel(list(range(12))), make_indexed_images(12) / 255
    first, second = (
        run_validation(network, x, RobustnessMonitor(range(1, 12), 5, ExactAttack()), batch_size)
        for x, batch_size in ((images, 5), (images.flip(0), 2))
    )
    assert first == second
    assert {round(5 * value, 4) for value in first.values()} <= set(range(6))


@pytest.mark.parametrize("has_validation", [True, False])
def test_monitor_does_not_affect_training(has_validation):
    images, labels = make_labelled_images(build_small_cnn(), 8)
    loader, final_states = DataLoader(TensorDataset(images / 255, labels), 4, shuffle=True), []
    for callbacks in ([], [RobustnessMonitor(at=2, images=4)]):
        torch.manual_seed(0)
        module = UserModule(build_small_cnn().train())
        trainer = create_silent_trainer(max_epochs=2, callbacks=callbacks)
        trainer.fit(module, loader, loader if has_validation else None)
        final_states.append(
            (hash_weights(module), torch.rand(1).item(), module.network[1].training)
        )
    assert final_states[0] == final_states[1]
    assert 0 <= trainer.callback_metrics["robust_accuracy_at/2"] < 1
    assert not list(Path().iterdir())


class PreprocessingModule(UserModule):
    """Its steps apply `preprocess`, and call the module that `get_callee` returns."""

    def __init__(self, network, preprocess, get_callee):
        super().__init__(network)
        self.preprocess, self.get_callee = preprocess, get_callee

    def validation_step(self, batch):
        return self.get_callee(self)(self.preprocess(batch[0]))

    def training_step(self, batch):
        return F.cross_entropy(self.validation_step(batch), batch[1])


def normalize(images):
    return (images - 0.5) / 0.25


@pytest.mark.parametrize(
    "get_callee",
    [lambda x: x, lambda x: x.forward, lambda x: x.network],
    ids=["call", "forward", "submodule"],
)
def test_preprocessing_in_the_step_must_be_passed(get_callee):
    network = WrappedModel(KnownSizeModel([0, 1, 2, 4]), preprocess=lambda x: x * 0.25 + 0.5)
    module = PreprocessingModule(network, normalize, get_callee)
    loader = DataLoader(TensorDataset(make_indexed_images(4) / 255, torch.zeros(4).long()), 2)
    for options in ({}, {"mean": [0.5], "std": [0.25]}):
        with pytest.raises(ConfigError, match="preprocess="):
            create_silent_trainer(callbacks=RobustnessMonitor(**options)).validate(module, loader)
    monitor = RobustnessMonitor(1, attack=ExactAttack(), preprocess=normalize)
    (metrics,) = create_silent_trainer(callbacks=monitor).validate(module, loader, verbose=False)
    assert metrics == {"clean_accuracy": 0.75, "robust_accuracy_at/1": 0.5}
    assert not any(child._forward_pre_hooks for child in module.modules())


def test_training_step_may_augment_but_not_normalize():
    images, labels = make_labelled_images(build_small_cnn(), 4)

    def fit_module(preprocess):
        trainer = create_silent_trainer(
            max_epochs=1, callbacks=RobustnessMonitor(1, attack=ExactAttack())
        )
        module = PreprocessingModule(build_small_cnn(), preprocess, lambda x: x)
        trainer.fit(module, DataLoader(TensorDataset(images / 255, labels), 4))
        return trainer.callback_metrics

    assert "clean_accuracy" in fit_module(lambda x: x.flip(3) + 0.02 * torch.randn_like(x))
    with pytest.raises(ConfigError, match="preprocess="):
        fit_module(normalize)


@pytest.mark.parametrize("has_validation", [True, False])
def test_monitor_leaves_no_stale_cache(has_validation):
    images, labels = make_labelled_images(build_small_cnn(), 4)
    loader = DataLoader(TensorDataset(images / 255, labels), 4)
    network = mode_fixtures.LazyCacheModel()
    trainer = create_silent_trainer(
        max_epochs=2, callbacks=RobustnessMonitor(1, attack=ExactAttack())
    )
    trainer.fit(UserModule(network), loader, loader if has_validation else None)
    assert "clean_accuracy" in trainer.callback_metrics
    assert network.cache == {}
