"""Progress, live metrics and checkpoints of a running job."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import (
    make_attack_arguments,
    make_train_arguments,
    read_records,
    run_attack,
    run_command,
    run_expecting_error,
    save_npz,
)

from sparsegan.jobs import attack_callbacks, batch_size, training_callbacks
from sparsegan.jobs.attack_callbacks import LiveMetrics
from sparsegan.runs.run_directory import read_manifest
from sparsegan.utils import progress

CSV_LOGGER = (
    "--trainer.logger",
    json.dumps({"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}),
)


def test_live_metrics_include_shards_written_before_resume(data, monkeypatch):
    arguments = make_attack_arguments(data, "run", "--batch_size", 4)

    def raise_system_exit(*_):
        raise SystemExit(1)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LiveMetrics, "add_shard", raise_system_exit)
        run_command(*arguments)
    run_command(*arguments, *CSV_LOGGER)
    live_metrics = pd.read_csv(next(Path("logs").rglob("metrics.csv")))
    assert live_metrics["step"].tolist() == live_metrics["live/images"].tolist() == [4, 8, 12]
    means = read_records("run")["size"].expanding().mean()[3::4]
    assert live_metrics["live/mean_size"].tolist() == pytest.approx(means.tolist())


def test_progress_advances_within_batch(data, monkeypatch, capsys):
    monkeypatch.setattr(attack_callbacks, "_UPDATE_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    run_attack(data, "run", "--batch_size", 12)
    lines = re.findall(r"Attacking (\d+)/12 (.*)", capsys.readouterr().err)
    image_counts = [int(count) for count, _ in lines]
    assert image_counts == sorted(image_counts) and {0, 12} < set(image_counts)
    assert re.fullmatch(r"fooled \d+ of 12 in this batch; .*\d+ .*", lines[-2][1])
    assert lines[-1] == ("12", "fooled 12 of 12")


def test_large_budget_has_linear_progress_and_smaller_batches(monkeypatch, capsys):
    monkeypatch.setattr(attack_callbacks, "_UPDATE_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    budget = 1600  # all are used, since no margin reaches this kappa
    options = "--attack", "OnePixel", "--attack.budget", budget, "--attack.kappa", 1000
    run_attack(save_npz("d.npz", 8), "run", *options)
    image_counts = [
        int(count) for count in re.findall(r"Attacking (\d+)/8", capsys.readouterr().err)
    ]
    assert image_counts[len(image_counts) // 2] in (3, 4)

    def raise_system_exit(*_):
        raise SystemExit(1)

    monkeypatch.setattr(LiveMetrics, "on_predict_start", raise_system_exit)
    # At 0.5 ms per pass an image takes 0.8 s, so 75 images fit a batch's time limit.
    monkeypatch.setattr(batch_size, "_measure_pass_seconds", lambda *_: 5e-4)
    with pytest.raises(SystemExit):
        run_attack(save_npz("d.npz", 128), "large", *options)
    assert read_manifest(Path("large"))["batch_size"] == 64


def test_remaining_time_excludes_progress_before_resume(monkeypatch, capsys):
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    now = 0
    with progress.track_progress("Work", 100) as report:
        report(60, "")
        now = 40
        report(80, "status")
    output = capsys.readouterr().err
    assert "80/100 status" in output and "40 s" in output


def test_run_seed_is_added_to_attack_seed(data):
    def get_perturbed_positions(run_directory, *options):
        return read_records(run_attack(data, run_directory, "--attack", "OnePixel", *options))[
            "where"
        ].tolist()

    assert (
        get_perturbed_positions("a", "--seed", 1)
        == get_perturbed_positions("b", "--attack.seed", 1)
        != get_perturbed_positions("c")
    )


def test_checkpoint_is_saved_after_interval(data, monkeypatch):
    def exit_at_step_4(self, trainer, *_):
        if trainer.global_step == 4:
            raise SystemExit(1)

    monkeypatch.setattr(training_callbacks, "_SAVE_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(training_callbacks.TrainingProgress, "on_train_batch_end", exit_at_step_4)
    with pytest.raises(SystemExit):
        run_command(*make_train_arguments(data))
    assert torch.load("run/last.ckpt")["global_step"] == 3


def test_diverged_weights_are_neither_saved_nor_exported(data, capsys):
    assert "NaN" in run_expecting_error(capsys, *make_train_arguments(data, "--model.lr", 1e30))
    assert not [*Path("run").glob("*.ckpt"), *Path("run").glob("*.safetensors")]


def test_collapse_warning_is_logged_once(data, capsys):
    run_command(
        *make_train_arguments(
            data, "--model.objective", "paper", "--model.lr", 0, "--trainer.val_check_interval", 5
        )
    )
    assert capsys.readouterr().err.count("collapsed") == 1
