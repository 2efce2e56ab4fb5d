import json
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import SMALL_CNN_SPEC, read_summary, read_wandb_view, run_attack, run_command

import sparsegan
from sparsegan.config import WandbConfig
from sparsegan.reporting import dashboard, wandb_internals
from sparsegan.runs.run import Run
from sparsegan.runs.tracking import SafeWandbLogger


@pytest.mark.parametrize("logs_images", [False, True])
def test_attack_logs_summary_history_and_tables(data, logs_images, monkeypatch, capsys):
    monkeypatch.setattr(dashboard, "MAX_TABLE_ROWS", 5)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr("wandb.login", lambda **_: False)
    options = "--wandb.mode auto --batch_size 4 --attack.distortion cifar10 --attack.eps 255"
    directory = run_attack(data, "run", *options.split(), "--wandb.images", logs_images)
    assert "wandb sync" in capsys.readouterr().err
    stored, summary = (
        json.loads(read_wandb_view("summary --keys *", directory)),
        read_summary(directory),
    )
    assert stored["summary"]["median_pixels"] == summary["median_pixels"]
    assert stored["summary"]["robust_accuracy_at/3"] == summary["robust_accuracy_at"]["3"]
    upper_bound = summary["robust_accuracy_interval_at"]["3"][1]
    assert stored["summary"]["robust_accuracy_high/3"] == upper_bound
    assert any(directory.glob("wandb/offline-*/files/media/table/accuracy/pixels*"))
    assert stored["summary"]["per_class"] == summary["per_class"]
    assert stored["summary"]["converged"] == summary["converged"]
    (confusion,) = directory.glob("wandb/offline-*/files/media/table/tables/confusion*")
    assert sum(row[-1] for row in json.loads(confusion.read_text())["data"]) == 2 * 12
    assert stored["config"]["generator"] == Run(directory).manifest["identity"]["map"]
    history = read_wandb_view("history --keys live/*,curve/*", directory)
    assert "live/success_rate" in history
    assert "live/robust_accuracy_at/3" in history
    definitions = [
        line
        for line in read_wandb_view("inspect --json", directory).splitlines()
        if "live/*" in line
    ]
    assert any("live/images" in line for line in definitions)
    assert "curve/success" in history
    tables = [
        json.loads(path.read_text())
        for path in directory.glob("wandb/offline-*/files/media/table/results*")
    ]
    assert sorted(len(table["data"]) for table in tables) == [2, 5, 5]
    assert logs_images == any(
        path.read_bytes()[:4] == b"\x89PNG"
        for root in (".home", "run/wandb")
        for path in Path(root).rglob("*")
        if path.is_file()
    )


def test_table_is_logged_without_private_wandb_type(data, monkeypatch):
    assert wandb_internals.resolve_any_type()
    monkeypatch.setattr(wandb_internals, "ANY_TYPE", "wandb.sdk:missing")
    assert wandb_internals.resolve_any_type() is None
    directory = run_attack(data, "run", "--wandb.mode", "offline")
    (table,) = directory.glob("wandb/offline-*/files/media/table/results*")
    assert len(json.loads(table.read_text())["data"]) == 12


def test_server_timeout_excludes_table_building(monkeypatch):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.2")
    logger = SafeWandbLogger(WandbConfig(mode="online"), Path(), "id", "attack")
    logger.run = Mock(offline=False)
    logger.log_safely(lambda: time.sleep(0.3) or {"results": 1}, commit=False)
    assert logger.is_enabled
    logger.run.log.assert_called_once_with({"results": 1}, commit=False)
    logger.log_safely(lambda: 1 / 0, commit=False)
    assert not logger.is_enabled


def test_training_logs_summary_history_and_artifact(data):
    options = "--model.crop 12 --model.width 2 --batch_size 4 --trainer.max_steps 20 --out run"
    run_command("train", "--data", data, *options.split(), "--wandb.images", True)
    stored = json.loads(read_wandb_view("summary", "run"))
    assert stored["summary"]["spread"] == read_summary("run")["spread"]
    history = read_wandb_view("history --keys loss/*,held_out/*", "run")
    assert all(key in history for key in ("loss/generator", "held_out/texture_correlation"))
    assert len(list(Path("run/wandb").glob("offline-*/files/media/images/held_out/*.png"))) >= 2
    assert "generator.safetensors" in read_wandb_view("inspect --json", "run")


def test_wandb_failure_warns_once_and_run_finishes(data, monkeypatch, capsys):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    assert read_summary(run_attack(data, "run", "--wandb.mode", "offline"))["fooled"] == 12
    assert capsys.readouterr().err.count("W&B failed") == 1


def test_external_run_stays_active(data):
    import wandb

    with wandb.init(mode="offline", config={"model": "external"}) as external_run:
        external_run.log({"loss": 2}, step=0)
        sparsegan.evaluate(SMALL_CNN_SPEC, data, limit=2, batch_size=1, wandb={"mode": "offline"})
        assert wandb.run is external_run
        external_run.log(
            {"loss": 1}, step=1, commit=True
        )  # W&B would drop it if the step had advanced
        assert (external_run.summary["fooled"], external_run.summary["loss"]) == (2, 1)
        assert (external_run.config["model"], external_run.config["sparsegan"]["limit"]) == (
            "external",
            2,
        )
