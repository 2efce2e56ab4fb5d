"""Paired tests of clean and robust accuracy between two results on the same images."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparsegan.evaluation.statistics import (
    apply_holm_correction,
    compute_mcnemar_p_value,
    compute_paired_interval,
    compute_rate,
)

SIGNIFICANCE_LEVEL = 0.05


def compute_paired_accuracy(
    before: ArrayLike, after: ArrayLike, at: Sequence[int]
) -> list[dict[str, Any]]:
    """Return a row for clean accuracy (size 0), then one for robust accuracy at each size in `at`.

    `p` is from McNemar's exact two-sided test. For the sizes in `at`, `corrected_p` has Holm's
    correction over those sizes. `significant` is `corrected_p < SIGNIFICANCE_LEVEL`.

    Args:
        before: `Outcomes.min_adversarial_size`, shape `(N,)`. NaN excludes the image.
        after: The same for the second result.

    >>> clean, five = compute_paired_accuracy([2] * 8 + [0, 9], [7] * 8 + [0, 9], at=[5])
    >>> five["before"], five["after"], five["p"], five["significant"]
    (0.1, 0.9, 0.0078125, True)
    """
    sizes = _stack_complete_columns(before, after)
    rows = [_compare_at_size(sizes, size) for size in (0, *at)]
    _add_corrected_p_values(rows)
    return rows


def compute_paired_class_accuracy(
    before: ArrayLike, after: ArrayLike, labels: ArrayLike, at: Sequence[int]
) -> dict[int, list[dict[str, Any]]]:
    """Return the rows of `compute_paired_accuracy` for each label.

    Holm's correction is over all classes for clean accuracy, and over all classes and sizes for
    robust accuracy.

    >>> rows = compute_paired_class_accuracy([5] * 14, [5] * 7 + [0] * 7, [0] * 7 + [1] * 7, [])
    >>> [(clean["after"], clean["significant"]) for (clean,) in rows.values()]
    [(1.0, False), (0.0, True)]
    """
    columns, rows_by_label = _stack_complete_columns(before, after, labels), {}
    for label in np.unique(columns[2]):
        sizes = columns[:2, columns[2] == label]
        rows_by_label[int(label)] = [_compare_at_size(sizes, size) for size in (0, *at)]
    _add_corrected_p_values([row for rows in rows_by_label.values() for row in rows])
    return rows_by_label


def _stack_complete_columns(*arrays: ArrayLike) -> np.ndarray:
    """Stack arrays of shape `(N,)`, and drop the columns that contain NaN."""
    stacked = np.stack([np.asarray(array, float) for array in arrays])
    return stacked[:, ~np.isnan(stacked).any(0)]


def _compare_at_size(min_adversarial_sizes: np.ndarray, size: int) -> dict[str, Any]:
    was_robust, is_robust = min_adversarial_sizes > size
    gained, lost = int((is_robust & ~was_robust).sum()), int((was_robust & ~is_robust).sum())
    image_count = len(is_robust)
    return {
        "size": int(size),
        "images": image_count,
        "before": compute_rate(was_robust.sum(), image_count),
        "after": compute_rate(is_robust.sum(), image_count),
        "change": compute_rate(gained - lost, image_count),
        "interval": compute_paired_interval(gained, lost, image_count),
        "gained": gained,
        "lost": lost,
        "p": compute_mcnemar_p_value(gained, lost),
    }


def _add_corrected_p_values(rows: list[dict[str, Any]]) -> None:
    """Apply Holm's correction to the clean rows, and separately to the robust rows."""
    for family in ([x for x in rows if not x["size"]], [x for x in rows if x["size"]]):
        for row, p_value in zip(
            family, apply_holm_correction([x["p"] for x in family]), strict=True
        ):
            row |= {"corrected_p": p_value, "significant": p_value < SIGNIFICANCE_LEVEL}


def get_min_discordant_pairs(test_count: int) -> int:
    """Return the smallest count of lost images that is significant among `test_count` tests.

    >>> get_min_discordant_pairs(1), get_min_discordant_pairs(5)
    (6, 8)
    """
    threshold = SIGNIFICANCE_LEVEL / max(test_count, 1)
    return next(
        count for count in itertools.count() if compute_mcnemar_p_value(0, count) < threshold
    )
