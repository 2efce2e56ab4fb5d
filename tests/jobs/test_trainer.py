"""The Trainer options of a job, and the private Lightning attributes that it uses."""

import json
from functools import partial

import pytest
from helpers import (
    make_attack_arguments,
    make_train_arguments,
    read_summary,
    run_command,
    run_expecting_error,
)
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.strategies import DDPStrategy

from sparsegan.jobs.lightning_internals import uses_subprocess_launcher
from sparsegan.jobs.trainer import make_trainer

make_default_attack_arguments = partial(make_attack_arguments, out="run")


@pytest.mark.parametrize(
    ("make_arguments", "option", "value", "expected_option"),
    [
        (make_train_arguments, "strategy", "ddp_spawn", "--trainer.strategy ddp"),
        (make_train_arguments, "overfit_batches", 2, "--limit"),
        (make_train_arguments, "max_epochs", 0, "--trainer.max_epochs"),
        (make_default_attack_arguments, "fast_dev_run", True, "--limit"),
        (make_default_attack_arguments, "limit_predict_batches", 0, "--limit"),
    ],
)
def test_unsupported_option_is_rejected(
    data, capsys, make_arguments, option, value, expected_option
):
    arguments = [*make_arguments(data), f"--trainer.{option}", value]
    assert expected_option in run_expecting_error(capsys, *arguments)


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ("--trainer.fast_dev_run true", 1),
        ("--trainer.limit_val_batches 0", 12),
        ("--trainer.barebones true", 12),
        ("--trainer.max_epochs 1", 6),
        ("--trainer.max_epochs 1 --trainer.accumulate_grad_batches 3", 2),
    ],
)
def test_training_step_count(data, options, expected_steps):
    run_command(*make_train_arguments(data, *options.split()))
    assert read_summary("run")["steps"] == expected_steps


def test_user_model_checkpoint_is_saved(data, tmp_path):
    callback = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "checkpoints"}}
    options = "--trainer.enable_checkpointing", True, "--trainer.callbacks", json.dumps([callback])
    run_command(*make_train_arguments(data, *options))
    assert len(list(tmp_path.glob("checkpoints/*.ckpt"))) == 1
    assert (tmp_path / "run/last.ckpt").exists()


def test_options_can_be_reused_for_another_trainer():
    callbacks = [Callback()]
    options = {"accelerator": "cpu", "devices": 2, "strategy": DDPStrategy()}
    options["max_time"] = {"hours": 1}  # adds a Timer callback
    for _ in range(2):
        assert make_trainer({**options, "callbacks": callbacks}).world_size == 2
    assert len(callbacks) == 1


@pytest.mark.parametrize("start_method", ["popen", "spawn", "fork"])
def test_launcher_is_detected(start_method):
    """Fails if Lightning renames `_start_method`, after which ddp_spawn would be accepted."""
    strategy = DDPStrategy(start_method=start_method)
    assert uses_subprocess_launcher(strategy) == (start_method == "popen")


def test_sigterm_broadcast_method_exists():
    """Otherwise `disable_sigterm_broadcast` has no effect."""
    epoch_loop = Trainer(accelerator="cpu", logger=False).fit_loop.epoch_loop
    assert callable(epoch_loop._broadcast_sigterm_tensor)
