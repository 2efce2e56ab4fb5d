"""Target classes chosen by a rule, among the classes that the model can predict."""

import torch
from torch import Tensor

MASKED_LOGIT = -5e3  # models mask a class by setting or adding -1e4, -1e9 or -inf


def find_masked_classes(logits: Tensor) -> Tensor:
    """Return a bool tensor `(classes,)`: true where no row of `logits` allows the class.

    A model that allows only one class per image returns labels, and masks none.
    """
    is_allowed = logits > MASKED_LOGIT
    if not (is_allowed.sum(1) > 1).any():
        return torch.zeros(logits.shape[1], dtype=torch.bool)
    return ~is_allowed.any(0)


def draw_random_targets(labels: Tensor, draws: Tensor, masked_classes: Tensor) -> Tensor:
    """Map `draws` in [0, 1) uniformly to the classes that are neither masked nor the label."""
    class_count = len(masked_classes)
    candidates = (labels[:, None] + torch.arange(1, class_count)) % class_count
    ranks = (~masked_classes[candidates]).cumsum(1)
    drawn_ranks = (draws.double() * ranks[:, -1]).long() + 1
    return candidates.gather(1, torch.searchsorted(ranks, drawn_ranks[:, None]))[:, 0]


def select_least_likely(labels: Tensor, logits: Tensor, masked_classes: Tensor) -> Tensor:
    """Return the class with the lowest logit that is neither masked nor the label."""
    allowed_logits = logits.masked_fill(masked_classes, torch.inf)
    return allowed_logits.scatter(1, labels[:, None], torch.inf).argmin(1)
