import json
import os
import shutil
import signal
from pathlib import Path

import model_fixtures
import pandas as pd
import pytest
import torch
from helpers import (
    DISABLE_WANDB,
    FORMAT_1,
    make_attack_arguments,
    read_summary,
    run_attack,
    run_command,
    run_expecting_error,
)

from sparsegan.data.images import to_pil_image
from sparsegan.distortion import load_distortion
from sparsegan.models import load_model
from sparsegan.utils.weights import hash_weights


@pytest.mark.parametrize("model", ["DistortionGAN", "ImageClassifier"])
@pytest.mark.parametrize(("accumulated_batches", "stop_step"), [(1, 5), (2, 10)])
def test_resumed_run_has_identical_weights(
    data, model, accumulated_batches, stop_step, monkeypatch, capsys
):
    arguments = ["train", "--model", model, "--data", data, "--batch_size", 4, *DISABLE_WANDB]
    arguments += [
        "--trainer.max_steps",
        12,
        "--trainer.accumulate_grad_batches",
        accumulated_batches,
    ]
    if model == "ImageClassifier":
        arguments += ["--model.width", 0.1]
    run_command(*arguments, "--out", "uninterrupted")

    def send_sigterm(self, trainer, *_):
        if trainer.global_step == stop_step:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(
            "sparsegan.jobs.training_callbacks.TrainingProgress.on_train_batch_end", send_sigterm
        )
        with pytest.raises(SystemExit, match="143"):
            run_command(*arguments, "--out", "run")
    assert torch.load("run/last.ckpt")["global_step"] == stop_step
    assert "lr was" in run_expecting_error(capsys, *arguments, "--out", "run", "--model.lr", 0.5)
    run_command(*arguments, "--out", "run")
    load_network = load_distortion if model == "DistortionGAN" else load_model
    assert (
        hash_weights(load_network("run"))
        == hash_weights(load_network("uninterrupted"))
        == hash_weights(load_network("run/last.ckpt"))
    )


@pytest.mark.parametrize(("name", "kind"), [("gan", "generator"), ("classifier", "classifier")])
def test_format_1_run_resumes_to_expected_weights(name, kind):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    load_network = load_distortion if name == "gan" else load_model
    checkpoint_weights, expected = (
        load_network(x).state_dict() for x in (f"{name}/last.ckpt", f"{kind}.safetensors")
    )
    run_command("train", "--config", f"{name}/config.yaml", "--out", name)
    assert read_summary(name)["steps"] == 6
    if name == "gan":  # the discriminator's Adam moments are restored too
        (adam,) = torch.load("gan/last.ckpt")["optimizer_states"]
        assert {int(state["step"]) for state in adam["state"].values()} == {6}
    torch.testing.assert_close(load_network(name).state_dict(), expected, atol=2e-5, rtol=1e-3)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(checkpoint_weights, expected, atol=2e-5, rtol=1e-3)


def test_error_names_corrupt_checkpoint(capsys):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    Path("gan/last.ckpt").write_bytes(Path("gan/last.ckpt").read_bytes()[:999])
    arguments = "train", "--config", "gan/config.yaml", "--out", "gan"
    assert "Cannot read gan/last.ckpt" in run_expecting_error(capsys, *arguments)
    Path("gan/last.ckpt").unlink()
    run_command(*arguments)
    assert read_summary("gan")["steps"] == 6


def test_user_logger_receives_losses_and_held_out_metrics(data):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    arguments = (
        "--model.crop 8 --model.width 1 --trainer.max_steps 20 --trainer.gradient_clip_val 1"
    )
    logger_option = "--trainer.logger", json.dumps(logger)
    run_command("train", "--data", data, *arguments.split(), *logger_option, *DISABLE_WANDB)
    counts = pd.read_csv(next(Path("logs").rglob("metrics.csv"))).count()
    assert counts["loss/generator"] == counts["held_out/spread"] == 2
    assert counts["held_out/detection"] == counts["held_out/visibility"] == 2


def test_collapsed_map_is_reported_and_rejected(data, capsys):
    options = "--model.crop 12 --model.balance 0 --model.weight 0 --model.lr 0.01 --out run"
    run_command("train", "--data", data, *options.split(), "--trainer.max_steps=40", *DISABLE_WANDB)
    assert "collapsed" in capsys.readouterr().out
    assert read_summary("run")["fault"]
    for spec in ("run", "run/last.ckpt"):
        arguments = make_attack_arguments(data, "attacked", "--attack.distortion", spec)
        assert "collapsed" in run_expecting_error(capsys, *arguments)


def test_trained_classifier_is_valid_model_spec():
    for index, image in enumerate(model_fixtures.make_images(40)):
        Path(name := f"d/{'light' if index % 2 else 'dark'}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image // 2 + 60 * (index % 2)).save(f"{name}/{index}.png")
    options = "--model imageclassifier --model.width 0.1 --model.size 12 --trainer.max_epochs 40"
    run_command("train", *options.split(), "--data", "d", "--out", "net", *DISABLE_WANDB)
    assert read_summary("net")["steps"] == 50
    assert read_summary(run_attack("d", model="net"))["clean_accuracy"] == 1
    assert load_model("net").class_names == ["dark", "light"]
