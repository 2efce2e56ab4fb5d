"""Measure the `attack` command: its overhead, its scaling, two ranks, and resuming after SIGKILL.

example: python benchmarks/command.py overhead --model cifar10-nin --data cifar10:train
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

from sparsegan import attacks
from sparsegan.config import AttackSettings
from sparsegan.evaluation.task_loading import load_task


class AttackCommand:
    def __init__(self, model: str, data: str, attack: str, directory: Path) -> None:
        self.model, self.data, self.directory = model, data, directory
        self.attack: attacks.Attack = getattr(attacks, attack)()

    def start_run(
        self, run_name: str, limit: int, *options: str, threads: int = 0
    ) -> subprocess.Popen[bytes]:
        arguments = [sys.executable, "-m", "sparsegan", "attack"]
        arguments += ["--attack", type(self.attack).__name__]
        arguments += ["--model", self.model, "--data", self.data, "--limit", str(limit), *options]
        arguments += ["--out", str(self.directory / run_name), "--wandb.mode", "offline"]
        environment = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        null_device = subprocess.DEVNULL
        return subprocess.Popen(
            arguments, stdout=null_device, stderr=null_device, env={**os.environ, **environment}
        )

    def time_run(
        self, run_name: str, limit: int, *options: str, threads: int = 0
    ) -> tuple[float, int]:
        """Return the wall-clock seconds, and the peak resident megabytes on Linux."""
        start_time = time.perf_counter()
        _, status, usage = os.wait4(
            self.start_run(run_name, limit, *options, threads=threads).pid, 0
        )
        if status:
            sys.exit(f"The run {run_name} failed.")
        return time.perf_counter() - start_time, usage.ru_maxrss // 1024


def measure_overhead(command: AttackCommand) -> str:
    """Take the minimum of three repetitions. Start-up is the duration of a run on one image."""
    settings = AttackSettings(model=command.model, data=command.data, limit=1000)
    task = load_task(settings, torch.device("cpu"))
    (batch,) = task.iter_batches(range(1000))
    durations = []
    for repetition in range(3):
        seconds = [command.time_run(f"{repetition}-{count}", count)[0] for count in (1, 1000)]
        start_time = time.perf_counter()
        command.attack(task.model, batch.images, task.get_labels_and_targets(batch)[0])
        durations.append([*seconds, time.perf_counter() - start_time])
    startup_seconds, total_seconds, attack_seconds = map(min, zip(*durations, strict=True))
    overhead_fraction = (total_seconds - startup_seconds) / attack_seconds - 1
    return (
        f"attack alone {attack_seconds:.1f} s, command {total_seconds:.1f} s, "
        f"start-up {startup_seconds:.1f} s: {overhead_fraction:+.0%}"
    )


def measure_scaling(command: AttackCommand) -> str:
    small, large = (command.time_run(str(count), count) for count in (2000, 20_000))
    return f"2,000: {small[0]:.1f} s, {small[1]} MB; 20,000: {large[0]:.1f} s, {large[1]} MB"


def measure_ranks(command: AttackCommand) -> str:
    lines = []
    for devices in ("1", "2"):
        options = "--trainer.accelerator", "cpu", "--trainer.devices", devices
        startup_seconds, total_seconds = (
            command.time_run(f"{devices}-{n}", n, *options, threads=1)[0] for n in (1, 2000)
        )
        lines.append(
            f"{devices} rank(s): {total_seconds:.1f} s, of which start-up {startup_seconds:.1f} s"
        )
    return "; ".join(lines)


def check_resume_after_kills(command: AttackCommand) -> str:
    """Send SIGKILL twenty times, each at a random delay after a shard is written."""
    options, generator = ("--batch_size", "8"), random.Random(0)
    command.time_run("uninterrupted", 800, *options)
    shard_directory = command.directory / "killed" / "parts"
    for _ in range(20):
        shard_count, process = (
            len(list(shard_directory.glob("[0-9]*"))),
            command.start_run("killed", 800, *options),
        )
        while len(list(shard_directory.glob("[0-9]*"))) == shard_count and process.poll() is None:
            time.sleep(0.01)
        time.sleep(generator.random() * 0.3)
        process.kill()
        process.wait()
    command.time_run("killed", 800, *options)
    uninterrupted, killed = (
        pd.read_parquet(command.directory / name / "records.parquet").drop(columns="seconds")
        for name in ("uninterrupted", "killed")
    )
    return f"the same records after 20 kills: {uninterrupted.equals(killed)}"


def main() -> None:
    checks = {
        "overhead": measure_overhead,
        "growth": measure_scaling,
        "ranks": measure_ranks,
        "kills": check_resume_after_kills,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--model", default="cifar10-nin")
    parser.add_argument("--data", default="cifar10:train")
    parser.add_argument("--attack", default="GreedyFool")
    options = parser.parse_args()
    for name in options.checks:
        with tempfile.TemporaryDirectory() as directory:
            command = AttackCommand(options.model, options.data, options.attack, Path(directory))
            print(name, checks[name](command), flush=True)


if __name__ == "__main__":
    main()
