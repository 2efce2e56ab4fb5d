"""The ratio of an attack's pixel counts to each image's smallest known count."""

from collections.abc import Iterable

import torch
from torch import Tensor

FAILURE_RATIO = 1000  # a failure counts as this many times the best


def compute_best_counts(results: Iterable[Tensor]) -> Tensor:
    """Return each image's smallest count. A count is infinite where the attack failed."""
    return torch.stack(list(results)).amin(0)


def compute_regret(counts: Tensor, best: Tensor) -> tuple[float, float]:
    """Return the geometric mean of `counts / best`, and the fraction of outliers.

    An outlier is above 2 * best and at least best + 3. Images that no attack fooled are excluded.

    >>> compute_regret(torch.tensor([1.0, 16.0]), torch.tensor([1.0, 4.0]))
    (2.0, 0.5)
    """
    counts, best = counts[best.isfinite()].double(), best[best.isfinite()].double()
    counts = counts.where(counts.isfinite(), FAILURE_RATIO * best)
    is_outlier = (counts > 2 * best) & (counts >= best + 3)
    return round((counts / best).log().mean().exp().item(), 6), is_outlier.double().mean().item()
