"""The model and images of a run, with labels and targets as the model's class indices."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import AttackSettings
from sparsegan.criteria import Criterion, Misclassification
from sparsegan.data import ImageSet
from sparsegan.data.annotations import Annotations, collate_annotations
from sparsegan.data.classes import ClassMapping
from sparsegan.data.masks import Masks
from sparsegan.data.source import sample_indices
from sparsegan.engine.problem.randomness import RandomStreams
from sparsegan.evaluation.batches import AttackBatch, DecodedBatch, load_batches, sample_batches
from sparsegan.evaluation.inference import compute_exact_logits
from sparsegan.evaluation.targets import (
    draw_random_targets,
    find_masked_classes,
    select_least_likely,
)
from sparsegan.evaluation.views import TaskView, get_view_class
from sparsegan.models import Classifier
from sparsegan.utils.errors import ModelError, UserError

log = logging.getLogger("sparsegan")
TARGET_RULES = (None, "random", "least-likely")
SMALL_BATCH_SIZE, SAMPLE_SIZE = 4, 128  # preflight uses only these batch sizes, and 1


@dataclass(frozen=True)
class EvaluationTask:
    """The model, data and settings of a run, from `load_task`."""

    settings: AttackSettings  # including the values inferred from the model and the data
    device: torch.device
    model: Classifier  # on `device`
    images: ImageSet  # any labels are the model's class indices
    classes: ClassMapping
    first_image: Tensor  # an image on which the model does not raise
    first_logits: Tensor
    masks: Masks | None = None
    targets: list[int] | None = None  # explicit targets; None under one of `TARGET_RULES`
    inferred_options: tuple[str, ...] = ()  # fields of `settings` that the user did not set
    images_before_exclusion: ImageSet | None = None  # set if training images were excluded
    criterion: Criterion = field(default_factory=Misclassification)
    annotations: Annotations | None = None

    @property
    def is_classification(self) -> bool:
        """Whether the criterion is `Misclassification`, whose records have predicted classes."""
        return type(self.criterion) is Misclassification

    @property
    def is_labelled(self) -> bool:
        return bool(self.images.labels) or self.annotations is not None

    @cached_property
    def class_names(self) -> list[str]:
        names = None if self.annotations is None else self.annotations.class_names
        return list(names or self.classes.get_names())

    @cached_property
    def view(self) -> TaskView:
        return get_view_class(self.criterion.task)(self.criterion, self.class_names)

    @property
    def shape(self) -> torch.Size:
        return self.first_image.shape

    @property
    def sample_size(self) -> int:
        """The number of images that preflight classifies in one batch."""
        return min(max(2**23 // self.shape.numel(), 2), SAMPLE_SIZE)

    @cached_property
    def masked_classes(self) -> Tensor:
        """A bool tensor `(classes,)`: true where the model masks the class for all images."""
        masked = find_masked_classes(self.first_logits[None])
        masked &= self.is_classification
        if masked.any():
            batches = sample_batches(self.images, self.sample_size)
            logits = torch.cat([self.compute_logits(batch.images) for batch in batches])
            masked &= find_masked_classes(logits)
        return masked

    def add_warning(self, message: str) -> None:
        """Log `message` and list it in the summary's warnings, once."""
        if message not in self.images.source.warnings:
            log.warning("%s", message)
            self.images.source.warnings.append(message)

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits `(N, classes)`, which are NaN for an image that the model raises on."""
        with suppress(ModelError):
            return compute_exact_logits(self.model, images, self.device, self.criterion)
        if len(images) > 1:
            return torch.cat([self.compute_logits(half) for half in images.chunk(2)])
        self.check_model()
        return torch.full((1, len(self.first_logits)), torch.nan)

    def check_model(self) -> None:
        """Raise ModelError if the model now fails on `first_image`, which it accepted before."""
        compute_exact_logits(self.model, self.first_image[None], self.device, self.criterion)

    def sample_full_dataset(self, count: int) -> ImageSet:
        """Return up to `count` images of the full dataset, or the task's if those are no fewer."""
        positions = sample_indices(len(self.images.source.ids), count)
        if len(positions) <= len(self.images):
            return self.images
        sample = replace(self.images, positions=positions, labels=None)
        if not self.images.labels:
            return sample
        with suppress(UserError):  # the labels of unselected images need not be valid
            if column := sample.get_column("label"):
                return replace(sample, labels=self.classes.map_labels(column))
        return self.images

    def get_labels_and_targets(
        self, batch: DecodedBatch, logits: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return a batch's labels and targets. Unlabelled images get the model's predictions."""
        rule, all_labels = self.settings.targets, self.images.labels
        if logits is None:
            needs_logits = not all_labels or rule == "least-likely"
            logits = self.compute_logits(batch.images) if needs_logits else torch.empty(0)
        labels = (
            torch.tensor([all_labels[i] for i in batch.indices]) if all_labels else logits.argmax(1)
        )
        if rule == "random":
            streams = RandomStreams(batch.images, self.settings.seed)
            draws = streams.draw_uniform(torch.arange(len(labels)))
            return labels, draw_random_targets(labels, draws, self.masked_classes)
        if rule == "least-likely":
            return labels, select_least_likely(labels, logits, self.masked_classes)
        if self.targets:
            return labels, torch.tensor([self.targets[index] for index in batch.indices])
        return labels, None

    def compute_annotation_digest(self) -> str | None:
        return None if self.annotations is None else self.annotations.compute_digest()

    def read_annotations(self, indices: Sequence[int]) -> Any:
        """Return the annotations or the labels of images of one shape, or None without either."""
        if self.annotations is not None:
            return collate_annotations([self.annotations[index] for index in indices])
        labels = self.images.labels
        return torch.tensor([labels[index] for index in indices]) if labels else None

    def build_attack_batch(self, batch: DecodedBatch) -> AttackBatch:
        ids = [self.images.get_id(index) for index in batch.indices]
        if batch.error:
            labels = self.read_annotations(batch.indices) if self.is_classification else None
            return AttackBatch(batch.indices, ids, batch.images, labels, error=batch.error)
        if self.is_classification:
            labels, targets = self.get_labels_and_targets(batch)
        else:
            labels, targets = self.read_annotations(batch.indices), None
        return AttackBatch(batch.indices, ids, batch.images, labels, targets, batch.masks)

    def iter_batches(self, indices: Sequence[int]) -> Iterator[DecodedBatch]:
        """Yield the images at `indices`, decoding about 4 MiB at a time."""
        size = max(2**22 // self.shape.numel(), 1)
        for start in range(0, len(indices), size):
            yield from load_batches(self.images, indices[start : start + size], self.masks)
