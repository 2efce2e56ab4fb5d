"""The number of threads that one rank may use for inference on the CPU."""

import os
import re

import torch

# In order of preference. Lightning's own launcher sets only WORLD_SIZE.
RANK_COUNT_VARIABLES = ("LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE",
                        "OMPI_COMM_WORLD_LOCAL_SIZE", "WORLD_SIZE")  # fmt: skip


def get_thread_count() -> int:
    """Return this rank's fraction of the node's cores, and at most torch's thread count."""
    core_count = _read_integer_variable("SLURM_CPUS_PER_TASK")
    if "LOCAL_WORLD_SIZE" in os.environ or not core_count:
        rank_count = next(filter(None, map(_read_integer_variable, RANK_COUNT_VARIABLES)), 1)
        core_count = (os.process_cpu_count() or 1) // rank_count
    return max(min(core_count, torch.get_num_threads()), 1)


def _read_integer_variable(name: str) -> int | None:
    """Return the leading integer of an environment variable. SLURM writes counts as `4(x2)`."""
    match = re.match(r"\d+", os.environ.get(name, ""))
    return int(match[0]) if match else None
