"""The robustness metrics as a torchmetrics Metric."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from sparsegan.evaluation.outcomes import (
    DEFAULT_SIZE_THRESHOLDS,
    Outcomes,
    compute_robustness_metrics,
)


class RobustnessMetrics(Metric):
    """Clean accuracy, robust accuracy, success rates and sizes, over all batches and ranks.

    Robust accuracy at size k is the fraction of the evaluated images that are classified correctly
    and not fooled by a perturbation of size at most k.

    >>> from sparsegan.attacks import GreedyFool
    >>> model, images = torch.nn.Flatten(), torch.tensor([[[[0.9, 0.1]]], [[[0.8, 0.3]]]])
    >>> metrics, labels = RobustnessMetrics(), torch.tensor([0, 1])
    >>> metrics.update(Outcomes.of_result(GreedyFool()(model, images, labels), labels))
    >>> metrics.compute()["clean_accuracy"], metrics.compute()["robust_accuracy"]
    (tensor(0.5000), tensor(0.))

    Args:
        within: The sizes k of `success_within/k`.
        at: The sizes k of `robust_accuracy_at/k`, or of `target_resistance_at/k` for targeted
            outcomes.
        hidden: Whether a distortion map limits the amplitudes, which makes those two metrics NaN.
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    is_differentiable = False
    full_state_update = False

    def __init__(
        self,
        within: Sequence[int] = DEFAULT_SIZE_THRESHOLDS,
        at: Sequence[int] = DEFAULT_SIZE_THRESHOLDS,
        hidden: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.within, self.at, self.hidden = within, at, hidden
        # Flat float32 is the only list state that synchronises with a rank that has no batch.
        for name in Outcomes._fields:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(self, outcomes: Outcomes) -> None:
        """Add the outcomes of one batch."""
        for name, column in outcomes._asdict().items():
            getattr(self, name).append(column.float().to(self.device))

    def compute(self) -> dict[str, Tensor]:
        """Return float32 scalars by metric name. A metric over no images is NaN."""
        states = (getattr(self, name) for name in Outcomes._fields)
        columns = (dim_zero_cat(x) if len(x) else torch.empty(0) for x in states)
        metrics = compute_robustness_metrics(Outcomes(*columns), self.within, self.at)
        for name in metrics if self.hidden else ():
            if name.startswith(("robust_accuracy", "target_resistance")):
                metrics[name] = torch.full_like(metrics[name], torch.nan)
        return {name: value.float() for name, value in metrics.items()}
