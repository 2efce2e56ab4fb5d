"""Signals, a full disk, and multiple processes."""

import errno
import json
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch.distributed.run
from helpers import (
    MODEL_FIXTURES_PATH,
    ROOT,
    make_attack_arguments,
    make_train_arguments,
    read_records,
    run_attack,
    run_command,
    run_expecting_error,
    save_npz,
)
from process_fixtures import ScriptProcess, find_free_port, start_ranks

from sparsegan.runs.run_directory import read_manifest
from sparsegan.runs.shards import ResultShards

TWO_DEVICES = ("--trainer.devices", 2, "--trainer.accelerator", "cpu")
INJECT_FAULTS = (
    "--trainer.callbacks",
    json.dumps([{"class_path": "fault_injection.FaultInjector"}]),
)


def make_script_arguments(command, *arguments):
    return [ROOT / f"{command}.py", *arguments]


def count_shards():
    return len(ResultShards(Path("run")).list_completed())


@pytest.fixture
def start_paused_job(monkeypatch):
    """Return a function that starts a command, and waits until `FaultInjector` has paused it."""
    monkeypatch.syspath_prepend(ROOT / "tests/slurm")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/slurm"), prepend=os.pathsep)
    Path("pause").touch()

    def start_job(*arguments):
        Path("paused").unlink(missing_ok=True)
        process = ScriptProcess(*make_script_arguments(*arguments, *INJECT_FAULTS))
        process.wait_until(Path("paused").exists)
        return process

    return start_job


@pytest.fixture(scope="module")
def expected_records(tmp_path_factory):
    """The records of an uninterrupted run on the images of the `data` fixture."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    data = save_npz(directory / "data.npz", 12)
    return read_records(run_attack(data, directory / "run", "--batch_size", 1))


def test_resume_after_signals_with_other_device_counts(
    data, start_paused_job, expected_records, capsys
):
    arguments = make_attack_arguments(data, "run", "--batch_size", 1)
    process = start_paused_job(*arguments, *TWO_DEVICES)
    process.wait_until(lambda: count_shards() == 6 + 2)
    os.kill(process.pid, signal.SIGKILL)
    assert "--out run" not in process.wait_for_exit(-signal.SIGKILL)  # waits for rank 1 too

    process = start_paused_job(*arguments)
    assert "Another run" in run_expecting_error(capsys, *arguments)
    os.kill(process.pid, signal.SIGINT)
    assert "--out run" in process.wait_for_exit(128 + signal.SIGINT)
    assert count_shards() == 6 + 2 + 2

    assert "unfinished" in run_expecting_error(capsys, "verify", "run")
    run_command(*arguments)
    pd.testing.assert_frame_equal(read_records("run"), expected_records)
    run_command("verify", "run")


@pytest.fixture
def interrupted_arguments(data, monkeypatch, capsys):
    """The arguments of a run that failed with ENOSPC after 5 of 12 images."""
    arguments, fsync = make_attack_arguments(data, "run", "--batch_size", 1), os.fsync

    def fsync_until_full(descriptor):
        if count_shards() == 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        assert "No space left" in run_expecting_error(capsys, *arguments)
    return arguments


def test_resume_after_full_disk(interrupted_arguments, expected_records, capsys):
    run_command(*interrupted_arguments)
    assert "after 5 batches" in capsys.readouterr().err
    pd.testing.assert_frame_equal(read_records("run"), expected_records)


def test_resume_error_names_changed_setting(interrupted_arguments, data, capsys):
    def get_error(*options):
        return run_expecting_error(capsys, *interrupted_arguments, *options)

    assert "attack.eps was 255, now 9" in get_error("--attack.eps", 9)
    assert "weights was" in get_error("--model", f"{MODEL_FIXTURES_PATH}:build_perturbed_cnn")
    assert "batch_size" in get_error("--batch_size", 2)
    arrays = dict(np.load(data))
    arrays["x"][-1, 0, 0, 0] += 1
    np.savez(data, **arrays)
    assert "data was" in get_error()


@pytest.mark.parametrize("command", ["train", "attack"])
def test_sigterm_to_process_group_with_loader_workers(command, data, start_paused_job):
    arguments = {
        "train": make_train_arguments(data),
        "attack": make_attack_arguments(data, "run", "--batch_size", 1),
    }[command]
    process = start_paused_job(*arguments, "--workers", 1)
    os.killpg(process.pid, signal.SIGTERM)
    Path("pause").unlink()
    assert "Traceback" not in process.wait_for_exit(128 + signal.SIGTERM)
    assert Path("run/last.ckpt").exists() == (command == "train")


def test_default_batch_size_divides_images_between_ranks(data):
    for process in start_ranks(
        *make_script_arguments(*make_attack_arguments(data, "run", *TWO_DEVICES))
    ):
        process.wait_for_exit()
    assert read_manifest(Path("run"))["batch_size"] == 6
    expected = read_records(run_attack(data, "one_rank"))
    pd.testing.assert_frame_equal(read_records("run"), expected, rtol=1e-4)


def test_two_torchrun_nodes_write_one_run(data):
    options = "--trainer.num_nodes=2 --trainer.devices=1 --trainer.accelerator=cpu --limit=1"
    arguments = make_attack_arguments(data, "run", *options.split(), "--wandb.mode=offline")
    torchrun = [torch.distributed.run.__file__, "--nnodes=2", "--run-path", "--start-method=fork"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    nodes = [
        ScriptProcess(*torchrun, f"--node-rank={rank}", *make_script_arguments(*arguments))
        for rank in range(2)  # with one image, rank 1 has no batch
    ]
    assert ["report.html" in node.wait_for_exit() for node in nodes] == [True, False]
    assert len(list(Path("run/wandb").glob("offline-run-*"))) == 1
    expected = read_records(run_attack(data, "one_rank", "--limit", 1))
    pd.testing.assert_frame_equal(read_records("run"), expected)
