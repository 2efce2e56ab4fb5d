"""Base classes of the trainable LightningModules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from sparsegan.data import ImageSet
from sparsegan.training.batches import Batch, BatchValidator, convert_images, get_images
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.lightning_bases import LightningModule
from sparsegan.utils.weights import FORMAT_VERSION

_SYNC_INTERVAL_BATCHES = 50


class BaseModule(LightningModule, ABC):
    """Provides logging, a learning rate schedule and seeded generators under any Trainer."""

    hparams: Any

    def __init__(self) -> None:
        super().__init__()
        self.seed = torch.initial_seed()
        self.validator = BatchValidator()
        self._latest_losses: dict[str, Tensor] = {}

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if batch_idx % _SYNC_INTERVAL_BATCHES == 0:
            self.synchronize_with_host()

    def on_train_epoch_end(self) -> None:
        self.synchronize_with_host()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.validator.raise_if_invalid()

    def synchronize_with_host(self) -> None:
        """Validate the accumulated value ranges, and copy the latest losses to the progress bar."""
        self.validator.raise_if_invalid()
        if self.trainer.progress_bar_callback:
            losses = {name: loss.item() for name, loss in self._latest_losses.items()}
            self.trainer.progress_bar_metrics.update(losses)

    @abstractmethod
    def compute_metrics(self, batch: Batch) -> dict[str, float]:
        """Return the validation metrics by name, each averaged over the images of `batch`."""

    def diagnose_failure(self, metrics: dict[str, float]) -> str | None:
        """Return a warning if `metrics`, from `compute_metrics`, show that training failed."""
        return None

    def validation_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_metrics("held_out", batch)

    def test_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_metrics("test", batch)

    def predict_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self(convert_images(batch))

    def _log_metrics(self, prefix: str, batch: Batch) -> None:
        metrics = {f"{prefix}/{name}": value for name, value in self.compute_metrics(batch).items()}
        self.log_dict(metrics, batch_size=len(get_images(batch)), sync_dist=True)

    def log_losses(self, losses: dict[str, Tensor], batch_size: int) -> None:
        epoch_options: dict[str, Any] = {"on_step": False, "on_epoch": True, "sync_dist": True}
        for name, loss in losses.items():
            self._latest_losses[f"loss/{name}"] = loss.detach()
            self.log(f"loss/{name}", loss)  # prog_bar=True would call item() in every step
            self.log(f"epoch_loss/{name}", loss, batch_size=batch_size, **epoch_options)

    def add_lr_schedule(
        self, optimizer: Optimizer, compute_factor: Callable[[int, int], float]
    ) -> OptimizerLRScheduler:
        """Scale the learning rate by `compute_factor(step, step_count)`, clamped to [0, 1].

        If the step count is unknown, the factor is 1.
        """
        step_count = self.trainer.estimated_stepping_batches

        def compute_clamped_factor(step: int) -> float:
            is_known = 0 < step_count < math.inf
            return min(max(compute_factor(step, int(step_count)), 0), 1) if is_known else 1

        schedule = LambdaLR(optimizer, compute_clamped_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def create_generator(self, batch_idx: int) -> torch.Generator:
        """Return a generator that differs between batches and ranks, and is equal after resume."""
        accumulation_index = batch_idx % self.trainer.accumulate_grad_batches
        entropy = [self.seed, self.global_step, self.global_rank, accumulation_index]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        return torch.Generator(self.device).manual_seed(seed)


class TrainingModule(BaseModule):
    """A module for `sparsegan train`. Its checkpoints load as the network that it exports.

    Attributes:
        kind: The stem of the weights file.
        network: The exported submodule.
        description: The metadata from which `network` is rebuilt.
    """

    kind: ClassVar[str]
    network: nn.Module
    description: dict[str, Any]

    @abstractmethod
    def configure_for_dataset(self, images: ImageSet) -> tuple[Self, ImageSet]:
        """Return a new module with settings inferred from `images`, and `images` preprocessed."""

    def render_preview(self, images: Tensor) -> Tensor | None:
        """Return a uint8 visualisation `(3, H, W)` of the outputs for uint8 `images`, or None."""
        return None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        header = {"kind": self.kind, "format_version": FORMAT_VERSION}
        checkpoint["sparsegan"] = header | self.description


def compute_one_cycle_factor(step: int, step_count: int, warmup: float) -> float:
    """Increase linearly to 1 over the fraction `warmup` of the steps, then decrease to 0."""
    return min((1 / warmup) * (step + 1) / step_count, (1 / (1 - warmup)) * (1 - step / step_count))


def validate_minimum(minimum: int, **values: float | None) -> None:
    """Raise ConfigError for the first of `values` that is neither None nor at least `minimum`."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise ConfigError(f"{name} must be >= {minimum}, got {value}.")
