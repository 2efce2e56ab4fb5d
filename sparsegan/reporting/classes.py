"""Per-class tables and confusion matrices."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.per_class import make_class_keys
from sparsegan.evaluation.summary import (
    get_protocol,
    get_summary,
    get_upgraded_results,
    select_attacked_records,
)
from sparsegan.reporting import text
from sparsegan.runs.run import Run

MAX_TABLE_CLASSES = 20  # in confusion matrices and comparisons


class ConfusionMatrix(NamedTuple):
    """Image counts, with a row for each label and a column for each prediction."""

    title: str
    class_names: list[str]
    rows: list[tuple[str, list[int]]]


def get_display_names(run: Run) -> list[str]:
    """Return a unique short name for each label."""
    return make_class_keys([run.get_class_name(label) for label in range(len(run.class_names))])


def rank_classes(run: Run) -> dict[str, text.Summary]:
    """Return `per_class` of the summary, from the lowest mean accuracy to the highest."""
    key = f"{get_protocol(run).metric_name}_at"

    def get_mean_accuracy(item: tuple[str, text.Summary]) -> float:
        values = [*item[1][key].values()] or [item[1]["clean_accuracy"]]
        return sum(value or 0 for value in values) / len(values)

    return dict(sorted(get_summary(run)["per_class"].items(), key=get_mean_accuracy))


def build_class_table(run: Run, max_classes: int) -> text.Table:
    """Return clean and robust accuracy for the `max_classes` least accurate classes."""
    protocol, names, rows = get_protocol(run), get_display_names(run), []
    for metrics in list(rank_classes(run).values())[:max_classes]:
        errors = f" ({metrics['errors']:,} not evaluated)" if metrics["errors"] else ""
        row = [names[metrics["label"]], f"{metrics['images']:,}{errors}"]
        row.append(text.format_percent(metrics["clean_accuracy"]))
        accuracies = metrics[f"{protocol.metric_name}_at"].values()
        rows.append(row + [text.mark_errors(text.format_percent(x), metrics) for x in accuracies])
    size_labels = [text.format_size_label(size, run.unit) for size in protocol.reported_sizes]
    return ["Class", "Images", "Clean", *size_labels], rows


def rank_attacked_images(run: Run) -> pd.DataFrame:
    """Return the attacked records with `fooled` and the `rank` of their perturbation size."""
    records = select_attacked_records(get_upgraded_results(run))
    ranks = records["size"].clip(lower=text.get_min_tested_size(run)).rank()
    return records.assign(fooled=records["status"] == "fooled", rank=ranks)


def compute_class_success(run: Run) -> pd.DataFrame:
    """Return the attacked `count`, `success` rate and `median` size, most vulnerable first."""
    groups = rank_attacked_images(run).groupby("label")
    table = groups["fooled"].agg(count="size", success="mean")
    table = table.assign(median=groups["size"].median(), rank=groups["rank"].mean())
    is_minimized = text.get_min_tested_size(run) == 1 and not text.get_fixed_size(run)
    sort_keys = ["median", "rank"] if is_minimized else ["rank"]
    return table.sort_values(sort_keys, kind="stable").drop(columns="rank")


def build_class_success_table(run: Run, max_classes: int) -> text.Table:
    header = ["Class", "Attacked", "Success rate", f"Class median ({format_unit_name(run.unit)})"]
    rows = []
    for label, count, success, median in compute_class_success(run).head(max_classes).itertuples():
        size = "∞" if math.isinf(median) else f"{median:g}"
        rows.append([run.get_class_name(label), f"{count:,}", text.format_percent(success), size])
    column_count = 3 if text.get_fixed_size(run) else 4
    return header[:column_count], [row[:column_count] for row in rows]


def build_misclassification_table(run: Run, max_rows: int) -> text.Table:
    """Return the most frequent pairs of label and adversarial prediction."""
    counts = run.results[run.results["status"] == "fooled"].value_counts(["label", "prediction"])
    return ["Label", "Prediction", "Images"], [
        [run.get_class_name(label), run.get_class_name(prediction), f"{count:,}"]
        for (label, prediction), count in counts.head(max_rows).items()
    ]


def build_confusion_matrices(run: Run) -> list[ConfusionMatrix]:
    """Return the matrices before and after the attack.

    Beyond `MAX_TABLE_CLASSES`, the least accurate classes are shown and the rest are pooled.
    """
    table, names = get_upgraded_results(run), get_display_names(run)
    ranked = [metrics["label"] for metrics in rank_classes(run).values()]
    predicted = table["prediction"].dropna().value_counts().index.tolist()
    predicted += table["clean_prediction"].dropna().unique().tolist()
    candidates = list(dict.fromkeys([*ranked, *predicted]))
    labels = sorted(candidates[:MAX_TABLE_CLASSES])
    class_names = [names[label] for label in labels]
    class_names += ["(other classes)"] if len(candidates) > len(labels) else []
    matrix_indices = np.full(len(names), len(labels))
    matrix_indices[labels] = range(len(labels))
    evaluated = table[~table["status"].isin(["error", "skipped"])]
    matrices = []
    for title, pairs in (
        ("Clean images", table[["label", "clean_prediction"]]),
        ("After the attack", evaluated[["label", "prediction"]]),
    ):
        counts = np.zeros((len(class_names), len(class_names)), int)
        np.add.at(counts, tuple(matrix_indices[pairs.dropna().to_numpy(int).T]), 1)
        rows = zip(class_names, counts.tolist(), strict=True)
        matrices.append(ConfusionMatrix(title, class_names, [row for row in rows if any(row[1])]))
    return matrices
