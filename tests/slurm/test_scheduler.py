"""The shipped sbatch file, and ordinary allocations, under a real Slurm."""

import json
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import ROOT, SMALL_CNN_SPEC, read_records, read_summary, save_npz
from safetensors.torch import load_file
from slurm.private_slurm import start_private_slurm, wait_until

from sparsegan.runs.run_directory import read_manifest
from sparsegan.runs.shards import ResultShards

SBATCH_ARGUMENTS = ("--ntasks-per-node=1", "--cpus-per-task=2", ROOT / "configs/slurm.sbatch")
CPU_OPTIONS = ("--data", "d.npz", "--trainer.accelerator", "cpu", "--workers", 0)
INJECT_FAULTS = (
    "--trainer.callbacks",
    json.dumps([{"class_path": "fault_injection.FaultInjector"}]),
)
STEP_OPTIONS = ("--batch_size", 2, "--trainer.max_steps", 30)
HARDEN = ("harden", "--model", SMALL_CNN_SPEC, "--pixels", 2, "--attack.budget", 10)
COMMANDS = {
    "attack": (
        "attack",
        "--model",
        SMALL_CNN_SPEC,
        "--attack.budget",
        40,
        "--batch_size",
        1,
        *CPU_OPTIONS,
    ),
    "train": ("train", "--model.width", 2, "--model.crop", 8, *STEP_OPTIONS, *CPU_OPTIONS),
    "harden": (*HARDEN, *STEP_OPTIONS, *CPU_OPTIONS),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_private_slurm(tmp_path_factory.mktemp("slurm", numbered=False)) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    save_npz("d.npz", 24)
    yield cluster
    cluster("scancel", "--me")


def wait_for_pause(job):
    Path("paused").unlink(missing_ok=True)
    job.wait_while_running(Path("paused").exists)


def start_paused_job(slurm, command):
    """Return a paused job that writes to `run`, and an uninterrupted reference job."""
    Path("pause").touch()
    job = slurm.submit(*SBATCH_ARGUMENTS, *COMMANDS[command], *INJECT_FAULTS, "--out", "run")
    wait_for_pause(job)
    return job, slurm.submit(*SBATCH_ARGUMENTS, *COMMANDS[command], "--wandb.mode", "disabled")


def send_time_limit_signal(job):
    """Send SIGUSR1 like the controller, which checks time limits only every 30 seconds."""
    job.slurm("scancel", "--batch", "--signal=USR1", job.job_id)
    job.wait_for_requeue()


def has_stopped_cleanly(job, stop_count):
    output = job.read_output()
    return output.count("Interrupted. To resume") == stop_count and "Traceback" not in output


def read_checkpoint_step():
    return torch.load("run/last.ckpt")["global_step"]


def resume_to_completion(slurm, command):
    Path("pause").unlink()
    slurm.submit(*SBATCH_ARGUMENTS, *COMMANDS[command], "--out", "run").wait_for_state("COMPLETED")


def assert_one_wandb_run(segment_count):
    segments = [path.name for path in Path("run/wandb").glob("offline-run-*/*.wandb")]
    assert segments == [f"run-{read_manifest(Path('run'))['id']}.wandb"] * segment_count


def assert_same_weights(reference_job):
    reference_job.wait_for_state("COMPLETED")
    actual, expected = (
        load_file(read_summary(x)["weights"]) for x in ("run", f"runs/{reference_job.job_id}")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_attack_resumes_after_time_limit_and_killed_rank(slurm):
    job, reference_job = start_paused_job(slurm, "attack")
    # Rank 0 has finished its batches, and is waiting when SIGUSR1 arrives.
    job.wait_while_running(lambda: len(ResultShards(Path("run")).list_completed()) == 12 + 2)
    job.update("TimeLimit=2")
    job.wait_for_requeue()
    assert has_stopped_cleanly(job, 1), job.read_output()

    Path("kill").touch()
    job.restart_now()
    job.wait_for_state("FAILED")
    assert job["Restarts"] == "1"

    resume_to_completion(slurm, "attack")
    reference_job.wait_for_state("COMPLETED")
    pd.testing.assert_frame_equal(read_records("run"), read_records(f"runs/{reference_job.job_id}"))
    assert_one_wandb_run(3)


def test_training_resumes_after_requeue_and_scancel(slurm):
    job, reference_job = start_paused_job(slurm, "train")
    send_time_limit_signal(job)
    requeue_step = read_checkpoint_step()
    assert requeue_step >= 2

    job.restart_now()
    wait_for_pause(job)
    slurm("scancel", job.job_id)
    job.wait_for_state("CANCELLED")
    assert read_checkpoint_step() > requeue_step
    assert has_stopped_cleanly(job, 2), job.read_output()

    resume_to_completion(slurm, "train")
    assert_same_weights(reference_job)
    assert_one_wandb_run(3)


def test_hardening_resumes_after_requeue(slurm):
    job, reference_job = start_paused_job(slurm, "harden")
    send_time_limit_signal(job)
    assert read_checkpoint_step() >= 2
    assert has_stopped_cleanly(job, 1), job.read_output()

    Path("pause").unlink()
    job.restart_now()
    job.wait_for_state("COMPLETED")
    assert_same_weights(reference_job)
    actual, expected = (
        read_summary(x)["before_and_after"] for x in ("run", f"runs/{reference_job.job_id}")
    )
    assert actual == expected
    assert_one_wandb_run(2)


def test_job_with_hung_rank_is_requeued(slurm):
    Path("hang").touch()
    job = slurm.submit(*SBATCH_ARGUMENTS, *COMMANDS["train"], *INJECT_FAULTS, SPARSEGAN_GRACE="1")
    wait_for_pause(job)
    send_time_limit_signal(job)


ATTACK = [
    "sparsegan",
    *map(str, COMMANDS["attack"][:5] + CPU_OPTIONS),
    "--out=run",
    "--wandb.mode=disabled",
]
TWO_DEVICE_ATTACK = [*ATTACK, "--trainer.devices=2"]


@pytest.mark.parametrize(
    "launch_command",
    [
        ["salloc", "--nodes=1", "--ntasks=2", "srun", *ATTACK],
        ["salloc", "--ntasks=1", "srun", *TWO_DEVICE_ATTACK],
        ["sbatch", "--wait", "--ntasks-per-node=4", "--wrap", shlex.join(TWO_DEVICE_ATTACK)],
    ],
    ids=["salloc and srun", "one task with two devices", "four tasks without srun"],
)
def test_allocation_starts_two_ranks(slurm, launch_command):
    slurm(*launch_command)
    assert read_summary("run")["fooled"] == 24
    assert read_manifest(Path("run"))["batch_size"] == 12


def test_two_nodes_without_srun_fail_except_for_evaluate(slurm):
    script = (
        f"import sparsegan; sparsegan.evaluate({SMALL_CNN_SPEC!r}, 'd.npz', limit=1, out='python')"
    )
    shell_command = f"{shlex.join([sys.executable, '-c', script])} & {shlex.join(ATTACK)}; wait"
    job = slurm.submit("--nodes=2", "--ntasks=8", "--wrap", shell_command)
    wait_until(lambda: job["JobState"] == "COMPLETED", job.read_output)
    assert "with srun" in job.read_output()
    assert read_summary("python")["fooled"] == 1
