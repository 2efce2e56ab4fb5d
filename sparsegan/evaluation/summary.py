"""A run's metrics and warnings, from its records."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import pandas as pd
import torch
from torch import Tensor

from sparsegan.attacks import Attack, Audit
from sparsegan.attacks.sizes import ANY_SIZE, NO_SIZE, serialize_size_range
from sparsegan.config import Task
from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.convergence import compute_convergence
from sparsegan.evaluation.outcomes import (
    DEFAULT_SIZE_THRESHOLDS,
    Outcomes,
    compute_robustness_metrics,
    convert_column_to_tensor,
    convert_metrics_to_json,
    get_robustness_metric_name,
)
from sparsegan.evaluation.per_class import compute_confusion_matrices, compute_per_class_metrics
from sparsegan.evaluation.statistics import (
    compute_macro_scores,
    compute_median,
    compute_median_interval,
    compute_rate,
    compute_wilson_interval,
)
from sparsegan.evaluation.task_metrics import compute_task_metrics
from sparsegan.runs.migrations import upgrade_statuses
from sparsegan.runs.run import RECORDS_FILE, Run
from sparsegan.runs.schema import Status
from sparsegan.runs.summary_schema import IntervalsBySize, RecordMetrics
from sparsegan.runs.tables import read_history
from sparsegan.utils.formatting import format_count, format_list

METRICS_VERSION = 2  # of the definitions; a summary without the key has version 1
DISTORTION_MAP_WARNING = (
    "These metrics are for perturbations that a distortion map hides. Without a map, fewer pixels "
    "are sufficient, so they overstate the model's robustness."
)
_summary_cache: WeakKeyDictionary[Run, dict[str, Any]] = WeakKeyDictionary()


class RunProtocol(NamedTuple):
    """The settings that determine which metrics a run reports, and what they can support."""

    attack_name: str
    attack_options: Mapping[str, Any]
    unit: str
    labelled: bool
    targeted: bool
    hidden: bool
    tested_sizes: range
    reported_sizes: tuple[int, ...]
    class_names: Sequence[str]
    task: Task = Task.CLASSIFICATION
    is_classification: bool = True  # whether the criterion is `Misclassification`

    @property
    def metric_name(self) -> str:
        return get_robustness_metric_name(self.targeted)

    @property
    def accuracy_sizes(self) -> range:
        """The sizes at which the run measures robust accuracy or target resistance."""
        return NO_SIZE if self.hidden else self.tested_sizes

    @property
    def has_distortion_map(self) -> bool:
        return self.hidden or bool(self.attack_options.get("distortion"))

    @property
    def is_restricted(self) -> bool:
        """Whether the attack ignores some misclassifications within eps, the unit and the mask."""
        options = self.attack_options
        return self.has_distortion_map or bool(options.get("kappa") or options.get("grey"))

    @property
    def is_reference_attack(self) -> bool:
        """Whether the attack is GreedySwap or Audit, unrestricted, with no reduced budget."""
        budget = self.attack_options.get("budget")
        return (
            self.attack_name in ("GreedySwap", "Audit")
            and not self.is_restricted
            and (budget is None or budget >= (Audit().budget or 0))
        )


def select_attacked_records(table: pd.DataFrame) -> pd.DataFrame:
    """Return the denominator of success rates. `size` is infinite where the attack failed."""
    rows = table[Outcomes.of_table(table).is_attacked.numpy()]
    return rows.assign(size=rows["size"].astype(float).fillna(math.inf))


def _compute_accuracy_at(min_sizes: Tensor, at: Sequence[int], name: str) -> dict[str, Any]:
    """Return the rates and intervals by size. The keys of robust accuracy are always present."""
    total = int((~min_sizes.isnan()).sum())
    counts = {str(size): int((min_sizes > size).sum()) for size in at}
    return {
        "robust_accuracy_at": {},
        "robust_accuracy_interval_at": {},
        f"{name}_at": {size: compute_rate(count, total) for size, count in counts.items()},
        f"{name}_interval_at": {k: compute_wilson_interval(x, total) for k, x in counts.items()},
    }


def compute_accuracy_bounds(outcomes: Outcomes, at: Sequence[int]) -> IntervalsBySize:
    """Return the accuracy at each size if every error row is fooled, and if every one is robust."""
    error_count = int((outcomes.status == Status.error).sum())
    image_count = int((outcomes.status <= Status.error).sum())
    min_sizes = outcomes.min_adversarial_size
    counts = {str(size): int((min_sizes > size).sum()) for size in at}
    return {
        size: [count / image_count, (count + error_count) / image_count] if image_count else None
        for size, count in counts.items()
    }


def summarize_records(
    table: pd.DataFrame, unit: str = "pixels", labelled: bool = True, at: Sequence[int] = ()
) -> dict[str, Any]:
    """Return the scalar metrics and intervals, with robust accuracy at the sizes in `at`."""
    return {"unit": unit, **summarize_outcomes(Outcomes.of_table(table, labelled), table, at)}


def summarize_outcomes(
    outcomes: Outcomes, table: pd.DataFrame, at: Sequence[int]
) -> dict[str, Any]:
    """Return `summarize_records` without `unit`. `outcomes` has one entry per row of `table`."""

    def get_column(name: str, mask: Tensor) -> Tensor:
        return convert_column_to_tensor(table[name])[mask]

    is_fooled, is_attacked = outcomes.status == Status.fooled, outcomes.is_attacked
    metric_name = get_robustness_metric_name(outcomes.is_targeted)
    summary = _compute_accuracy_at(outcomes.min_adversarial_size, at, metric_name)
    summary |= convert_metrics_to_json(compute_robustness_metrics(outcomes))
    summary["success_interval"] = compute_wilson_interval(summary["fooled"], summary["attacked"])
    summary["median_interval"] = compute_median_interval(outcomes.size[is_attacked])
    summary["success_within"] = {
        str(size): summary.pop(f"success_within/{size}") for size in DEFAULT_SIZE_THRESHOLDS
    }
    masks = dict.fromkeys(("values", "l2", "linf", "psnr", "ssim", "visibility"), is_fooled)
    masks |= dict.fromkeys(("forwards", "backwards"), is_attacked)
    averages = {f"mean_{name}": get_column(name, mask).nanmean() for name, mask in masks.items()}
    averages["median_visibility"] = compute_median(get_column("visibility", is_fooled))
    summary |= convert_metrics_to_json(averages)
    summary["seconds"] = convert_column_to_tensor(table["seconds"]).nansum().item()
    for stage, column, mask in (
        ("before", "clean_prediction", ~outcomes.correct.isnan()),
        ("after", "prediction", outcomes.status <= Status.misclassified),
    ):
        mask &= (outcomes.labelled == 1) & ~convert_column_to_tensor(table[column]).isnan()
        scores = compute_macro_scores(get_column(column, mask), get_column("label", mask))
        summary |= {f"{name}_{stage}": value for name, value in scores.items()}
    return summary


def compute_record_metrics(table: pd.DataFrame, protocol: RunProtocol) -> RecordMetrics:
    """Return the keys of summary.json that depend only on the records and the protocol."""
    at, name = protocol.reported_sizes, protocol.metric_name
    metrics: dict[str, Any] = {"metrics_version": METRICS_VERSION}
    metrics |= summarize_records(table, protocol.unit, protocol.labelled, at)
    if f"{name}_at" not in metrics:  # no row of a targeted run was evaluated
        metrics |= _compute_accuracy_at(torch.empty(0), at, name)
    if protocol.hidden or name not in metrics:
        metrics[name] = None
    results = compute_convergence(table, [*at, ANY_SIZE[-1]], protocol.attack_name)
    metrics |= {
        f"{name}_bounds_at": compute_accuracy_bounds(Outcomes.of_table(table), at),
        "converged": None if protocol.hidden else all(x["converged"] for x in results.values()),
        "convergence": None if protocol.hidden else results[str(ANY_SIZE[-1])],
        "convergence_at": {str(size): results[str(size)] for size in at},
        "tested_sizes": serialize_size_range(protocol.tested_sizes),
        "per_class": compute_per_class_metrics(
            table, protocol.class_names, protocol.labelled, at, name
        ),
        "confusion_matrix": compute_confusion_matrices(table, protocol.class_names),
        **compute_task_metrics(table, protocol.task, protocol.labelled, at),
    }
    return cast(RecordMetrics, metrics)


def get_upgraded_results(run: Run) -> pd.DataFrame:
    """Return a run's records with the current status definitions."""
    return upgrade_statuses(run.results, run.version)


def read_search_records(run: Run) -> pd.DataFrame:
    """Return the upgraded records, with the improvement histories and metric states if stored."""
    history = read_history(run.directory / RECORDS_FILE)
    return pd.concat([get_upgraded_results(run), history], axis=1)


def has_current_metrics(run: Run) -> bool:
    return run.summary.get("metrics_version") == METRICS_VERSION


def get_protocol(run: Run) -> RunProtocol:
    """Return the protocol of a finished run of any release."""
    sizes = tuple(map(int, run.summary.get("convergence_at", run.reported_sizes)))
    return RunProtocol(
        attack_name=run.summary["attack"],
        attack_options=run.config["attack"]["init_args"],
        unit=run.unit,
        labelled=run.summary["labelled"],
        targeted=run.config["targets"] is not None,
        hidden=run.is_imperceptible,
        tested_sizes=run.tested_sizes,
        reported_sizes=() if run.is_imperceptible else sizes,
        class_names=run.class_names,
        task=run.task,
        is_classification=run.is_classification,
    )


def get_summary(run: Run) -> dict[str, Any]:
    """Return a run's `RunSummary`. Metrics of an earlier version are recomputed."""
    if has_current_metrics(run):
        return run.summary
    if run not in _summary_cache:
        protocol = get_protocol(run)
        summary = {"random_defects": None, "requirements": [], **run.summary}
        summary.update(compute_record_metrics(read_search_records(run), protocol))
        if protocol.has_distortion_map:
            summary["warnings"] = [DISTORTION_MAP_WARNING, *run.summary["warnings"]]
        _summary_cache[run] = summary
    return _summary_cache[run]


def has_evaluated_images(run: Run) -> bool:
    return get_summary(run)["accuracy_drop"] is not None


def collect_warnings(
    table: pd.DataFrame, flags: Mapping[str, int], attack: Attack, labelled: bool
) -> list[str]:
    """Return the summary's warnings. `flags` maps each flag to its image count."""
    counts = table["status"].value_counts()
    warnings = list(attack.collect_warnings(flags, int(counts.get("fooled", 0))))
    if getattr(attack, "distortion", None):
        warnings.append(DISTORTION_MAP_WARNING)
    if untested_sizes := [k for k in attack.at or () if k not in attack.get_tested_sizes()]:
        sizes = format_count(format_list(untested_sizes), format_unit_name(attack.unit))
        warnings.append(f"With these options {type(attack).__name__} does not test {sizes}.")
    if error_count := counts.get("error"):
        example = table[table["status"] == "error"].iloc[0]
        warnings.append(
            f"{format_count(error_count, 'images')} could not be evaluated, such as "
            f"{example['id']}: {example['note']}. Such images count as neither robust nor fooled, "
            "and count against the model in a gate."
        )
    if (misclassified_count := counts.get("misclassified", 0)) > len(table) / 2:
        images = f"{misclassified_count:,} of {len(table):,} clean images"
        warnings.append(
            f"The criterion is already met on {images}. If that is unexpected, check the model's "
            "normalisation, the annotations and the criterion's options."
            if "clean_margin" in table
            else f"The model misclassifies {images}. If that is unexpected, check its "
            "normalisation and the labels."
        )
    if not labelled:
        warnings.append("The data has no labels, so the model's own predictions were attacked.")
    if skipped_count := counts.get("skipped"):
        warnings.append(
            f"The target equals the label for {format_count(skipped_count, 'images')}. Such images "
            "are not attacked, and count as neither robust nor fooled."
        )
    return warnings
