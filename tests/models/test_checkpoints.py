"""Loading weights from the checkpoints of training scripts."""

import argparse
import collections
import datetime
from pathlib import Path

import model_fixtures
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import SMALL_CNN_SPEC
from torch import nn

from sparsegan.config import ModelOptions
from sparsegan.models import load_model
from sparsegan.utils.errors import AmbiguousInputError, ModelSetupError, UserError
from sparsegan.utils.weights import hash_weights

STATE, OTHER_STATE = (
    model_fixtures.build_perturbed_cnn().state_dict(),
    model_fixtures.build_small_cnn().state_dict(),
)


def add_prefix(prefix, state=STATE):
    return {prefix + name: value for name, value in state.items()}


def load_and_hash(checkpoint, spec=SMALL_CNN_SPEC, **options):
    torch.save(checkpoint, "w.pt")
    return hash_weights(load_model(spec, ModelOptions(weights="w.pt", **options)).net)


def make_training_state():
    optimizer = torch.optim.SGD(model_fixtures.build_small_cnn().parameters(), 0.1)
    return {
        "args": argparse.Namespace(data=Path("data"), lr=0.1),
        "best": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.arange(3)]),
        "recent": collections.deque([1, 2]),
        "when": datetime.datetime(2024, 1, 1),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "rng": np.random.RandomState(0).get_state(),
        "loss": nn.CrossEntropyLoss(),
    }


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"state_dict": add_prefix("model.module."), "epoch": 3},
        {"weights_best": add_prefix("_orig_mod."), **make_training_state()},
        {"state": {"net": STATE}, "copy": STATE},
        {"state_dict": {**add_prefix("model."), "criterion.weight": torch.ones(4)}},
        {"teacher": model_fixtures.build_small_cnn(9).state_dict(), "student": STATE},
        [STATE, 3],
    ],
)
def test_load_checkpoint_layouts(checkpoint):
    assert (
        load_and_hash(checkpoint)
        == load_and_hash(checkpoint, "model_fixtures:build_small_cnn")
        == hash_weights(model_fixtures.build_perturbed_cnn())
    )


def test_load_weights_into_wrapped_model():
    assert load_and_hash(STATE, nn.DataParallel(model_fixtures.build_small_cnn())) == hash_weights(
        model_fixtures.build_perturbed_cnn()
    )
    assert load_and_hash(
        STATE, model_fixtures.WrappedModel(model_fixtures.build_small_cnn())
    ) == hash_weights(model_fixtures.build_perturbed_cnn())


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model": OTHER_STATE, "ema": STATE},
        {"state_dict": {**add_prefix("model.", OTHER_STATE), **add_prefix("ema.module.")}},
        {**OTHER_STATE, **add_prefix("ema.")},
    ],
)
def test_select_network_with_weights_key(checkpoint):
    with pytest.raises(AmbiguousInputError, match=r"ema.*--weights_key") as error:
        load_and_hash(checkpoint)
    digests = [
        load_and_hash(checkpoint, weights_key=key) for key in (error.value.choices[0], "ema")
    ]
    assert digests == [
        hash_weights(model_fixtures.build_small_cnn()),
        hash_weights(model_fixtures.build_perturbed_cnn()),
    ]


class FileCreatingPayload:
    def __reduce__(self):
        return open, ("executed", "w")


def test_do_not_execute_pickled_code():
    assert load_and_hash({"model": STATE, "extra": FileCreatingPayload()}) == hash_weights(
        model_fixtures.build_perturbed_cnn()
    )
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("checkpoint", "pattern"),
    [
        (model_fixtures.build_small_cnn(), "state_dict"),
        (
            model_fixtures.build_small_cnn(9).state_dict(),
            r"9.weight is \(9, 72\), not \(4, 72\).*\)\.$",
        ),
        ({**STATE, "12.weight": torch.ones(1)}, "unexpected 12.weight"),
        ({"fc.weight": torch.ones(1)}, "keys 0.weight.*got fc.weight"),
    ],
)
def test_reject_mismatched_checkpoints(checkpoint, pattern):
    with pytest.raises(ModelSetupError, match=pattern):
        load_and_hash(checkpoint)


@pytest.mark.parametrize("byte_count", [0, 10, 900])
def test_reject_truncated_checkpoint(byte_count):
    torch.save(STATE, "w.pt")
    Path("w.pt").write_bytes(Path("w.pt").read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"w\.pt"):
        load_model(SMALL_CNN_SPEC, ModelOptions(weights="w.pt"))


class KeywordArgumentModule(pl.LightningModule):
    def __init__(self, class_count, directory=None, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.model = model_fixtures.build_small_cnn(class_count)

    def forward(self, images):
        return self.model(images)


class NamespaceArgumentModule(pl.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.save_hyperparameters(args)
        self.model = model_fixtures.build_small_cnn(args.class_count)


def save_checkpoint(module):
    nn.init.normal_(module.model[-1].weight)
    trainer = pl.Trainer(logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.strategy.connect(module)
    trainer.save_checkpoint("best.ckpt", weights_only=True)
    return ModelOptions(weights="best.ckpt")


@pytest.mark.parametrize(
    "build_module",
    [
        lambda: KeywordArgumentModule(np.int64(7), Path("data")),
        lambda: NamespaceArgumentModule(argparse.Namespace(class_count=7)),
    ],
)
def test_construct_lightning_module_from_hyperparameters(build_module):
    options = save_checkpoint(module := build_module())
    assert hash_weights(
        load_model(f"{__file__}:{type(module).__name__}", options).net
    ) == hash_weights(module)


def test_reject_object_hyperparameters():
    options = save_checkpoint(KeywordArgumentModule(7, lr=datetime.date(2024, 1, 1)))
    with pytest.raises(ModelSetupError, match=r"date.*--model"):
        load_model(f"{__file__}:KeywordArgumentModule", options)
