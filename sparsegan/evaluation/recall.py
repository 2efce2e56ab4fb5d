"""Compare two models on the same images, class by class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsegan.evaluation.per_class import nest_cells
from sparsegan.evaluation.statistics import compute_paired_interval


@dataclass(frozen=True)
class RecallDrop:
    """The clean recall of class `label` on `image_count` images, before and after."""

    label: int
    image_count: int
    before: float
    after: float

    def describe(self, class_names: Sequence[str]) -> str:
        return (
            f"the recall of class {class_names[self.label]} fell from {self.before:.0%} to "
            f"{self.after:.0%} on {self.image_count:,} images"
        )


def compute_balanced_accuracy(is_correct: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean accuracy of the classes that occur in `labels`.

    >>> compute_balanced_accuracy(np.array([1, 1, 1, 0]), np.array([0, 0, 0, 1]))
    0.5
    """
    counts = np.bincount(labels)
    return float((np.bincount(labels, is_correct)[counts > 0] / counts[counts > 0]).mean())


def find_recall_drops(
    labels: np.ndarray, was_correct: np.ndarray, is_correct: np.ndarray, max_drop: float
) -> list[RecallDrop]:
    """Return the classes whose recall fell by more than `max_drop`, the largest drop first.

    A drop counts if its entire paired 95% interval exceeds `max_drop`.
    """
    drops = []
    for label in np.unique(labels).tolist():
        before, after = was_correct[labels == label], is_correct[labels == label]
        gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
        interval = compute_paired_interval(gained, lost, len(before))
        if interval and interval[1] < -max_drop:
            drops.append(RecallDrop(label, len(before), float(before.mean()), float(after.mean())))
    return sorted(drops, key=lambda drop: drop.after - drop.before)


def summarize_classes(
    labels: np.ndarray, sizes: dict[str, np.ndarray], at: Sequence[int], class_names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return each class's image count, and its clean and robust accuracy under each key of `sizes`.

    `sizes` holds the size that fools each image: 0 if it is misclassified, infinite if it resists.
    """

    def compute_accuracies(class_sizes: np.ndarray) -> dict[str, Any]:
        robust = {str(size): float((class_sizes > size).mean()) for size in at}
        return {"clean_accuracy": float((class_sizes > 0).mean()), "robust_accuracy_at": robust}

    return {
        class_names[label]: {
            "images": int((labels == label).sum()),
            **{key: compute_accuracies(values[labels == label]) for key, values in sizes.items()},
        }
        for label in np.unique(labels).tolist()
    }


def count_confusions(
    labels: np.ndarray, predictions: np.ndarray, class_names: Sequence[str]
) -> dict[str, dict[str, int]]:
    """Return the non-zero entries of the confusion matrix, as `counts[label][prediction]`."""
    return nest_cells(Counter(zip(labels.tolist(), predictions.tolist(), strict=True)), class_names)
