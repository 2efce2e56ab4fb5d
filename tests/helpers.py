import json
import subprocess
import sys
from pathlib import Path

import model_fixtures
import numpy as np
import pandas as pd
import pytest
from pytorch_lightning import Trainer

from sparsegan.cli.main import main

ROOT = Path(__file__).parents[1]
FORMAT_1 = ROOT / "tests/format-1"
MODEL_FIXTURES_PATH = Path(model_fixtures.__file__)
SMALL_CNN_SPEC = f"{MODEL_FIXTURES_PATH}:build_small_cnn"
DISABLE_WANDB = ("--wandb.mode", "disabled")


def save_npz(path, count, shift=0, **extra_arrays):
    images, labels = model_fixtures.make_labelled_images(model_fixtures.build_small_cnn(), count)
    np.savez(path, x=images.permute(0, 2, 3, 1).numpy(), y=(labels.numpy() + shift), **extra_arrays)
    return path


def create_silent_trainer(**options):
    """Return a plain Trainer without logging, checkpoints or progress output."""
    disabled = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(**{**dict.fromkeys(disabled, False), "accelerator": "cpu", **options})


def run_command(*arguments):
    main([str(argument) for argument in arguments])


def make_attack_arguments(data, out, *extra_arguments, model=SMALL_CNN_SPEC):
    paths = "--model", model, "--data", data, "--out", out
    return ["attack", *paths, "--attack.budget", 40, *DISABLE_WANDB, *extra_arguments]


def run_attack(data, out="run", *extra_arguments, model=SMALL_CNN_SPEC):
    run_command(*make_attack_arguments(data, out, *extra_arguments, model=model))
    return Path(out)


def make_train_arguments(data, *extra_arguments):
    defaults = "--model.width 1 --model.crop 8 --batch_size 2 --trainer.max_steps 12 --out run"
    return ["train", "--data", data, *defaults.split(), *DISABLE_WANDB, *extra_arguments]


def run_expecting_error(capsys, *arguments):
    """Run a command that must exit with status 2, and return its error message."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        run_command(*arguments)
    message = capsys.readouterr().err
    assert exit_info.value.code == 2
    assert "Traceback" not in message
    return message[message.index("error: ") :]


def start_command(*arguments, **options):
    """Start a command in a subprocess."""
    command = [sys.executable, "-m", "sparsegan", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_for_exit(process, status=0):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == status, output
    return output


def read_summary(run_directory):
    return json.loads((Path(run_directory) / "summary.json").read_text())


def read_records(run_directory):
    return pd.read_parquet(Path(run_directory) / "records.parquet").drop(columns="seconds")


def read_wandb_view(view, run_directory):
    """Return the output of W&B's viewer for a run's offline files."""
    (file,) = Path(run_directory).glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", *view.split(), str(file)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
