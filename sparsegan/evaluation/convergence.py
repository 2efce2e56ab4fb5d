"""Estimate from the records whether more passes would lower a robust accuracy."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.runs.schema import Status
from sparsegan.runs.summary_schema import ConvergenceResult
from sparsegan.utils.formatting import format_count

MIN_SURVIVOR_PASSES = 100
DROP_TOLERANCE = 0.03  # in robust accuracy, per doubling of the passes
NOISE_DEVIATIONS = 1.645  # a one-sided test at 5%
MIN_TOLERATED_IMAGES = 2  # up to this count, late successes are sampling variance
UNOPTIMIZED_ATTACKS = ("RandomPixels",)


class ConvergenceFailure(StrEnum):
    """Why a robust accuracy has not converged. The values are stored in summary.json."""

    NOT_EVALUATED = "not_evaluated"
    NO_OPTIMIZATION = "no_optimization"
    TOO_FEW_PASSES = "too_few_passes"
    NO_HISTORY = "no_history"
    STILL_FALLING = "still_falling"


def compute_convergence(
    table: pd.DataFrame, sizes: Sequence[int], attack_name: str
) -> dict[str, ConvergenceResult]:
    """Test the robust accuracy at each size for convergence.

    A survivor at size k is an evaluated image that is not fooled within k. Without survivors the
    robust accuracy is 0, which is exact. Otherwise it has converged if the median survivor
    received `MIN_SURVIVOR_PASSES`, and doubling each survivor's passes is not projected to fool
    significantly more than `DROP_TOLERANCE` of the evaluated images. The same tolerance applies to
    the images that the attack could not evaluate.

    Args:
        table: The records, with the columns `improved_at` and `improved_to`.
        sizes: The sizes k, in the attack's unit.
        attack_name: The attack's class name.

    Returns:
        For each size, as text: `converged`, the `reason` if it has not, the count of `survivors`,
        their `median_passes`, and the `projected_drop` in robust accuracy.
    """
    outcomes = Outcomes.of_table(table)
    min_sizes, passes = outcomes.min_adversarial_size.numpy(), outcomes.passes.nan_to_num().numpy()
    image_count = int(outcomes.is_evaluated.sum())
    is_fooled = (outcomes.status == Status.fooled).numpy()
    row_indices, improved_at, improved_to = _flatten_improvements(table)
    tolerated_count = DROP_TOLERANCE * image_count
    tolerated_count += NOISE_DEVIATIONS * math.sqrt(tolerated_count)
    tolerated_count = max(tolerated_count, MIN_TOLERATED_IMAGES)
    inconclusive_count = int((outcomes.is_attacked & (outcomes.status == Status.error)).sum())
    results: dict[str, ConvergenceResult] = {}
    for size in sizes:
        first_success = np.full(len(table), np.inf)
        is_within = improved_to <= size
        np.minimum.at(first_success, row_indices[is_within], improved_at[is_within])
        success_passes = first_success[is_fooled & (min_sizes <= size)]
        survivor_passes = passes[min_sizes > size]
        median_passes = float(np.median(survivor_passes)) if len(survivor_passes) else None
        projected_count = _project_successes(success_passes, survivor_passes)
        if not image_count or inconclusive_count > tolerated_count:
            reason = ConvergenceFailure.NOT_EVALUATED
        elif median_passes is None:
            reason = None
        elif attack_name in UNOPTIMIZED_ATTACKS:
            reason = ConvergenceFailure.NO_OPTIMIZATION
        elif median_passes < MIN_SURVIVOR_PASSES:
            reason = ConvergenceFailure.TOO_FEW_PASSES
        elif np.isinf(success_passes).any():
            reason = ConvergenceFailure.NO_HISTORY
        elif projected_count > tolerated_count:
            reason = ConvergenceFailure.STILL_FALLING
        else:
            reason = None
        results[str(size)] = {
            "converged": reason is None,
            "reason": reason.value if reason else None,
            "survivors": len(survivor_passes),
            "median_passes": median_passes,
            "projected_drop": projected_count / max(image_count, 1),
        }
    return results


def _flatten_improvements(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row index, the pass count and the size of every recorded improvement."""
    if "improved_at" not in table:
        return np.empty(0, int), np.empty(0), np.empty(0)
    passes, sizes = (
        pa.array(table[name], pa.list_(pa.int64()), from_pandas=True)
        for name in ("improved_at", "improved_to")
    )
    lengths = pc.list_value_length(passes).fill_null(0).to_numpy()
    row_indices = np.repeat(np.arange(len(table)), lengths)
    return row_indices, pc.list_flatten(passes).to_numpy(), pc.list_flatten(sizes).to_numpy()


def _project_successes(success_passes: np.ndarray, survivor_passes: np.ndarray) -> float:
    """Estimate how many survivors would be fooled by twice their passes.

    A survivor with T passes contributes the Nelson-Aalen cumulative hazard over (T / 2, T]. This
    allows for attacks that give images different budgets. With one budget, the result is about the
    count of images fooled in the second half of it.
    """
    times = np.sort(success_passes[np.isfinite(success_passes)])
    end_times = np.sort(np.concatenate([times, survivor_passes]))
    at_risk_counts = len(end_times) - np.searchsorted(end_times, times)
    hazard = np.concatenate([[0], np.cumsum(1 / at_risk_counts)])
    start, end = (np.searchsorted(times, survivor_passes * x, "right") for x in (0.5, 1))
    return float((hazard[end] - hazard[start]).clip(max=1).sum())


def format_size(size: int, unit: str) -> str:
    """Format a perturbation size with its unit.

    >>> format_size(3, "pixels"), format_size(ANY_SIZE[-1], "pixels")
    ('3 pixels', 'any size')
    """
    return "any size" if size == ANY_SIZE[-1] else format_count(size, format_unit_name(unit))


def format_failure_reason(result: Mapping[str, Any]) -> str:
    """Return the cause of one unconverged result of `compute_convergence`, as a clause."""
    return {
        ConvergenceFailure.NOT_EVALUATED: "the attack could not evaluate enough of the images",
        ConvergenceFailure.NO_OPTIMIZATION: "the attack does not optimize its perturbations",
        ConvergenceFailure.TOO_FEW_PASSES: "the images that were not fooled received a median of "
        f"{result['median_passes'] or 0:g} passes, and {MIN_SURVIVOR_PASSES} are required",
        ConvergenceFailure.NO_HISTORY: "the run did not record when each image was fooled",
        ConvergenceFailure.STILL_FALLING: "twice the passes are projected to lower it by "
        f"{100 * result['projected_drop']:.1f} points",
    }[result["reason"]]


def format_rerun_options(result: Mapping[str, Any]) -> str:
    """Return the options of a run that is stronger than the one that produced `result`."""
    budget = max(2000, 4 * math.ceil(result["median_passes"] or 0))
    return f"--attack Audit --attack.budget {budget}"
