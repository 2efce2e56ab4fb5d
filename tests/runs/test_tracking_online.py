"""W&B's real client against a mock server."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
import yaml
from helpers import MODEL_FIXTURES_PATH, make_attack_arguments, read_summary, run_command
from wandb_server import MockWandbServer

from sparsegan.jobs.attack_callbacks import LiveMetrics


@pytest.fixture
def server(monkeypatch):
    wandb.teardown()  # W&B reads its environment variables once
    server = MockWandbServer()
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "60")
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "60")
    yield server
    wandb.teardown()
    server.is_responding.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def arguments(data):
    return make_attack_arguments(data, "run", "--batch_size", 4, "--wandb.mode", "auto")


def call_after_each_shard(monkeypatch, action):
    add_shard = LiveMetrics.add_shard
    monkeypatch.setattr(LiveMetrics, "add_shard", lambda *args: (add_shard(*args), action()))


def run_first_shard(*arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        call_after_each_shard(patch, sys.exit)
        run_command(*arguments)


def run_sync_command(output):
    command = shlex.split(output.rpartition("run: ")[2].splitlines()[0])
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True, timeout=120)


def list_live_image_counts(stored):
    return [row["live/images"] for row in stored.read_rows() if "live/success_rate" in row]


def test_resumed_run_keeps_its_id_and_environment_options(server, arguments, monkeypatch):
    variables = {"PROJECT": "custom", "RUN_GROUP": "g", "TAGS": "a,b", "NAME": "n", "JOB_TYPE": "j"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run_first_shard(*arguments, "--attack.distortion", "cifar10")
    ((key, stored),) = server.runs.items()
    assert stored.exit_code == 1
    run_command(*arguments, "--attack.distortion", "cifar10")
    assert list(server.runs) == [key]
    names = ("project", "groupName", "tags", "displayName", "jobType")
    assert [stored.fields[name] for name in names] == ["custom", "g", ["a", "b"], "n", "j"]
    assert list_live_image_counts(stored) == [4, 4, 8, 12]
    assert (stored.summary["fooled"], stored.exit_code) == (read_summary("run")["fooled"], 0)
    assert server.used_artifacts == ["generator"]


def test_offline_segments_sync_into_one_history(server, arguments, monkeypatch, capsys):
    server.is_responding.clear()
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
    run_first_shard(*arguments, "--wandb.group", "g", "--wandb.tags", "[a,b]")
    assert "logs offline" in capsys.readouterr().err
    server.is_responding.set()
    run_command(*arguments, "--wandb.group", "g", "--wandb.tags", "[a,b]")
    assert len(list(Path("run/wandb").glob("offline-run-*"))) == 2
    run_sync_command(capsys.readouterr().err)
    (stored,) = server.runs.values()
    assert list_live_image_counts(stored) == [4, 4, 8, 12]
    assert [row["_step"] for row in stored.read_rows()] == list(range(len(stored.read_rows())))
    assert (stored.summary["fooled"], stored.exit_code) == (12, 0)
    assert (stored.fields["groupName"], stored.fields["tags"]) == ("g", ["a", "b"])


def test_unresponsive_server_does_not_block_the_run(server, arguments, monkeypatch, capsys):
    def stop_responding():
        server.is_responding.clear()

    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    call_after_each_shard(monkeypatch, stop_responding)
    run_command(*arguments)
    wandb.teardown()  # as at exit
    assert read_summary("run")["fooled"] == 12
    server.is_responding.set()
    monkeypatch.delenv("WANDB_FINISH_TIMEOUT")
    run_sync_command(capsys.readouterr().err)
    (stored,) = server.runs.values()
    assert (list_live_image_counts(stored)[-3:], stored.summary["fooled"]) == ([4, 8, 12], 12)


def test_sweep_keeps_its_config_and_run_id(server, arguments, monkeypatch):
    sweep_config = {"attack": "GreedyFool", "attack.eps": 100}
    agent_config = {
        "wandb_version": 1,
        **{key: {"value": value} for key, value in sweep_config.items()},
    }
    Path("swept.yaml").write_text(yaml.safe_dump(agent_config))
    agent_variables = {
        "SWEEP_ID": "s",
        "RUN_ID": "assigned",
        "PROJECT": "p",
        "SWEEP_PARAM_PATH": "swept.yaml",
    }
    with monkeypatch.context() as patch:
        for name, value in agent_variables.items():
            patch.setenv(f"WANDB_{name}", value)
        run_command(
            *arguments,
            *(f"--{key}={value}" for key, value in sweep_config.items()),
            "--wandb.project=ignored",
        )
        wandb.teardown()
    assert "WANDB_SWEEP_ID" not in os.environ
    run_command("transfer", "run", "--model", f"{MODEL_FIXTURES_PATH}:build_small_cnn")
    assert list(server.runs) == ["p/assigned"]
    stored = server.runs["p/assigned"]
    assert sweep_config.items() <= stored.config.items()
    assert stored.config["sparsegan"]["attack"]["init_args"]["budget"] == 40
    assert stored.config["batch_size"] == 4
    assert any(key.startswith("transfer/") for key in stored.summary)
