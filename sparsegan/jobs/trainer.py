"""Construct a job's Trainer, and launch its ranks."""

import copy
import os
import threading
import time
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

from sparsegan.jobs.lightning_internals import uses_subprocess_launcher
from sparsegan.jobs.slurm import configure_slurm_trainer
from sparsegan.utils.errors import ConfigError, reraise_as_user_error

_PARENT_POLL_INTERVAL_SECONDS = 0.2


def get_list_option(options: dict[str, Any], name: str) -> list[Any]:
    """Return a new list for a Trainer option that may be absent, one object or a list."""
    value = options.get(name) or []
    return list(value) if isinstance(value, list) else [value]


def make_trainer(options: dict[str, Any]) -> Trainer:
    """Return a Trainer with `options`, without Lightning's default logger and callbacks."""
    options = {
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "logger": False,
        **options,
        "enable_progress_bar": False,
        "use_distributed_sampler": False,
        # A Trainer modifies these objects, and `options` may be used for several Trainers.
        "strategy": copy.copy(options.get("strategy", "auto")),
        "callbacks": get_list_option(options, "callbacks"),
        "plugins": get_list_option(options, "plugins"),
    }
    # With --gpus-per-task, the other tasks' GPUs are not visible to NCCL and Lightning.
    has_gpu_binding = "SLURM_GPUS_PER_TASK" in os.environ
    hint = "Request --gpus-per-node instead of --gpus-per-task." if has_gpu_binding else ""
    with reraise_as_user_error("Invalid Trainer options", hint):
        trainer = Trainer(**configure_slurm_trainer(options))
    if isinstance(trainer.strategy, DDPStrategy) and not uses_subprocess_launcher(trainer.strategy):
        raise ConfigError("Expected --trainer.strategy ddp, got a strategy that spawns or forks.")
    return trainer


def launch_ranks(trainer: Trainer) -> None:
    """Start the other ranks and initialize the process group, which later Trainers reuse."""
    strategy = trainer.strategy
    if strategy.launcher:
        strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    if trainer.local_rank > 0:
        threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit once this process is orphaned. Lightning's observer monitors only the children."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)
