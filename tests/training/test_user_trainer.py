"""DistortionGAN and ImageClassifier under a user's Trainer and DataLoaders."""

import pandas as pd
import pytest
import torch
from helpers import create_silent_trainer
from model_fixtures import make_images
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional import accuracy

from sparsegan.distortion import load_distortion
from sparsegan.models import load_model
from sparsegan.training import DistortionGAN, ImageClassifier
from sparsegan.utils.errors import DataError, UserError
from sparsegan.utils.weights import hash_weights

LABELS = torch.arange(16) % 2
IMAGES = make_images(16) // 2 + 90 * LABELS.view(-1, 1, 1, 1).byte()
MODULE_FACTORIES = {
    "gan": lambda: DistortionGAN(width=4, lr=0.01),
    "classifier": lambda: ImageClassifier(width=0.05, size=12, num_classes=2, lr=0.01),
}
parametrize_modules = pytest.mark.parametrize("name", MODULE_FACTORIES)


def create_loader(images=IMAGES, labels=LABELS):
    return DataLoader(TensorDataset(images, labels), 4)


def fit_module(name, loader, seed=0, **options):
    torch.manual_seed(seed)
    module = MODULE_FACTORIES[name]()
    create_silent_trainer(**{"max_epochs": 1, **options}).fit(module, loader)
    return module


class LearningRateRecorder(Callback):
    def __init__(self):
        self.factors = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.factors.append(optimizer.param_groups[0]["lr"] / 0.01)


@parametrize_modules
def test_module_logs_metrics_and_loads_from_checkpoint(name):
    module, metric = MODULE_FACTORIES[name](), {"gan": "spread", "classifier": "accuracy"}[name]
    checkpoint = ModelCheckpoint(
        "checkpoints", monitor=f"held_out/{metric}", mode="max", save_last=True
    )
    options = {"enable_checkpointing": True, "callbacks": checkpoint, "logger": CSVLogger("logs")}
    trainer = create_silent_trainer(max_epochs=2, log_every_n_steps=2, **options)
    trainer.fit(module, create_loader(), create_loader())
    trainer.save_checkpoint("end.ckpt")
    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    assert logged[f"loss/{module.kind}"].count() == 4
    assert logged[f"epoch_loss/{module.kind}"].count() == 2
    expected = module.eval().compute_metrics((IMAGES, LABELS))[metric]
    assert logged[f"held_out/{metric}"].dropna().iloc[-1] == pytest.approx(expected, rel=1e-3)
    assert checkpoint.best_model_score == pytest.approx(logged[f"held_out/{metric}"].max())
    loaded = type(module).load_from_checkpoint("end.ckpt").eval()
    assert loaded.hparams == module.hparams
    assert loaded(IMAGES).equal(module(IMAGES / 255))
    network = (load_distortion if name == "gan" else load_model)("end.ckpt")
    torch.testing.assert_close(network(IMAGES / 255), module(IMAGES))
    torch.testing.assert_close(torch.cat(trainer.predict(module, create_loader())), module(IMAGES))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("gan", {"max_epochs": 2}, [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ("gan", {"max_epochs": 2, "accumulate_grad_batches": 2}, [1, 1, 1, 0.5]),
        ("classifier", {"max_epochs": 1}, [1, 0.9375, 0.625, 0.3125]),
        (
            "classifier",
            {"max_epochs": 9, "max_steps": 10},
            [0.5, 1, *(n / 8 for n in range(8, 0, -1))],
        ),
    ],
)
def test_schedule_spans_estimated_step_count(name, options, expected):
    fit_module(name, create_loader(), callbacks=(recorder := LearningRateRecorder()), **options)
    assert recorder.factors == pytest.approx(expected)


@parametrize_modules
def test_learning_rate_is_constant_for_unknown_step_count(name):
    fit_module(name, iter(list(create_loader())), callbacks=(recorder := LearningRateRecorder()))
    assert recorder.factors == [1] * 4


@parametrize_modules
def test_weights_depend_on_seed_but_not_on_image_dtype(name):
    first, second = (
        hash_weights(fit_module(name, create_loader(x))) for x in (IMAGES, IMAGES / 255)
    )
    assert first == second != hash_weights(fit_module(name, create_loader(), seed=1))


@parametrize_modules
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_greyscale_non_square_images_train_in_any_precision(name, precision):
    images = make_images(16, (1, 9, 14)) / 255
    module = fit_module(name, create_loader(images), precision=precision, gradient_clip_val=1)
    torch.manual_seed(0)
    initial = MODULE_FACTORIES[name]().to(module.dtype)
    pairs = list(zip(module.parameters(), initial.parameters(), strict=True))
    assert all(after.isfinite().all() for after, _ in pairs)
    assert not any(after.equal(before) for after, before in pairs if after.ndim == 4)


@parametrize_modules
def test_each_batch_has_distinct_seed(name):
    batch_seeds = []

    class SeedRecorder(Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            batch_seeds.append(pl_module.create_generator(batch_idx).initial_seed())

    for seed in (0, 1):
        fit_module(name, create_loader(), seed, callbacks=SeedRecorder(), accumulate_grad_batches=2)
    assert len(set(batch_seeds)) == 8


def test_classifier_fits_separable_data():
    module = fit_module("classifier", create_loader(), max_epochs=15)
    (metrics,) = create_silent_trainer().test(module, create_loader(), verbose=False)
    assert metrics["test/accuracy"] == 1


@pytest.mark.parametrize(
    ("name", "loader", "error_type", "pattern"),
    [
        ("gan", create_loader(torch.full((16, 3, 8, 8), -2.0)), UserError, r"\[-2, -2\]"),
        ("gan", create_loader(IMAGES[:, :2]), DataError, "channels, got 2"),
        ("classifier", create_loader(IMAGES.permute(0, 2, 3, 1)), UserError, r"4\D+12\D+12\D+3"),
        ("classifier", create_loader(labels=LABELS + 1), DataError, r"num_classes=2.*\[1, 2\]"),
        ("classifier", DataLoader(IMAGES, 4), DataError, "labels.*Tensor"),
    ],
)
def test_invalid_batches_raise(name, loader, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        fit_module(name, loader)


def test_classifier_metrics_match_torchmetrics():
    module = fit_module("classifier", create_loader()).eval()
    logits, labels = module(IMAGES), LABELS.roll(1).where(torch.arange(16) < 5, LABELS)
    expected = {
        "accuracy": accuracy(logits, labels, "multiclass", num_classes=2).item(),
        "loss": torch.nn.functional.cross_entropy(logits, labels).item(),
    }
    assert module.compute_metrics((IMAGES, labels)) == pytest.approx(expected)
    with pytest.raises(DataError, match="num_classes=2"):
        module.compute_metrics((IMAGES, LABELS + 1))
