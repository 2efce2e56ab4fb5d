"""The base class of the jobs that call `Trainer.fit`."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule
from pytorch_lightning.plugins.io import CheckpointIO

from sparsegan.jobs.job import Job, JobSettings, RunContext, RunPlan
from sparsegan.jobs.trainer import get_list_option
from sparsegan.jobs.training_callbacks import (
    CHECKPOINT_FILENAME,
    AtomicCheckpointIO,
    SafeCheckpoint,
)
from sparsegan.runs.schema import Manifest
from sparsegan.utils.errors import ConfigError, reraise_as_user_error
from sparsegan.utils.formatting import format_count

log = logging.getLogger("sparsegan")


class FitJob(Job[dict[str, Any]]):
    """Fits a module on an infinite stream of batches, resuming from the last checkpoint, if any.

    A subclass calls `set_schedule` in `__init__`.
    """

    def __init__(
        self, settings: JobSettings, config: dict[str, Any], options: dict[str, Any]
    ) -> None:
        for name in ("max_steps", "max_epochs"):
            if options.get(name) == 0:
                raise ConfigError(f"--trainer.{name} must be >= 1, got 0.")
        if options.get("overfit_batches"):
            raise ConfigError("--trainer.overfit_batches is not supported. Use --limit.")
        self._requested_epochs = options.get("max_epochs") or 0
        self._requested_steps = options.get("max_steps", -1)
        options = {
            "log_every_n_steps": 0 if options.get("barebones") else 10,
            "num_sanity_val_steps": 0,
            **options,
            "max_epochs": -1,
            "check_val_every_n_epoch": None,
            "val_check_interval": 1,
            "plugins": get_list_option(options, "plugins"),
        }
        if not any(isinstance(plugin, CheckpointIO) for plugin in options["plugins"]):
            options["plugins"].append(AtomicCheckpointIO())
        super().__init__(settings, config, options)

    def count_steps(self, image_count: int, batch_size: int) -> int:
        """Return the number of optimizer steps that process `image_count` images."""
        batches_per_step = self.trainer.accumulate_grad_batches * self.trainer.world_size
        return math.ceil(image_count / (batch_size * batches_per_step))

    def get_requested_steps(self, image_count: int, batch_size: int) -> int | None:
        """Return the lower of `max_steps` and `max_epochs` in steps, or None if neither is set."""
        epoch_steps = self.count_steps(self._requested_epochs * image_count, batch_size)
        return min((x for x in (self._requested_steps, epoch_steps) if x > 0), default=None)

    def set_schedule(self, max_steps: int, val_check_interval: int = 1) -> None:
        """Set the Trainer arguments that depend on the data and on the world size."""
        self.max_steps, self._val_check_interval = max_steps, val_check_interval

    def restore_saved_settings(
        self, run_directory: Path, manifest: Manifest, plan: RunPlan
    ) -> dict[str, Any]:
        if (path := run_directory / CHECKPOINT_FILENAME).exists():
            with reraise_as_user_error(f"Cannot read {path}", "Delete it to restart from step 0."):
                checkpoint = torch.load(path, map_location="cpu", weights_only=True)
                step, _ = checkpoint["global_step"], checkpoint["optimizer_states"]
            log.info("Resuming after %s in %s", format_count(step, "steps"), run_directory)
        return {}

    def get_progress_total(self) -> int:
        return self.max_steps

    def fit_module(
        self,
        run: RunContext,
        module: LightningModule,
        data: LightningDataModule,
        callbacks: Sequence[Callback],
    ) -> None:
        trainer = self.build_trainer(
            [*callbacks, SafeCheckpoint(run.directory)],
            logger=False if self.trainer.barebones else [*self.trainer.loggers, run.logger],
            max_steps=self.max_steps,
            val_check_interval=self._val_check_interval,
        )
        path = run.directory / CHECKPOINT_FILENAME
        trainer.fit(module, datamodule=data, ckpt_path=path if path.exists() else None)


def publish_weights(run: RunContext, path: Path, metadata: dict[str, Any], alias: str) -> None:
    """Log a weights file as a W&B artifact if `wandb.weights` is true, or is None for a map."""
    is_requested = getattr(run.logger.settings, "weights", None)
    if not (metadata.get("kind") == "generator" if is_requested is None else is_requested):
        return
    import wandb

    def log_artifact(wandb_run: Any) -> None:
        artifact = wandb.Artifact(path.stem, "model", metadata=metadata)
        artifact.add_file(str(path))
        wandb_run.log_artifact(artifact, aliases=["latest", alias])

    run.logger.call_safely(log_artifact)
