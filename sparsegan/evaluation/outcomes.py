"""Per-image attack outcomes, and the robustness metrics computed from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from sparsegan.attacks import Result
from sparsegan.evaluation.statistics import compute_median, convert_to_finite_or_none
from sparsegan.runs.records import compute_statuses, has_valid_logits
from sparsegan.runs.schema import Status

DEFAULT_SIZE_THRESHOLDS = (1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000)
COUNT_METRIC_NAMES = ("images", "attacked", "fooled", "misclassified", "errors")
STATUS_CODES = {status.name: status.value for status in Status}


def get_robustness_metric_name(targeted: bool) -> str:
    """Return the key of the metric. An image that resists its target may still be misclassified."""
    return "target_resistance" if targeted else "robust_accuracy"


class Outcomes(NamedTuple):
    """The input of `RobustnessMetrics`: float tensors of shape `(N,)`.

    Attributes:
        status: The value of each image's `Status`.
        correct: 1 if the clean prediction is correct, else 0. NaN without valid clean logits.
        labelled: 0 where the model's prediction was used as the label, else 1.
        size: The perturbation's size in the attack's unit. Infinite where the image is not fooled,
            and NaN where it is excluded from success rates.
        pixels: As `size`, in pixels.
        passes: The count of forward and backward passes.
        targeted: 1 where the attack had a target class, else 0.
    """

    status: Tensor
    correct: Tensor
    labelled: Tensor
    size: Tensor
    pixels: Tensor
    passes: Tensor
    targeted: Tensor

    @classmethod
    def of_result(cls, result: Result, labels: Any = None, targets: Any = None) -> Self:
        """Return the outcomes of one attack call.

        Args:
            result: The call's return value, for N images.
            labels: The call's labels, or its annotations. If None, the clean outputs are used.
            targets: The call's target classes, shape `(N,)`, or None if it was untargeted.
        """
        is_labelled, is_valid = labels is not None, has_valid_logits(result)
        if targets is not None:
            labels = labels if is_labelled else result.clean_logits.argmax(1)
            labels, targets = (
                torch.as_tensor(x, device=is_valid.device) for x in (labels, targets)
            )
        failure_size = torch.where(is_valid, torch.inf, torch.nan)
        return cls(
            status=compute_statuses(result, labels, targets).float(),
            correct=(~result.misclassified).float().where(is_valid, torch.nan),
            labelled=torch.full_like(is_valid, is_labelled).float(),
            size=result.size.float().where(result.success, failure_size),
            pixels=result.pixels.float().where(result.success, failure_size),
            passes=(result.forwards + result.backwards).float(),
            targeted=torch.full_like(is_valid, targets is not None).float(),
        )

    @classmethod
    def of_table(cls, table: pd.DataFrame, labelled: bool = True) -> Self:
        """Return the outcomes of a run's records.

        Args:
            table: One row per image, with the columns of results.csv.
            labelled: False if the `label` column holds the model's predictions.
        """

        def get_column(name: str) -> Tensor:
            return convert_column_to_tensor(table[name])

        status = convert_column_to_tensor(table["status"].map(STATUS_CODES))
        label, target = get_column("label"), get_column("target")
        prediction, forwards = get_column("clean_prediction"), get_column("forwards")
        correct = (prediction == label).double().where(~prediction.isnan(), torch.nan)
        if "clean_margin" in table:
            is_correct = (status != Status.misclassified).double()
            correct = correct.where(get_column("clean_margin").isnan(), is_correct)
        # An error row is a failure of the attack, unless the image is unreadable or its logits are
        # not finite. A row on which the model raised has a checksum but no passes.
        has_model_error = torch.tensor(table["checksum"].notna().to_numpy()) & forwards.isnan()
        is_excluded = (status == Status.error) & correct.isnan() & ~has_model_error
        # Format 1 stored an image whose target is its label as `resisted`.
        is_excluded |= (status == Status.resisted) & (target == label)
        return cls(
            status=status,
            correct=correct,
            labelled=torch.full_like(status, labelled),
            size=get_column("size").nan_to_num(torch.inf).where(~is_excluded, torch.nan),
            pixels=get_column("pixels").nan_to_num(torch.inf).where(~is_excluded, torch.nan),
            passes=forwards + get_column("backwards"),
            targeted=(~target.isnan()).double(),
        )

    @property
    def is_targeted(self) -> bool:
        return bool(self.targeted.any())

    @property
    def is_attacked(self) -> Tensor:
        """The mask of the denominator of success rates, which includes inconclusive attacks."""
        has_result = (self.status <= Status.resisted) | (self.status == Status.error)
        return has_result & ~self.size.isnan()

    @property
    def is_evaluated(self) -> Tensor:
        """The mask of the denominator of robust accuracy."""
        # If the attack was inconclusive on every correct image, the rest would give a spurious 0.
        is_inconclusive = (self.correct == 1).any() & ~(self.status <= Status.resisted).any()
        return (self.status <= Status.misclassified) & ~is_inconclusive

    @property
    def min_adversarial_size(self) -> Tensor:
        """The size that fools each image: 0 if misclassified, inf if robust, NaN if unevaluated."""
        sizes = self.size.where(self.status == Status.fooled, torch.inf)
        sizes = sizes.where(self.status != Status.misclassified, 0)
        return sizes.where(self.is_evaluated, torch.nan)


def convert_column_to_tensor(column: pd.Series) -> Tensor:
    return torch.tensor(column.astype(float).to_numpy(copy=True))


def compute_robustness_metrics(
    outcomes: Outcomes, within: Sequence[int] = DEFAULT_SIZE_THRESHOLDS, at: Sequence[int] = ()
) -> dict[str, Tensor]:
    """Return scalar metrics: NaN over no images, and infinity for a median that is a failure.

    An image that could not be evaluated is excluded from robust accuracy, and is a failure in the
    success rates and medians. Under a targeted attack `robust_accuracy` is NaN, and
    `target_resistance` replaces it.
    """
    status, is_attacked, is_evaluated = outcomes.status, outcomes.is_attacked, outcomes.is_evaluated
    is_fooled, min_sizes = status == Status.fooled, outcomes.min_adversarial_size

    def compute_fraction(mask: Tensor, population: Tensor) -> Tensor:
        return mask[population].to(status.dtype).mean()

    metrics = {
        "images": torch.ones_like(is_fooled).sum(),
        "attacked": is_attacked.sum(),
        "fooled": is_fooled.sum(),
        "misclassified": (status == Status.misclassified).sum(),
        "errors": (status == Status.error).sum(),
        "clean_accuracy": outcomes.correct[outcomes.labelled == 1].nanmean(),
        "accuracy_drop": compute_fraction(is_fooled, is_evaluated),
        "success_rate": compute_fraction(is_fooled, is_attacked),
        "mean_passes": outcomes.passes[is_attacked].nanmean(),
    }
    for name, sizes in (("size", outcomes.size), ("pixels", outcomes.pixels)):
        metrics[f"median_{name}"] = compute_median(sizes[is_attacked])
        metrics[f"mean_{name}"] = sizes[is_fooled].mean()
    name = get_robustness_metric_name(outcomes.is_targeted)
    robust_masks = {"": status == Status.resisted} | {f"_at/{k}": min_sizes > k for k in at}
    for suffix, is_robust in robust_masks.items():
        metrics[f"robust_accuracy{suffix}"] = status.new_tensor(torch.nan)
        metrics[name + suffix] = compute_fraction(is_robust, is_evaluated)
    for size in within:
        metrics[f"success_within/{size}"] = compute_fraction(outcomes.size <= size, is_attacked)
    return metrics


def convert_metrics_to_json(metrics: dict[str, Tensor]) -> dict[str, Any]:
    """Convert counts to int, other finite values to float, and non-finite values to None."""
    return {
        name: int(value) if name in COUNT_METRIC_NAMES else convert_to_finite_or_none(value)
        for name, value in metrics.items()
    }
