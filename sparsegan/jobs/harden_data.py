"""Split the data of a hardening run into training, held-out and test images."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch

from sparsegan.config import HardenSettings
from sparsegan.data import ImageSet, open_source, select_indices
from sparsegan.data.crops import select_subset
from sparsegan.evaluation import training_overlap
from sparsegan.evaluation.batches import sample_batches
from sparsegan.evaluation.preflight import check_model
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.evaluation.task_loading import build_task
from sparsegan.runs.settings import PYTHON_OBJECT
from sparsegan.training.augmentation import shift_and_flip
from sparsegan.utils.errors import ConfigError, DataError, UserError

log = logging.getLogger("sparsegan")
_DEFAULT_MAX_IMAGES = 200  # in the held-out set, and in the test set
_MAX_HELD_OUT_FRACTION = 0.25  # of a class, unless held_out cannot be reached otherwise
_RECALL_IMAGES_PER_CLASS = 400
_MAX_RECALL_IMAGES = 4000
_MAX_AUGMENTATION_LOSS = 0.08  # as a fraction of the correct predictions


@dataclass
class DataSplit:
    """`training`, `held_out` and `test` are disjoint."""

    training: ImageSet
    held_out: ImageSet  # selects the checkpoint
    test: ImageSet  # compares the original and the hardened model
    recall_sample: ImageSet  # training images, equally many of each class where possible
    test_task: EvaluationTask | None  # None if `test` was held out of the training data

    def list_warnings(self) -> list[str]:
        return list(dict.fromkeys([*self.training.source.warnings, *self.test.source.warnings]))

    def list_notes(self, unseen_test_count: int) -> list[str]:
        """Return the summary's notes on the test images."""
        notes = []
        if overlap_count := len(self.test) - unseen_test_count:
            notes.append(
                f"{overlap_count:,} of {len(self.test):,} test images are also training or "
                "held-out images, and are excluded."
            )
        if not self.test_task:
            notes.append(
                "The test images were held out of --data. If the original model was trained on "
                "them, `Before` overestimates its accuracy: pass --test_data."
            )
        return notes


def split_images(task: EvaluationTask, settings: HardenSettings) -> DataSplit:
    """Split the task's images. The held-out set is stratified by class."""
    images, test_data, test_limit = task.images, settings.test_data, settings.test_limit
    if not images.labels:
        raise DataError("Expected labelled --data (class directories or a label file).")
    for name, count in {"held_out": settings.held_out, "test_limit": test_limit}.items():
        if count is not None and count < 1:
            raise ConfigError(f"{name} must be >= 1, got {count}.")
    default_count = min(max(len(images) // 10, 1), _DEFAULT_MAX_IMAGES)
    held_out_count = settings.held_out or default_count
    # The training images do not depend on whether the data has a test split.
    reserved_count = held_out_count + (0 if test_data else test_limit or default_count)
    if reserved_count >= len(images):
        raise DataError(
            f"Expected more than the {reserved_count} held-out and test images, got {len(images)}. "
            "Lower --held_out or --test_limit."
        )
    labels = np.array(images.labels)
    order = np.random.default_rng([task.settings.seed, 2]).permutation(len(images))
    ranks = _rank_within_class(labels[order])
    is_over_quota = ranks + 1 > _MAX_HELD_OUT_FRACTION * np.bincount(labels)[labels[order]]
    selected = np.lexsort((np.where(is_over_quota, -ranks, ranks), is_over_quota))[:held_out_count]
    order = np.concatenate([order[selected], np.delete(order, selected)])
    held_out_indices, test_indices, training_indices = np.split(
        order, [held_out_count, reserved_count]
    )
    ranks = _rank_within_class(labels[training_indices])
    sample_size = min((ranks < _RECALL_IMAGES_PER_CLASS).sum(), _MAX_RECALL_IMAGES)
    sample_indices = training_indices[ranks.argsort(kind="stable")[:sample_size]]

    test_task, limit = None, test_limit or _DEFAULT_MAX_IMAGES
    if test_data:
        test_task = _load_test_task(task, test_data, limit)
        if test_task is None:
            raise ConfigError(
                f"--test_data {test_data} is the training data. Omit it to hold out test images."
            )
    elif settings.split is None and settings.data != PYTHON_OBJECT:
        try:
            test_task = _load_test_task(task, task.settings.data, limit)
        except UserError as error:
            log.warning("Cannot use the test split of --data: %s", error)

    def select_images(indices: np.ndarray) -> ImageSet:
        return select_subset(images, sorted(indices.tolist()))

    return DataSplit(
        training=select_images(training_indices),
        held_out=select_images(held_out_indices),
        test=select_images(test_indices) if test_task is None else test_task.images,
        recall_sample=select_images(sample_indices),
        test_task=test_task,
    )


def compute_training_checksums(split: DataSplit, settings: HardenSettings) -> np.ndarray:
    """Return the checksums of the training and held-out images, of earlier hardening runs too."""
    weights_path = training_overlap.find_weights_file(settings.model, settings.weights)
    checksums = map(training_overlap.compute_image_checksums, (split.training, split.held_out))
    return np.concatenate([training_overlap.read_training_checksums(weights_path), *checksums])


def select_test_indices(split: DataSplit, training_checksums: np.ndarray) -> list[int]:
    """Validate the test images, and return the indices of those not in `training_checksums`."""
    is_seen = training_overlap.find_overlap(split.test, training_checksums)
    if is_seen.all():
        raise DataError(
            f"All {len(split.test)} test images are also training or held-out images, of this "
            "run or of the one that produced the weights. Pass --test_data with other images."
        )
    if split.test_task:
        try:
            check_model(split.test_task, False)
        except UserError as error:
            raise DataError(f"On the test images: {error}") from error
    return np.flatnonzero(~is_seen).tolist()


def _rank_within_class(labels: np.ndarray) -> np.ndarray:
    """Return, for each entry, the number of earlier entries with the same label."""
    order = labels.argsort(kind="stable")
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _load_test_task(task: EvaluationTask, spec: str, limit: int) -> EvaluationTask | None:
    """Return the task for the test images of `spec`, or None if they are the training data."""
    settings = replace(task.settings, data=spec, limit=limit, skip=0, split=None)
    source, training_source = open_source(spec, settings, "test"), task.images.source
    images = ImageSet(source, select_indices(source, settings), task.images.preprocess)
    has_same_ids = source.ids == training_source.ids
    if (
        has_same_ids
        and images.compute_digest() == replace(images, source=training_source).compute_digest()
    ):
        return None
    column = images.get_column("label")
    if not column:
        raise DataError(f"The test images of {spec} have no labels.")
    # An offset or an order that is inferred from the test labels is invalid if they lack a class.
    has_known_labels = set(column) <= set(training_source.sample_labels()[1])
    if source.class_names == training_source.class_names and (
        has_known_labels or spec == task.settings.data
    ):
        return replace(task, images=replace(images, labels=task.classes.map_labels(column)))
    return build_task(settings, task.device, task.model, images)


def is_augmentation_invariant(task: EvaluationTask, shift: int, flip: bool) -> bool:
    """Return whether the model keeps its accuracy under this augmentation.

    Digits and text are not invariant to flips, nor are aligned images to shifts.
    """
    generator = torch.Generator().manual_seed(0)
    augmented_count = clean_count = 0
    for batch in sample_batches(task.images, min(max(2**23 // task.shape.numel(), 32), 512)):
        labels = torch.tensor([task.images.get_label(index) for index in batch.indices])
        flipped = batch.images.flip(3) if flip else batch.images
        augmented = shift_and_flip(flipped, shift, False, generator).contiguous()
        clean_count += int((task.compute_logits(batch.images).argmax(1) == labels).sum())
        augmented_count += int((task.compute_logits(augmented).argmax(1) == labels).sum())
    return augmented_count >= (1 - _MAX_AUGMENTATION_LOSS) * clean_count
