"""The DataModule of training jobs. A batch depends only on the seed, the step and the rank."""

import itertools

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from sparsegan.data import ImageSet
from sparsegan.data.crops import Batch, CropBatches, select_subset
from sparsegan.data.workers import defer_stop_signals, get_worker_options
from sparsegan.training.base import validate_minimum
from sparsegan.training.loader_defaults import choose_worker_count
from sparsegan.utils.lightning_bases import LightningDataModule


class TrainingDataModule(LightningDataModule):
    """Provides an infinite stream of training batches, and a fixed held-out sample."""

    def __init__(
        self,
        images: ImageSet,
        crop_size: int | None,
        batch_size: int,
        seed: int,
        workers: int | None = 0,
        held_out_count: int | None = None,
        balance_classes: bool = False,
    ) -> None:
        super().__init__()
        validate_minimum(1, batch_size=batch_size)
        indices = np.random.default_rng([seed, 0]).permutation(len(images)).tolist()
        held_out_count = min(len(images) // 20, 500) if held_out_count is None else held_out_count
        training_set = select_subset(images, sorted(indices[held_out_count:]))
        self.crops = CropBatches(training_set, crop_size, batch_size, seed, balance_classes)
        # If no image is held out, validation uses the training images.
        validation_set = select_subset(images, sorted(indices[:held_out_count] or indices))
        self.held_out = CropBatches(validation_set, crop_size, max(held_out_count, 64), seed)[0]
        self._batch_bytes, self._worker_count = self.held_out[0][0].numel() * batch_size, workers

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer, worker_count = self.trainer, self._worker_count
        assert trainer
        consumed_count = trainer.global_step * trainer.accumulate_grad_batches * trainer.world_size
        sampler = itertools.count(consumed_count + trainer.global_rank, trainer.world_size)
        device = trainer.strategy.root_device
        if worker_count is None:
            worker_count = choose_worker_count(device, trainer.num_devices, self._batch_bytes)
        options = {**get_worker_options(worker_count), "pin_memory": device.type == "cuda"}
        return DataLoader(
            self.crops, None, sampler=sampler, worker_init_fn=defer_stop_signals, **options
        )

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(TensorDataset(*self.held_out), 64)
