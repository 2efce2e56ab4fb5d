"""Train a victim classifier on any labelled data."""

from dataclasses import replace
from functools import partial
from typing import Literal, Self

import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from sparsegan.data import ImageSet
from sparsegan.data.classes import CIFAR10_CLASSES
from sparsegan.data.crops import CropBatches
from sparsegan.data.names import parse_integer
from sparsegan.distortion.networks import convert_to_unit_range
from sparsegan.models.cifar import NETWORKS
from sparsegan.models.specs import build_builtin_classifier
from sparsegan.training.augmentation import shift_and_flip
from sparsegan.training.base import TrainingModule, compute_one_cycle_factor
from sparsegan.training.batches import Batch, BatchValidator, split_batch
from sparsegan.utils.errors import ConfigError, DataError

_MAX_LABEL = 99_999


class ImageClassifier(TrainingModule):
    """A CIFAR-size network, trained with SGD on a one-cycle schedule.

    A batch is images `(N, C, H, W)`, as uint8 or as floats in [0, 1], and labels `(N,)`.
    `sparsegan train` infers the last five arguments from the data if they are None.

    Args:
        architecture: Network architecture.
        width: Multiplier of the network's channel counts.
        size: Side length that images are resized to.
        lr: Peak learning rate.
        weight_decay: SGD's weight decay.
        shift: Maximum random translation of training images, in pixels.
        flip: Flip training images horizontally with probability 0.5. Disable for digits and text.
        class_names: Class names in index order, or `cifar10`.
        num_classes: Number of classes. If None, the length of `class_names`, or 10.
        channels: Number of input channels, 1 or 3. If None, 3.
        mean: Per-channel mean of the normalisation inside the network. If None, 0.5.
        std: Per-channel standard deviation of that normalisation. If None, 0.25.
    """

    kind = "classifier"

    def __init__(
        self,
        architecture: Literal["nin", "alexnet", "resnet18", "vgg16"] = "nin",
        width: float = 1.0,
        size: int = 32,
        lr: float = 0.1,
        weight_decay: float = 1e-3,
        shift: int = 3,
        flip: bool = True,
        class_names: list[str] | Literal["cifar10"] | None = None,
        num_classes: int | None = None,
        channels: int | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        if architecture not in NETWORKS:
            raise ConfigError(f"architecture must be in {list(NETWORKS)}, got {architecture!r}.")
        if channels not in (None, 1, 3):
            raise ConfigError(f"channels must be 1 or 3, got {channels}.")
        names = CIFAR10_CLASSES if class_names == "cifar10" else class_names
        self._class_names = [str(name) for name in names or range(num_classes or 10)]
        self._channels, class_count = channels or 3, len(self._class_names)
        if num_classes not in (None, class_count) or class_count < 2:
            raise ConfigError(
                "Expected num_classes == len(class_names) >= 2, got "
                f"num_classes={num_classes} and {class_count} class names."
            )
        normalization = {"mean": list(mean or [0.5]), "std": list(std or [0.25])}
        self.description = {
            "architecture": {"name": architecture, "width": width},
            "class_names": self._class_names,
            "preprocessing": {"size": [size, size], "channels": self._channels, **normalization},
        }
        self.network = build_builtin_classifier(self.description)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Return logits `(N, classes)` for images `(N, C, H, W)`, uint8 or float in [0, 1]."""
        return self.network(self._preprocess_images(images))

    def _preprocess_images(self, images: Tensor) -> Tensor:
        """Return images in [0, 1] with the network's size, channel count and dtype."""
        if images.shape[1] > self._channels:
            raise DataError(f"Expected images of channels={self._channels}, got {images.shape[1]}.")
        images, size = convert_to_unit_range(images), self.hparams.size
        if images.shape[2:] != (size, size):
            resized = v2.functional.resize(images, [size], v2.InterpolationMode.BICUBIC)
            images = v2.functional.center_crop(resized, [size, size]).clamp(0, 1)
        return images.expand(-1, self._channels, -1, -1).to(self.dtype)

    def _preprocess_batch(self, batch: Batch, validator: BatchValidator) -> tuple[Tensor, Tensor]:
        images, labels = split_batch(batch)
        images = self._preprocess_images(validator.convert_images(images))
        return images, validator.convert_labels(labels, images, len(self._class_names))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = self._preprocess_batch(batch, self.validator)
        rng = self.create_generator(batch_idx)
        images = shift_and_flip(images, self.hparams.shift, self.hparams.flip, rng)
        loss = F.cross_entropy(self.network(images), labels)
        self.log_losses({"classifier": loss}, len(images))
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        lr, decay = self.hparams.lr, self.hparams.weight_decay
        optimizer = torch.optim.SGD(self.parameters(), lr, 0.9, weight_decay=decay, nesterov=True)
        return self.add_lr_schedule(optimizer, partial(compute_one_cycle_factor, warmup=0.2))

    def compute_metrics(self, batch: Batch) -> dict[str, float]:
        images, labels = self._preprocess_batch(batch, BatchValidator())  # validates immediately
        logits = torch.cat([self.network(chunk) for chunk in images.split(64)]).float()
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"accuracy": accuracy.item(), "loss": F.cross_entropy(logits, labels).item()}

    def configure_for_dataset(self, images: ImageSet) -> tuple[Self, ImageSet]:
        options = {name: value for name, value in self.hparams.items() if value is not None}
        has_classes = "class_names" in options or "num_classes" in options
        labels, class_names = _encode_labels(images, self._class_names if has_classes else None)
        preprocess = replace(images.preprocess, size=(options["size"],) * 2, channels=3)
        sample = CropBatches(replace(images, preprocess=preprocess), None, 256, 0)[0][0] / 255
        channels = options.setdefault("channels", 1 if (sample == sample[:, :1]).all() else 3)
        std, mean = torch.std_mean(sample[:, :channels], (0, 2, 3))
        options = {"mean": mean.tolist(), "std": std.clamp_min(0.01).tolist(), **options}
        module = type(self)(**{**options, "class_names": class_names})
        preprocess = replace(preprocess, channels=channels)
        return module, replace(images, preprocess=preprocess, labels=labels)


def _encode_labels(images: ImageSet, names: list[str] | None) -> tuple[list[int], list[str]]:
    """Return the labels as class indices, and the class names. `names` apply to integer labels."""
    column = images.get_column("label")
    if column is None:
        raise DataError("A classifier needs labelled data: class directories or a label file.")
    labels = [index for label in column if (index := parse_integer(label)) is not None]
    if len(labels) == len(column):
        low, high = min(labels), max(labels)
        if low < 0 or high > _MAX_LABEL:
            raise DataError(f"Expected labels in [0, {_MAX_LABEL}], got [{low}, {high}].")
        names = names or images.source.class_names or list(map(str, range(high + 1)))
        if high >= len(names):
            raise DataError(f"Expected labels < num_classes={len(names)}, got {high}.")
    else:
        names = sorted(set(column))
        index_by_name = {name: index for index, name in enumerate(names)}
        labels = [index_by_name[label] for label in column]
    if len(set(labels)) < 2:
        raise DataError("Expected at least 2 classes in the data, got 1.")
    return labels, list(names)
