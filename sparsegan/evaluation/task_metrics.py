"""A task's own metric, mAP or mIoU, on the clean images and at each perturbation size."""

import math
from bisect import bisect
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import pandas as pd
from safetensors.torch import load

from sparsegan.config import Task
from sparsegan.evaluation.statistics import convert_to_finite_or_none
from sparsegan.evaluation.views import get_view_class


def compute_task_metrics(
    table: pd.DataFrame, task: Task, labelled: bool, at: Sequence[int]
) -> dict[str, Any]:
    """Return `clean_NAME` and `NAME_at`, or nothing for a task without a metric.

    At size k, each image contributes its state of the largest size within k. The result is the
    lowest value at k, at the smaller sizes of `at`, and at 0. Error rows are excluded.

    Args:
        table: The records, with their metric states.
        labelled: False if the ground truth is the clean prediction. `clean_NAME` is then None.
        at: In ascending order.
    """
    view = get_view_class(task)
    if not view.metric_name:
        return {}
    rows = table[(table["status"] != "error") & table["metric_sizes"].notna()]
    sizes, states = rows["metric_sizes"].tolist(), rows["metric_states"].tolist()

    @cache  # sizes that select the same states share one computation
    def compute_metric(indices: tuple[int, ...]) -> float:
        selected = [load(row[index]) for row, index in zip(states, indices, strict=True)]
        return view.compute_metric(selected) if selected else math.nan

    values = [compute_metric(tuple(bisect(row, k) - 1 for row in sizes)) for k in (0, *at)]
    clean, *minima = map(convert_to_finite_or_none, accumulate(values, min))
    return {
        f"clean_{view.metric_name}": clean if labelled else None,
        f"{view.metric_name}_at": dict(zip(map(str, at), minima, strict=True)),
    }
