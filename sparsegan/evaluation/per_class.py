"""Accuracy by class, and confusion matrices."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd

from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.evaluation.statistics import compute_rate
from sparsegan.runs.schema import Status
from sparsegan.runs.summary_schema import ClassMetrics, ConfusionMatrix

MAX_CONFUSION_CELLS = 1000  # off the diagonal, in each matrix


def make_class_keys(class_names: Sequence[str]) -> list[str]:
    """Return a unique key for each class: its name, with its index if the name is repeated.

    >>> make_class_keys(["crane", "no. 2", "crane"])
    ['crane (0)', 'no. 2', 'crane (2)']
    """
    keys = list(class_names)
    while len(counts := Counter(keys)) < len(keys):
        keys = [f"{key} ({index})" if counts[key] > 1 else key for index, key in enumerate(keys)]
    return keys


def compute_per_class_metrics(
    table: pd.DataFrame,
    class_names: Sequence[str],
    labelled: bool,
    at: Sequence[int],
    metric_name: str = "robust_accuracy",
) -> dict[str, ClassMetrics]:
    """Return counts and accuracies for each class that occurs among the labels, by its key."""
    outcomes, keys = Outcomes.of_table(table, labelled), make_class_keys(class_names)
    min_sizes, correct = outcomes.min_adversarial_size.numpy(), outcomes.correct.numpy()
    status = outcomes.status.numpy()
    masks = {
        "images": np.ones(len(table), bool),
        "errors": status == Status.error,
        "classified": ~np.isnan(correct),
        "correct": correct == 1,
        "evaluated": ~np.isnan(min_sizes),
        "attacked": status <= Status.resisted,
        **{str(size): min_sizes > size for size in at},
    }
    counts = pd.DataFrame(masks).groupby(table["label"].astype(float).to_numpy()).sum()
    metrics = {}
    for label, row in counts.to_dict("index").items():
        # As in `Outcomes.is_evaluated`: misclassified images alone give a spurious 0.
        evaluated_count = row["evaluated"] if row["attacked"] or not row["correct"] else 0
        metrics[keys[int(label)]] = {
            "label": int(label),
            "images": row["images"],
            "errors": row["errors"],
            "clean_accuracy": compute_rate(row["correct"], row["classified"]) if labelled else None,
            f"{metric_name}_at": {
                str(size): compute_rate(row[str(size)], evaluated_count) for size in at
            },
        }
    return cast(dict[str, ClassMetrics], metrics)


def compute_confusion_matrices(
    table: pd.DataFrame, class_names: Sequence[str]
) -> dict[str, ConfusionMatrix]:
    """Return the sparse confusion matrices `clean` and `adversarial`, by class key.

    Each keeps the diagonal and the `MAX_CONFUSION_CELLS` largest other cells.
    """
    keys, matrices = make_class_keys(class_names), {}
    evaluated_rows = table[~table["status"].isin(["error", "skipped"])]
    for name, pairs in (
        ("clean", table[["label", "clean_prediction"]]),
        ("adversarial", evaluated_rows[["label", "prediction"]]),
    ):
        cells = Counter(map(tuple, pairs.dropna().to_numpy(int).tolist()))
        errors = sorted((x for x in cells if x[0] != x[1]), key=lambda x: (-cells[x], x))
        omitted_count = sum(cells.pop(cell) for cell in errors[MAX_CONFUSION_CELLS:])
        matrices[name] = ConfusionMatrix(
            counts=nest_cells(cells, keys), omitted_images=omitted_count
        )
    return matrices


def nest_cells(cells: Counter[tuple[int, ...]], keys: Sequence[str]) -> dict[str, dict[str, int]]:
    """Convert counts by `(label, prediction)` to `counts[keys[label]][keys[prediction]]`."""
    counts: dict[str, dict[str, int]] = {}
    for (label, prediction), count in sorted(cells.items()):
        counts.setdefault(keys[label], {})[keys[prediction]] = count
    return counts
