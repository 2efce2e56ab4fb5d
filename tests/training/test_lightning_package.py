"""The modules, DataModules and callbacks run under the Trainers of both Lightning packages."""

import pickle

import lightning
import pytest
import pytorch_lightning
import torch
from model_fixtures import build_small_cnn, make_labelled_images
from torch.utils.data import DataLoader, TensorDataset

from sparsegan.attacks import GreedySwap
from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.evaluation import AttackModule
from sparsegan.evaluation.datamodule import AttackDataModule
from sparsegan.evaluation.writer import RunWriter
from sparsegan.training import (
    AdversarialTraining,
    DistortionGAN,
    ImageClassifier,
    RobustnessMonitor,
)
from sparsegan.training.datamodule import TrainingDataModule

PACKAGES = pytorch_lightning, lightning
MODULE_FACTORIES = {
    "gan": lambda: DistortionGAN(8, width=1),
    "classifier": lambda: ImageClassifier(width=0.02, size=12, num_classes=4),
    "adversarial": lambda: AdversarialTraining(build_small_cnn(), 2, check_budget=10),
}


def create_trainer(package, **options):
    flags = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return package.Trainer(**dict.fromkeys(flags, False) | options, accelerator="cpu")


def create_loader():
    return DataLoader(TensorDataset(*make_labelled_images(build_small_cnn(), 4)), 2)


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_both_trainers_produce_equal_weights_and_metrics(name):
    results = []
    for package in PACKAGES:
        torch.manual_seed(0)
        module = MODULE_FACTORIES[name]()
        monitor = RobustnessMonitor(1, attack=GreedySwap(budget=10)) if name != "gan" else None
        trainer = create_trainer(package, max_epochs=1, gradient_clip_val=1, callbacks=monitor)
        trainer.fit(module, create_loader())
        assert ("robust_accuracy_at/1" in trainer.callback_metrics) == bool(monitor)
        metrics = dict(trainer.callback_metrics)
        metrics |= trainer.test(module, create_loader(), verbose=False)[0]
        results.append((module.state_dict(), metrics))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("packages", [PACKAGES, PACKAGES[::-1]])
def test_checkpoint_resumes_under_the_other_trainer(packages, data):
    module = MODULE_FACTORIES["gan"]()
    images = ImageSet(open_source(str(data)), range(12), Preprocess())
    data_module = TrainingDataModule(images, 8, 2, 0)
    for max_steps, package, checkpoint in zip((1, 2), packages, (None, "a.ckpt"), strict=True):
        trainer = create_trainer(package, max_steps=max_steps, limit_val_batches=0)
        trainer.fit(module, data_module, ckpt_path=checkpoint)
        trainer.save_checkpoint("a.ckpt")
    assert torch.load("a.ckpt")["global_step"] == 2
    loaded = DistortionGAN.load_from_checkpoint("a.ckpt")
    copied = pickle.loads(pickle.dumps(loaded))
    torch.testing.assert_close(copied.state_dict(), module.state_dict(), atol=0, rtol=0)


def test_attack_module_produces_equal_results_under_both_trainers():
    module, results = AttackModule(build_small_cnn(), GreedySwap(budget=20)), []
    for package in PACKAGES:
        trainer = create_trainer(package)
        images = [result.images for result in trainer.predict(module, create_loader())]
        results.append((images, trainer.test(module, create_loader(), verbose=False)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_attack_data_module_and_writer_subclass_both_packages():
    RobustnessMonitor()  # instantiating any class adds the bases to all
    for package in (pytorch_lightning, lightning.pytorch):
        assert issubclass(AttackDataModule, package.LightningDataModule)
        assert issubclass(RunWriter, package.callbacks.BasePredictionWriter)
