"""A callback that logs the robust accuracy of any LightningModule that classifies images."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

from sparsegan.attacks import Attack
from sparsegan.config import parse_sizes
from sparsegan.data.names import find_column
from sparsegan.engine.problem.randomness import RandomStreams
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.models import Classifier
from sparsegan.models.modes import restore_caches
from sparsegan.training import robustness
from sparsegan.training.base import BaseModule, validate_minimum
from sparsegan.training.batches import convert_labelled_batch
from sparsegan.training.input_check import InputCheck
from sparsegan.utils.errors import ConfigError, DataError
from sparsegan.utils.lightning_bases import Callback

_IMAGE_KEYS = ("images", "image", "img", "pixel_values", "x")
_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_INPUT_CHECK_IMAGES = 8
_RANGE_TOLERANCE = 0.01  # for rounding errors of half-precision images


class RobustnessMonitor(Callback):
    """Logs `clean_accuracy` and `robust_accuracy_at/K` after each validation, or else each epoch.

    It attacks the distinct images with the lowest content hashes, so the sample does not depend on
    the order, the batch size or the number of ranks. The model and the random state are unchanged.

    Args:
        at: Perturbation sizes K.
        images: Number of images to attack, over all ranks.
        attack: If None, GreedySwap with a budget of 500 passes per image.
        mean: Per-channel mean, if the DataLoader yields normalised images.
        std: Per-channel standard deviation, if the DataLoader yields normalised images.
        model: Name of the submodule that returns logits, if `forward` does not.
        unpack: Maps a batch to images `(N, C, H, W)` and labels `(N,)`. Not needed for a tuple that
            starts with them, or for a dict with conventional keys.
        preprocess: The transform that the step applies to the images before it calls the model.
        check_inputs: Raise if the model's inputs in the first step differ from the monitor's.
    """

    def __init__(
        self,
        at: Sequence[int] | int = (1, 3, 5, 10),
        images: int = 128,
        attack: Attack | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        model: str = "",
        unpack: Callable[[Any], tuple[Tensor, Tensor]] | None = None,
        preprocess: Callable[[Tensor], Tensor] | None = None,
        check_inputs: bool = True,
    ) -> None:
        validate_minimum(1, images=images)
        self.at, self.image_count, self.submodule_name = parse_sizes(at), images, model
        self.mean, self.std = (None if x is None else list(map(float, x)) for x in (mean, std))
        self.unpack = unpack or _unpack_batch
        self.attack = copy(attack or robustness.build_check_attack(self.at))
        self.attack.at = self.at
        if untested := [size for size in self.at if size not in self.attack.get_tested_sizes()]:
            raise ConfigError(f"{type(self.attack).__name__} does not test at={untested}.")
        self._sample: dict[int, tuple[Tensor, Tensor]] = {}  # image and label by content hash
        self._is_loader_uint8 = False
        self.preprocess, self._needs_input_check = preprocess, check_inputs
        self._input_check: InputCheck | None = None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sample = {}

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == 0:
            self._observe_batch(pl_module, batch)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._finish_input_check(allow_augmentation=False)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:  # Lightning discards the metrics of a sanity check
            self._log_robust_accuracy(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not trainer.enable_validation:
            self._observe_batch(pl_module, batch)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._finish_input_check(allow_augmentation=True)

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self._input_check:
            self._input_check.remove_hooks()
            self._input_check = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._log_robust_accuracy(trainer, pl_module)

    @contextmanager
    def _open_classifier(self, pl_module: LightningModule) -> Iterator[Classifier]:
        """Yield the classifier for images in [0, 1], then restore the random state and caches."""
        network = pl_module.get_submodule(self.submodule_name)
        with isolate_rng(), torch.inference_mode(False), restore_caches(pl_module):
            model = Classifier(_LoaderFormatModel(network, self._is_loader_uint8, self.preprocess))
            model.set_normalization(self.mean, self.std)
            yield model

    def _observe_batch(self, pl_module: LightningModule, batch: Any) -> None:
        """Update the sample from `batch`. On the first batch, start the input check."""
        images, labels = self.unpack(batch)
        self._is_loader_uint8 = images.dtype == torch.uint8
        images, labels = convert_labelled_batch((self._denormalize_images(images), labels))
        indices = {key: index for index, key in enumerate(RandomStreams(images, 0).keys.tolist())}
        keys = sorted({*self._sample, *indices})[: self.image_count]
        for key in set(keys) - self._sample.keys():
            self._sample[key] = images[indices[key]].clone(), labels[indices[key]].clone()
        self._sample = {key: self._sample[key] for key in keys}
        # The steps of a BaseModule apply the same preprocessing as its `forward`.
        if self._needs_input_check and not isinstance(pl_module, BaseModule):
            self._needs_input_check, images = False, images[:_INPUT_CHECK_IMAGES]
            with self._open_classifier(pl_module) as model:
                victim = VictimModel(model, images.shape[1:], len(images))
                call_model = partial(victim.compute_logits, images.clone())
                network = pl_module.get_submodule(self.submodule_name)
                self._input_check = InputCheck(network, call_model)

    def _finish_input_check(self, *, allow_augmentation: bool) -> None:
        check, self._input_check = self._input_check, None
        if check:
            check.raise_on_mismatch(allow_augmentation=allow_augmentation)

    def _denormalize_images(self, images: Tensor) -> Tensor:
        if not images.is_floating_point():
            return images
        images = images.detach().float()
        std = images.new_tensor(self.std or [1.0]).view(-1, 1, 1)
        images = images * std + images.new_tensor(self.mean or [0.0]).view(-1, 1, 1)
        low, high = map(float, images.aminmax())
        if not (low >= -_RANGE_TOLERANCE and high <= 1 + _RANGE_TOLERANCE):
            raise DataError(
                f"Expected images in [0, 1], got [{low:.3g}, {high:.3g}]. Pass the DataLoader's "
                "normalisation as RobustnessMonitor(mean=..., std=...)."
            )
        return images.clamp(0, 1)

    def _log_robust_accuracy(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sample, self._sample = self._sample, {}
        rank_by_key = dict(_all_gather_items(trainer, [(x, trainer.global_rank) for x in sample]))
        pairs_by_shape = defaultdict(list)
        for key in sorted(rank_by_key)[: self.image_count]:
            if rank_by_key[key] == trainer.global_rank:
                pairs_by_shape[sample[key][0].shape].append(sample[key])
        sizes = []
        with self._open_classifier(pl_module) as model:
            for pairs in pairs_by_shape.values():
                images, labels = map(torch.stack, zip(*pairs, strict=True))
                result = robustness.run_attack_quietly(self.attack, model, images, labels)
                sizes += robustness.get_adversarial_sizes(result).tolist()
        if sizes := _all_gather_items(trainer, sizes):
            for k in (0, *self.at):
                name = f"robust_accuracy_at/{k}" if k else "clean_accuracy"
                pl_module.log(name, sum(size > k for size in sizes) / len(sizes), sync_dist=True)


class _LoaderFormatModel(nn.Module):
    """Converts images to the loader's dtype, applies `preprocess`, and calls `model`.

    GreedySwap approximates the gradient of the rounding to uint8.
    """

    def __init__(
        self, model: nn.Module, is_uint8: bool, preprocess: Callable[[Tensor], Tensor] | None
    ) -> None:
        super().__init__()
        self.model, self.is_uint8, self.preprocess = model, is_uint8, preprocess

    def forward(self, images: Tensor) -> Any:
        if self.is_uint8:
            images = (images.float() * 255).round().byte()
        return self.model(images if self.preprocess is None else self.preprocess(images))


def _unpack_batch(batch: Any) -> tuple[Tensor, Tensor]:
    if isinstance(batch, Mapping):
        keys = find_column(batch, _IMAGE_KEYS), find_column(batch, _LABEL_KEYS)
        batch = [batch[key] for key in keys if key]
    if not (isinstance(batch, tuple | list) and len(batch) >= 2 and isinstance(batch[0], Tensor)):
        raise DataError("Expected batches of (images, labels). Set RobustnessMonitor(unpack=...).")
    return batch[0], batch[1]


def _all_gather_items[T](trainer: Trainer, items: list[T]) -> list[T]:
    """Concatenate the `items` of all ranks, whose lengths may differ."""
    items_by_rank = [items] * trainer.world_size
    if trainer.world_size > 1:
        with torch.inference_mode(False):
            dist.all_gather_object(items_by_rank, items)
    return list(chain.from_iterable(items_by_rank))
