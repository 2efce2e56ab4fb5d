"""Progress, visualization and checkpoint callbacks of a training run."""

import logging
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor

from sparsegan.data.images import to_pil_image
from sparsegan.jobs.job import RunContext
from sparsegan.jobs.lightning_internals import disable_sigterm_broadcast
from sparsegan.jobs.signals import Interrupted, get_raised_signal, set_stop_signal_handler
from sparsegan.training import TrainingModule
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.files import write_atomically
from sparsegan.utils.progress import ProgressCallback

log = logging.getLogger("sparsegan")
CHECKPOINT_FILENAME = "last.ckpt"
_SAVE_INTERVAL_SECONDS = 120
_REPORT_INTERVAL_SECONDS = 0.5  # reading a loss is a host sync
_POLL_INTERVAL_SECONDS = 1.0  # of the other ranks' signals and checkpoint timers


def _get_logged_metrics(trainer: Trainer, prefix: str) -> dict[str, float]:
    metrics = trainer.callback_metrics.items()
    return {name.removeprefix(prefix): float(x) for name, x in metrics if name.startswith(prefix)}


class TrainingProgress(Callback):
    """Updates the progress bar, and counts the images and seconds since this process started."""

    def __init__(self, report: ProgressCallback) -> None:
        self.image_count, self.elapsed_seconds = 0, 0.0
        self._report, self._last_report_seconds = report, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = time.perf_counter()
        self._report(trainer.global_step, "")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.image_count += len(batch[0]) * trainer.world_size
        self.elapsed_seconds = time.perf_counter() - self._start_time
        step = trainer.global_step
        is_due = self.elapsed_seconds - self._last_report_seconds > _REPORT_INTERVAL_SECONDS
        if trainer.is_global_zero and (is_due or step == trainer.max_steps):
            self._last_report_seconds = self.elapsed_seconds
            losses = _get_logged_metrics(trainer, "loss/").items()
            self._report(step, "  ".join(f"{name} loss {value:.3f}" for name, value in losses))


class HeldOutMonitor(Callback):
    """Saves maps.png after each validation, and warns once of a failure in the second half."""

    def __init__(self, module: TrainingModule, images: Tensor, run: RunContext) -> None:
        self._module, self._images, self._run = module, images, run
        self._has_warned = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or trainer.sanity_checking:
            return
        self.save_visualization(trainer.global_step)
        is_second_half = trainer.max_steps / 2 <= trainer.global_step < trainer.max_steps
        metrics = _get_logged_metrics(trainer, "held_out/")  # empty with `barebones=True`
        should_check = is_second_half and metrics and not self._has_warned
        if should_check and (failure := self._module.diagnose_failure(metrics)):
            self._has_warned = True
            log.warning(failure)

    def save_visualization(self, step: int) -> None:
        pixels = self._module.render_preview(self._images.to(self._module.device))
        if pixels is not None:
            image, logger = to_pil_image(pixels), self._run.logger
            image.save(self._run.directory / "maps.png")
            if logger.settings.images:
                logger.call_safely(lambda _: logger.log_image("held_out/maps", [image], step))


class AtomicCheckpointIO(TorchCheckpointIO):
    """Stages a local checkpoint in its destination directory. Lightning's default uses $TMPDIR."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if not isinstance(path, Path):  # from a user's ModelCheckpoint, and possibly a URL
            return super().save_checkpoint(checkpoint, path, storage_options)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(checkpoint, file)


class SafeCheckpoint(Callback):
    """Saves last.ckpt every `_SAVE_INTERVAL_SECONDS`, at the last step, and on a stop signal.

    ModelCheckpoint ignores `train_time_interval` under manual optimization, and its
    `save_on_exception` deadlocks when every rank receives the signal.
    """

    def __init__(self, run_directory: Path) -> None:
        self._path = run_directory / CHECKPOINT_FILENAME

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_time = self._poll_time = time.monotonic()
        self._step = self._poll_step = trainer.global_step
        self._poll_interval = 1
        self._signal_number = get_raised_signal()
        set_stop_signal_handler(partial(setattr, self, "_signal_number"))
        disable_sigterm_broadcast(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self._step:  # gradients are still accumulating
            return
        self._step = trainer.global_step
        is_last_step = self._step == trainer.max_steps
        signal_number = self._signal_number
        is_due = time.monotonic() - self._save_time > _SAVE_INTERVAL_SECONDS
        if trainer.world_size > 1:
            if self._step < self._poll_step + self._poll_interval and not is_last_step:
                return
            signal_number, is_due = self._poll_ranks(trainer, signal_number, is_due)
        if signal_number or is_due or is_last_step:
            self._save_checkpoint(trainer)
        if signal_number:
            raise Interrupted(signal_number, self._path.parent)

    def _poll_ranks(self, trainer: Trainer, signal_number: int, is_due: bool) -> tuple[int, bool]:
        """Return the maximum of each argument over the ranks, and set the next poll's step.

        The all-reduce is a host sync, so it runs about every `_POLL_INTERVAL_SECONDS`.
        """
        step_seconds = (time.monotonic() - self._poll_time) / (self._step - self._poll_step)
        interval = int(_POLL_INTERVAL_SECONDS / max(step_seconds, 1e-6))
        interval = min(max(interval, 1), 2 * self._poll_interval)
        strategy = trainer.strategy
        flags = torch.tensor([signal_number, is_due, -interval], device=strategy.root_device)
        signal_number, is_due, negated_interval = strategy.reduce(flags, reduce_op="max").tolist()
        self._poll_time, self._poll_step = time.monotonic(), self._step
        self._poll_interval = -negated_interval
        return signal_number, bool(is_due)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        parameters = trainer.lightning_module.parameters()
        if not torch.stack([parameter.isfinite().all() for parameter in parameters]).all():
            raise ConfigError(
                "Training diverged: the weights contain NaN. Lower the learning rate."
            )
        trainer.save_checkpoint(self._path, weights_only=False)  # only rank 0 writes
        self._save_time = time.monotonic()
