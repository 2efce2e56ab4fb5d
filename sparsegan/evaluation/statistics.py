"""Rates, medians, their intervals, and paired tests."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from scipy.stats import binom, norm, quantile_test
from torch import Tensor

Z_95 = float(norm.ppf(0.975))


def compute_rate(count: float, total: float) -> float | None:
    return float(count / total) if total else None


def compute_wilson_interval(count: int, total: int) -> list[float] | None:
    """Return Wilson's 95% interval for a rate.

    SciPy's `binomtest` gives the same interval, but also computes a p-value, which is slow.
    """
    if not total:
        return None
    center = (count + Z_95**2 / 2) / (total + Z_95**2)
    radius = Z_95 * math.sqrt(count * (total - count) / total + Z_95**2 / 4) / (total + Z_95**2)
    return [
        float(center - radius) if count else 0.0,
        float(center + radius) if count < total else 1.0,
    ]


def compute_paired_interval(gained: int, lost: int, total: int) -> list[float] | None:
    """Return Agresti and Min's (2005) 95% interval for the difference of two paired rates.

    `gained` and `lost` count the discordant pairs of each kind, and may both be 0.
    """
    center = (gained - lost) / (total + 2)
    radius = 1.96 * math.sqrt(gained + lost + 1 - (gained - lost) * center) / (total + 2)
    return [max(center - radius, -1.0), min(center + radius, 1.0)] if total else None


@cache
def compute_mcnemar_p_value(gained: int, lost: int) -> float:
    """Return the p-value of McNemar's exact two-sided test on the discordant pair counts."""
    return min(2 * float(binom.cdf(min(gained, lost), gained + lost, 0.5)), 1.0)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values for multiple testing (Holm, 1979).

    >>> apply_holm_correction([0.04, 0.01, 0.03])
    [0.06, 0.03, 0.06]
    """
    scaled = np.sort(p_values) * np.arange(len(p_values), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(np.argsort(p_values))].tolist()


def convert_to_finite_or_none(value: float | Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None


def compute_median(values: Tensor) -> Tensor:
    """Return the mean of the two middle values, or NaN for an empty tensor.

    `torch.median` returns the lower one, and `torch.quantile` returns NaN for infinite values.
    """
    ordered, count = values.sort().values, len(values)
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2 if count else values.mean()


def compute_median_interval(values: Tensor) -> list[float | None] | None:
    """Return the distribution-free 95% interval of the median, which needs at least 6 values."""
    if len(values) < 6:
        return None
    return list(map(convert_to_finite_or_none, quantile_test(values.numpy()).confidence_interval()))


def compute_macro_scores(predictions: Tensor, labels: Tensor) -> dict[str, float | None]:
    """Return precision, recall and F1, averaged over the classes that occur in `labels`.

    torchmetrics computes them in float32, and also averages over classes that are only predicted.
    """
    if not len(labels):
        return dict.fromkeys(("precision", "recall", "f1"))
    classes, class_indices = torch.cat([predictions, labels]).long().unique(return_inverse=True)
    predictions, labels = class_indices.chunk(2)
    groups = labels[predictions == labels], predictions, labels
    counts = torch.stack([group.bincount(minlength=len(classes)) for group in groups]).double()
    true_positives, predicted_positives, support = counts[:, counts[2] > 0]
    scores = {
        "precision": true_positives / predicted_positives.clamp(min=1),
        "recall": true_positives / support,
        "f1": 2 * true_positives / (predicted_positives + support),
    }
    return {name: score.mean().item() for name, score in scores.items()}
