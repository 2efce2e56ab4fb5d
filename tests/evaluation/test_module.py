"""AttackModule under a user's own Trainer and DataLoaders."""

from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from helpers import create_silent_trainer
from model_fixtures import build_small_cnn, make_images, make_labelled_images, take_sign_step
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from sparsegan.attacks import External, GreedyFool
from sparsegan.evaluation import AttackModule, Outcomes, RobustnessMetrics
from sparsegan.utils.errors import ConfigError, DataError

IMAGES, LABELS = make_labelled_images(build_small_cnn(), 10)


def run_predict(data, model=None, attack=None, **options):
    module = AttackModule(model or build_small_cnn(), attack or GreedyFool())
    return create_silent_trainer(**options).predict(module, DataLoader(data, 10)), module


@pytest.mark.parametrize(
    "data",
    [
        TensorDataset(IMAGES, LABELS),
        TensorDataset(IMAGES / 255, LABELS),
        IMAGES,
        [{"images": x, "labels": y} for x, y in zip(IMAGES, LABELS, strict=True)],
    ],
)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_predict_matches_direct_attack_call(data, precision):
    (result,), module = run_predict(data, precision=precision)
    assert result.success.all()
    assert result.pixels.equal(GreedyFool()(build_small_cnn(), IMAGES, LABELS).pixels)
    assert ("clean_accuracy" in module.compute_metrics()) == (data is not IMAGES)


def test_batch_supplies_targets_and_masks():
    targets, masks = torch.full((10,), 2), torch.zeros(10, 12, 12)
    masks[:, 6:] = 1
    (result,), module = run_predict(TensorDataset(IMAGES, LABELS, targets, masks))
    assert result.success.any()
    assert (result.logits.argmax(1)[result.success] == 2).all()
    assert result.images[:, :, :6].equal(IMAGES[:, :, :6])
    assert module.compute_metrics()["attacked"] == (LABELS != 2).sum() < 10


def test_model_mode_and_gradients_are_preserved():
    model = build_small_cnn().train()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    (result,), _ = run_predict(TensorDataset(IMAGES, LABELS), model)
    assert result.success.all()
    assert all(module.training for module in model.modules())
    assert (model[0].weight.grad == 1).all()


@pytest.mark.parametrize("stage", ["predict", "test"])
def test_metrics_of_all_batches_are_logged(stage):
    labels = torch.cat([LABELS[:8], (LABELS[8:] + 1) % 4])
    module = AttackModule(build_small_cnn(), GreedyFool(eps=90))
    trainer = create_silent_trainer(logger=CSVLogger("logs"))
    for _ in range(2):
        getattr(trainer, stage)(module, DataLoader(TensorDataset(IMAGES, labels), 3))
    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv").iloc[-1]
    pixels = torch.cat(
        [module(x, y).pixels for x, y in zip(IMAGES.split(3), labels.split(3), strict=True)]
    )
    assert (logged["images"], logged["fooled"], logged["robust_accuracy"]) == (10, 8, 0)
    assert logged["clean_accuracy"] == pytest.approx(0.8)
    assert logged["mean_size"] == pytest.approx(pixels.sum() / 8)
    assert module.hparams["attack"]["init_args"]["eps"] == 90


def test_metrics_are_logged_per_loader():
    images, labels = make_labelled_images(build_small_cnn(), 8)
    correct_dataset, mislabelled_dataset = (
        TensorDataset(images, labels),
        TensorDataset(images[:4], (labels[:4] + 1) % 4),
    )
    loaders = [DataLoader(correct_dataset, 4), DataLoader(mislabelled_dataset, 4)]
    values = create_silent_trainer().test(AttackModule(build_small_cnn(), GreedyFool()), loaders)[0]
    assert [values[f"clean_accuracy/dataloader_idx_{index}"] for index in (0, 1)] == [1, 0]
    assert "clean_accuracy" not in values


def test_pooled_metrics_are_computed_before_teardown(monkeypatch):
    """After teardown the state is on the CPU, where NCCL cannot synchronise it."""
    loaders = [DataLoader(TensorDataset(IMAGES[:count], LABELS[:count]), 4) for count in (6, 4)]
    module = AttackModule(build_small_cnn(), GreedyFool())
    create_silent_trainer().test(module, loaders, verbose=False)
    sync = Mock(wraps=module.metrics.sync)
    monkeypatch.setattr(module.metrics, "sync", sync)
    assert module.metrics.compute()["images"] == 10
    sync.assert_not_called()


def test_out_of_memory_split_preserves_flags_targets_and_masks():
    class MemoryLimitedAttack(GreedyFool):
        def __call__(self, model, images, *arguments):
            if len(images) > 3:
                raise torch.OutOfMemoryError
            result = super().__call__(model, images, *arguments)
            result.flags = {f"of {len(images)}": torch.ones(len(images), dtype=torch.bool)}
            return result

    masks = make_images(10, (12, 12), 5) > 100
    arguments = IMAGES, LABELS.tolist(), (LABELS + 1) % 4, masks
    split_result, expected = (
        AttackModule(build_small_cnn(), x)(*arguments)
        for x in (MemoryLimitedAttack(), GreedyFool())
    )
    assert split_result.pixels.equal(expected.pixels)
    assert split_result.flags["of 2"].tolist() == [True, True, False, False, False] * 2
    assert split_result.flags["of 3"].equal(~split_result.flags["of 2"])


def test_metrics_use_attack_unit_and_are_nan_after_reset():
    metrics = RobustnessMetrics(within=[3])
    result = GreedyFool(unit="values")(build_small_cnn(), IMAGES, LABELS)
    values = metrics(Outcomes.of_result(result, LABELS))
    assert values["mean_size"] == pytest.approx(result.values.float().mean())
    assert values["mean_pixels"] == pytest.approx(result.pixels.float().mean())
    assert values["success_within/3"] == pytest.approx((result.values <= 3).float().mean())
    metrics.reset()
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert metrics.compute()["robust_accuracy"].isnan()


def test_checkpoint_restores_only_built_in_attacks():
    for name, attack in (
        ("built_in", GreedyFool(eps=9)),
        ("external", External(function=take_sign_step)),
    ):
        (trainer := create_silent_trainer()).predict(
            AttackModule(build_small_cnn(), attack), DataLoader(IMAGES[:1])
        )
        trainer.save_checkpoint(f"{name}.ckpt")
    restored = AttackModule.load_from_checkpoint("built_in.ckpt", model=build_small_cnn())
    assert (type(restored.attack), restored.attack.eps) == (GreedyFool, 9)
    with pytest.raises(ConfigError, match="attack="):
        AttackModule.load_from_checkpoint("external.ckpt", model=build_small_cnn())


def test_invalid_arguments_raise():
    with pytest.raises(ConfigError, match="bf16-true"):
        run_predict(IMAGES, precision="bf16-true")
    with pytest.raises(DataError, match="`images`"):
        run_predict([{"x": x} for x in IMAGES])
    with pytest.raises(ConfigError, match="got 'GreedyFool'"):
        AttackModule(build_small_cnn(), "GreedyFool")
