"""Compare runs. Only runs with the same model, data, criterion and threat model are merged."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.convergence import compute_convergence, format_size
from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.evaluation.statistics import compute_paired_interval, compute_rate
from sparsegan.evaluation.summary import (
    get_protocol,
    get_summary,
    get_upgraded_results,
    read_search_records,
    select_attacked_records,
    summarize_records,
)
from sparsegan.evaluation.views import get_view_class
from sparsegan.reporting import text
from sparsegan.reporting.classes import MAX_TABLE_CLASSES, build_class_table
from sparsegan.reporting.criteria import explain_task_metric, format_criterion_goal
from sparsegan.reporting.model_pairs import ModelPair, list_reported_sizes, pair_models
from sparsegan.reporting.verdict import format_tested_sizes, list_warnings
from sparsegan.runs.identity import differ_by_exclusion, list_run_differences
from sparsegan.runs.run import Run
from sparsegan.utils.formatting import format_count, format_list

_CSV_METRICS = ("images", "clean_accuracy", "success_rate", "robust_accuracy", "accuracy_drop",
                "median_pixels", "mean_pixels", "mean_values", "mean_passes", "seconds",
                "precision_after", "recall_after", "f1_after", "unit", "median_size",
                "mean_size")  # fmt: skip
_UNCONVERGED_MARK = "*"


class ComparisonEntry:
    """One row of a comparison: a run, or the per-image best of several runs.

    Attributes:
        summary: Its metrics, with robust accuracy at those of `at` that any of its runs tested.
        converged_at: For each of those sizes, whether any of its runs has converged.
    """

    def __init__(self, name: str, runs: list[Run], at: Sequence[int]) -> None:
        self.name, self.run = name, runs[0]
        self.attack_name = self.run.summary["attack"] if len(runs) == 1 else "per image"
        self.results = get_upgraded_results(self.run) if len(runs) == 1 else _merge_results(runs)
        self.outcomes = Outcomes.of_table(self.results)
        self.metric_name = get_view_class(self.run.task).metric_name if len(runs) == 1 else None
        sizes = [k for k in at if any(k in get_protocol(run).accuracy_sizes for run in runs)]
        is_labelled = self.run.summary["labelled"]
        self.summary = dict(summarize_records(self.results, self.run.unit, is_labelled, sizes))
        if self.run.is_imperceptible:
            self.summary |= {"robust_accuracy": None, "target_resistance": None}
        self.converged_at = dict.fromkeys(sizes, False)
        for run in runs:
            tested_sizes = [size for size in sizes if size in get_protocol(run).accuracy_sizes]
            records, attack_name = read_search_records(run), run.summary["attack"]
            for size, result in compute_convergence(records, tested_sizes, attack_name).items():
                self.converged_at[int(size)] |= result["converged"]

    def build_csv_row(self) -> dict[str, Any]:
        summary: text.Summary = self.summary
        low, high = summary["success_interval"] or (None, None)
        target_resistances = summary.get("target_resistance_at", {})
        return {
            "run": self.name,
            "attack": self.attack_name,
            "model": text.format_model_name(self.run),
            **{key: summary[key] for key in _CSV_METRICS},
            "eps": self.run.eps,
            "success_low": low,
            "success_high": high,
            **{f"within_{k}": rate for k, rate in summary["success_within"].items()},
            "hidden": self.run.is_imperceptible,
            "median_visibility": summary["median_visibility"],
            **{f"robust_accuracy_at_{k}": x for k, x in summary["robust_accuracy_at"].items()},
            **{key: summary[key] for key in ("errors", "target_resistance") if key in summary},
            **{f"target_resistance_at_{k}": x for k, x in target_resistances.items()},
            **{f"converged_at_{k}": x for k, x in self.converged_at.items()},
            **({} if self.run.is_classification else self._build_criterion_columns()),
        }

    def _build_criterion_columns(self) -> dict[str, Any]:
        """Return the columns of a criterion other than Misclassification. A merged entry has no
        task metric."""
        columns, name = {"criterion": self.run.summary["criterion"]}, self.metric_name
        if name:
            columns[f"clean_{name}"] = text.get_task_metric(self.run, 0)
            columns |= {f"{name}_at_{k}": x for k, x in self.run.summary[f"{name}_at"].items()}
        return columns

    def format_accuracy(self, size: int) -> str:
        """Format the accuracy at `size`, where 0 means clean accuracy."""
        if not size:
            accuracy = text.format_percent(self.summary["clean_accuracy"])
            return text.mark_errors(accuracy, self.summary)
        if size not in self.converged_at:
            return text.UNTESTED_MARK
        accuracy = text.format_accuracy(self.outcomes, size)
        return accuracy if self.converged_at[size] else accuracy + _UNCONVERGED_MARK

    def format_row(self, with_unit: bool) -> list[str]:
        """Return the entry's cells in the table "Runs"."""
        summary: text.Summary = self.summary
        success_rate = text.format_percent(summary["success_rate"], summary["success_interval"])
        accuracy = text.format_accuracy(self.outcomes, ANY_SIZE[-1], with_interval=False)
        sizes = [text.format_median_size(summary), text.format_number(summary["mean_size"])]
        unit = format_unit_name(self.run.unit)
        return [
            self.name,
            self.attack_name,
            text.format_model_name(self.run),
            text.format_eps(self.run),
            str(summary["images"]),
            self.format_accuracy(0),
            text.mark_errors(success_rate, summary),
            "n/a" if summary["robust_accuracy"] is None else accuracy,
            *(format_count(size, unit) if with_unit and size != "n/a" else size for size in sizes),
            text.format_number(summary["median_visibility"]),
            text.format_number(summary["mean_passes"], 0),
        ]


@dataclass
class Comparison:
    rows: list[dict[str, Any]]  # of comparison.csv
    curves: dict[str, dict[str, pd.DataFrame]]  # the records, by unit and entry name
    runs: dict[str, Run]
    model_pairs: list[ModelPair]
    tables: dict[str, text.Table]
    notes: list[str]
    footnotes: list[str]  # the notes that explain marks in cells


def compare_runs(runs: Sequence[Run], at: Sequence[int] = ()) -> Comparison:
    """Compare `runs` at the sizes in `at`, by default at all the sizes that they report."""
    named_runs = _name_runs(runs)
    groups = _group_mergeable_runs(named_runs)
    sizes = {
        run.unit: at or list_reported_sizes(x for x in runs if x.unit == run.unit) for run in runs
    }
    entries = []
    for group in groups:
        group_runs, group_sizes = [named_runs[x] for x in group], sizes[named_runs[group[0]].unit]
        entries += [ComparisonEntry(name, [named_runs[name]], group_sizes) for name in group]
        if len(group) > 1:
            members = format_list(
                group if len(group) == 2 else [group[0], f"{len(group) - 1} more"]
            )
            name = f"best of {len(group) if len(groups) == 1 else members}"
            entries.append(ComparisonEntry(name, group_runs, group_sizes))

    model_pairs, notes = pair_models(named_runs, at)
    paired_names = {name for pair in model_pairs for name in (pair.before, pair.after)}
    tables = {title: table for pair in model_pairs for title, table in pair.build_tables().items()}
    tables |= _build_accuracy_tables(entries, sizes)
    tables |= _build_task_metric_tables(entries, sizes)
    tables |= _build_size_tables(entries, named_runs, groups)
    tables |= build_analysis_tables(named_runs)
    tables |= _build_class_tables({k: x for k, x in named_runs.items() if k not in paired_names})

    footnotes = [
        f"{text.format_error_footnote(entry.name, entry.summary)} Its lower bounds count them as "
        "fooled, and its upper bounds as robust."
        for entry in entries
        if entry.summary["errors"]
    ]
    if not all(all(entry.converged_at.values()) for entry in entries):
        footnotes.append(f"{_UNCONVERGED_MARK} The search has not converged at this size.")
    notes += [*_iter_notes(named_runs, groups, paired_names, at), *footnotes]
    curves = {unit: {x.name: x.results for x in entries if x.run.unit == unit} for unit in sizes}
    rows = [entry.build_csv_row() for entry in entries]
    return Comparison(rows, curves, named_runs, model_pairs, tables, notes, footnotes)


def _name_runs(runs: Sequence[Run]) -> dict[str, Run]:
    """Deduplicate `runs`, and key each by its directory name, or its path if that is ambiguous."""
    paths = {run.directory.resolve(): run for run in runs}
    counts = Counter(path.name for path in paths)
    return {x.name if counts[x.name] == 1 else str(run.directory): run for x, run in paths.items()}


def _group_mergeable_runs(runs: dict[str, Run]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}  # by their first member
    for name, run in runs.items():
        key = next((other for other in groups if not list_run_differences(runs[other], run)), name)
        groups.setdefault(key, []).append(name)
    return list(groups.values())


def _merge_results(runs: list[Run]) -> pd.DataFrame:
    """Return each image's record with the smallest perturbation, and the summed cost."""
    records = pd.concat([get_upgraded_results(run) for run in runs], ignore_index=True)
    ranked = records.assign(is_error=records["status"] == "error")
    ranked = ranked.sort_values(["size", "is_error"], kind="stable").drop(columns="is_error")
    best = ranked.drop_duplicates("index").sort_values("index")
    costs = records.groupby("index")[["forwards", "backwards", "seconds"]].sum()
    return best.assign(**{name: costs[name].to_numpy() for name in costs})


def _iter_notes(
    runs: dict[str, Run], groups: list[list[str]], paired_names: set[str], at: Sequence[int]
) -> Iterator[str]:
    reference = groups[0][0]
    for group in groups[1:]:
        pair = runs[reference], runs[group[0]]
        differences = list_run_differences(*pair)
        pairable_differences = {"model", "images"} if differ_by_exclusion(*pair) else {"model"}
        if not {reference, group[0]} <= paired_names or set(differences) - pairable_differences:
            yield (
                f"The results of {format_list(group)} are not merged with those of {reference}: "
                f"the runs differ in {format_list(differences)}."
            )
    yield from filter(None, dict.fromkeys(map(explain_task_metric, runs.values())))
    for name, run in runs.items():
        if not run.is_classification:
            yield f"{name}: a success is to {format_criterion_goal(run)}."
        if text.get_min_tested_size(run) > 1:
            yield f"{name}: {format_tested_sizes(run)}"
        if untested := [format_size(k, run.unit) for k in at if k not in run.tested_sizes]:
            yield f"{name} did not test {format_list(untested)}."
        yield from (f"{name}: {warning}" for warning in list_warnings(run))


def _build_accuracy_tables(
    entries: list[ComparisonEntry], sizes: dict[str, Sequence[int]]
) -> dict[str, text.Table]:
    """Return a table for each unit, with the targeted runs in a separate one."""
    tables = {}
    for (unit, at), is_targeted in product(sizes.items(), (False, True)):
        rows = [
            [entry.name, *map(entry.format_accuracy, (0, *at))]
            for entry in entries
            if (entry.run.unit, get_protocol(entry.run).targeted) == (unit, is_targeted)
            and not entry.run.is_imperceptible
        ]
        if at and rows:
            suffix = f" in {format_unit_name(unit)}" if len(sizes) > 1 else ""
            header = ["Run", *(text.format_size_label(size, unit) for size in (0, *at))]
            tables[text.format_metric_name(is_targeted) + suffix] = header, rows
    return tables


def _build_task_metric_tables(
    entries: list[ComparisonEntry], sizes: dict[str, Sequence[int]]
) -> dict[str, text.Table]:
    """Return a table for each task metric and unit, at the sizes that each run reported."""
    tables: dict[str, text.Table] = {}
    for entry in (entry for entry in entries if entry.metric_name):
        run, at = entry.run, (0, *sizes[entry.run.unit])
        suffix = f" in {format_unit_name(run.unit)}" if len(sizes) > 1 else ""
        header = ["Run", *(text.format_size_label(size, run.unit) for size in at)]
        _, rows = tables.setdefault(get_view_class(run.task).metric_title + suffix, (header, []))
        rows.append([entry.name, *(text.format_task_metric(run, size) for size in at)])
    return tables


def _build_size_tables(
    entries: list[ComparisonEntry], runs: dict[str, Run], groups: list[list[str]]
) -> dict[str, text.Table]:
    """Return the tables "Runs" and "Paired differences". Mixed units are named in the cells."""
    units = {format_unit_name(run.unit) for run in runs.values()}
    has_mixed_units = len(units) > 1
    unit = "size" if has_mixed_units else units.pop()
    header = ["Run", "Attack", "Model", "eps", "Images", "Clean acc.", "Success", "Robust acc."]
    header += [f"Median {unit}", f"Mean {unit} if fooled", "Visibility", "Passes"]
    tables = {"Runs": (header, [entry.format_row(has_mixed_units) for entry in entries])}
    rows = []
    for first, second in (pair for group in groups for pair in combinations(group, 2)):
        suffix = f" ({format_unit_name(runs[first].unit)})" if has_mixed_units else ""
        rows.append(
            [f"{second} vs {first}{suffix}", *_format_differences(runs[first], runs[second])]
        )
    if rows:
        header = ["Pair", "Success (points)", f"{unit.capitalize()} where both succeed"]
        tables["Paired differences"] = [*header, "Smaller / equal / larger (a failure is ∞)"], rows
    return tables


def _format_differences(first: Run, second: Run) -> list[str]:
    """Return second minus first in success rate and in mean size, and the sign counts."""
    old_records, new_records = (
        select_attacked_records(get_upgraded_results(run)) for run in (first, second)
    )
    old, new = old_records.merge(new_records, on="index")[["size_x", "size_y"]].to_numpy().T
    gained, lost = (int((np.isinf(x) & np.isfinite(y)).sum()) for x, y in ((old, new), (new, old)))
    interval = compute_paired_interval(gained, lost, len(old))
    success = text.format_percentage_points(compute_rate(gained - lost, len(old)), interval)
    size, both_fooled = "n/a", np.isfinite(old + new)
    if len(deltas := new[both_fooled] - old[both_fooled]) > 1:
        mean, radius = deltas.mean(), stats.t.ppf(0.975, len(deltas) - 1) * stats.sem(deltas)
        size = f"{mean:+.2f} ({mean - radius:+.2f} to {mean + radius:+.2f})"
    return [success, size, f"{(new < old).sum()} / {(new == old).sum()} / {(new > old).sum()}"]


def _build_class_tables(runs: dict[str, Run]) -> dict[str, text.Table]:
    tables = {}
    for name, run in runs.items():
        title = (
            f"{text.format_metric_name(get_protocol(run).targeted, 'Accuracy')} by class: {name}"
        )
        if (class_count := len(get_summary(run)["per_class"])) > MAX_TABLE_CLASSES:
            title += f", the lowest {MAX_TABLE_CLASSES} of {class_count:,}"
        if class_count > 1:
            tables[title] = build_class_table(run, MAX_TABLE_CLASSES)
    return tables


def build_analysis_tables(runs: dict[str, Run]) -> dict[str, text.Table]:
    """Tabulate the stored results of `transfer` and `detect`."""
    tables: dict[str, text.Table] = {}
    for title, command, build_table in (
        ("Transfer", "transfer", text.build_transfer_table),
        ("Detection", "detect", text.build_detection_table),
    ):
        for name, run in runs.items():
            header, rows = build_table(run.read_analysis_results(command))
            for row in rows:
                tables.setdefault(title, (["Run", *header], []))[1].append([name, *row])
    return tables
