"""A grid's tables of attacks against models, with the mean and standard deviation over seeds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.convergence import format_size
from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.evaluation.summary import compute_accuracy_bounds, get_protocol, get_summary
from sparsegan.jobs.grid import GridCell
from sparsegan.reporting import text
from sparsegan.reporting.compare import ComparisonEntry, build_analysis_tables
from sparsegan.reporting.model_pairs import list_reported_sizes
from sparsegan.reporting.verdict import list_warnings
from sparsegan.runs.run import Run
from sparsegan.utils.formatting import format_count

type _RunsByModel = dict[str, list[Run]]

_ERROR_CAPTION = (
    f"A cell marked {text.ERROR_MARK} is not ranked. Its lower bound counts every image that could "
    "not be evaluated as fooled, and its upper bound as robust. Its other metrics count such "
    "images as attack failures."
)


class Column(NamedTuple):
    model: str
    name: str
    get_value: Callable[[Run], Any]  # a float, or None if the run does not measure the metric
    digits: int
    is_ranked: bool = False  # whether the lowest mean is bold
    size: int = 0  # the perturbation size of an accuracy column


@dataclass
class GridTable:
    title: str
    caption: str
    model_spans: dict[str, int]  # the column count under each model's heading
    header: list[str]
    row_groups: dict[str, list[list[str]]]  # by threat model, which is "" if there is only one
    footnotes: list[str]

    def split_by_model(self) -> dict[str, text.Table]:
        """Return one table for each model, for formats without multi-column headings."""
        all_rows = [
            [f"{name} ({threat_model})" if threat_model else name, *cells]
            for threat_model, rows in self.row_groups.items()
            for name, *cells in rows
        ]
        tables, start = {}, 1
        for model, span in self.model_spans.items():
            header, *rows = ([x[0], *x[start : start + span]] for x in (self.header, *all_rows))
            tables[model] = header, rows
            start += span
        return tables


class GridResults:
    """A grid's finished runs. `units` indexes them by unit, attack name and model name."""

    def __init__(self, cells: Sequence[GridCell], runs: Sequence[Run]) -> None:
        self.cell_runs = list(zip(cells, runs, strict=True))
        self.units: dict[str, dict[str, _RunsByModel]] = {}
        for cell, run in self.cell_runs:
            models = self.units.setdefault(run.unit, {}).setdefault(cell.attack_name, {})
            models.setdefault(cell.model_name, []).append(run)

    def group_by_model(self, unit: str) -> _RunsByModel:
        groups: _RunsByModel = {}
        for cell, run in self.cell_runs:
            if run.unit == unit:
                groups.setdefault(cell.model_name, []).append(run)
        return groups

    def group_by_attack(self, unit: str, model: str) -> dict[str, list[Run]]:
        return {attack: models.get(model, []) for attack, models in self.units[unit].items()}

    def get_sizes(self, unit: str) -> dict[str, list[int]]:
        """Return the reported sizes by model, since they depend on the input resolution."""
        return {model: list_reported_sizes(x) for model, x in self.group_by_model(unit).items()}

    def build_tables(self) -> list[GridTable]:
        tables = []
        for unit in self.units:
            tables += [self._build_accuracy_table(unit, targeted) for targeted in (False, True)]
            tables.append(self._build_size_table(unit))
        return [table for table in tables if table.model_spans]

    def build_analysis_tables(self) -> dict[str, text.Table]:
        return build_analysis_tables({cell.name: run for cell, run in self.cell_runs})

    def list_run_metrics(self) -> list[dict[str, Any]]:
        """Return the rows of runs.csv."""
        sizes = {unit: self.get_sizes(unit) for unit in self.units}
        return [
            {"model_name": cell.model_name, "attack_name": cell.attack_name, "seed": cell.seed}
            | ComparisonEntry(cell.name, [run], sizes[run.unit][cell.model_name]).build_csv_row()
            for cell, run in self.cell_runs
        ]

    def list_notes(self) -> list[str]:
        notes = (
            f"{cell.attack_name} on {cell.model_name}: {warning}"
            for cell, run in self.cell_runs
            for warning in list_warnings(run)
        )
        return list(dict.fromkeys(notes))

    def _build_accuracy_table(self, unit: str, is_targeted: bool) -> GridTable:
        """Return robust accuracy, or the target resistance of the models that have targets."""
        columns = [
            Column(model, str(size), partial(_get_accuracy, size), 1, is_ranked=True, size=size)
            for model, runs in self.group_by_model(unit).items()
            if get_protocol(runs[0]).targeted == is_targeted
            for size in list_reported_sizes(runs)
        ]
        rows = {
            attack: models
            for attack, models in self.units[unit].items()
            if any(get_protocol(run).accuracy_sizes for runs in models.values() for run in runs)
        }
        metric_name = text.format_metric_name(is_targeted)
        title = f"{metric_name} (%) by perturbation size in {format_unit_name(unit)}"
        caption = "Lower means a stronger attack. A dash is a size that the attack did not test."
        return self._build_table(title, caption, unit, columns, rows)

    def _build_size_table(self, unit: str) -> GridTable:
        """A fixed-size attack has one row for each size, with only its cost."""
        metrics = (
            ("Success (%)", partial(_get_metric, "success_rate"), 1, False),
            ("Median", partial(_get_metric, "median_size"), 1, True),
            ("Mean", partial(_get_metric, "mean_size"), 1, False),
            ("Passes", partial(_get_metric, "mean_passes"), 0, False),
            ("ms", _get_milliseconds, 0, False),
        )
        columns = [Column(model, *x) for model in self.group_by_model(unit) for x in metrics]
        rows: dict[str, _RunsByModel] = {}
        for attack, models in self.units[unit].items():
            for model, runs in models.items():
                for run in runs:
                    size = text.get_fixed_size(run)
                    label = f"{attack}, {format_size(size, unit)}" if size else attack
                    rows.setdefault(label, {}).setdefault(model, []).append(run)
        title = f"The fewest {format_unit_name(unit)} found, and the cost per image"
        caption = (
            "Over the correctly classified images. A failure is infinite in the median, and "
            "excluded from the mean. A dash is a metric that the attack does not optimize. An "
            "attack with given sizes stops at the smallest, so its sizes are upper bounds."
        )
        if any(run.distortion for _, run in self.cell_runs):
            caption += " Attacks with a distortion map overstate the model's robustness."
        return self._build_table(title, caption, unit, columns, rows)

    def _build_table(
        self,
        title: str,
        caption: str,
        unit: str,
        columns: list[Column],
        rows: dict[str, _RunsByModel],
    ) -> GridTable:
        row_groups = {}
        for threat_model, labels in _group_by_threat_model(rows).items():
            column_cells = (
                _format_column([rows[label].get(column.model, []) for label in labels], column)
                for column in columns
            )
            row_groups[threat_model] = list(map(list, zip(labels, *column_cells, strict=True)))
        column_models = [column.model for column in columns]
        model_spans = {
            _format_model_heading(model, runs[0]): column_models.count(model)
            for model, runs in self.group_by_model(unit).items()
            if model in column_models
        }
        if (seed_count := len({cell.seed for cell, _ in self.cell_runs})) > 1:
            caption += f" Mean ± standard deviation over {seed_count} seeds."
        caption += " The best is in bold."
        footnotes = []
        for label, models in rows.items():
            for model, runs in models.items():
                summary = max(map(get_summary, runs), key=lambda x: x["errors"])
                if summary["errors"] and model in column_models:
                    footnotes.append(text.format_error_footnote(f"{label} on {model}", summary))
        footnotes += [_ERROR_CAPTION] if footnotes else []
        header = ["Attack", *(column.name for column in columns)]
        return GridTable(title, caption, model_spans, header, row_groups, footnotes)


def _group_by_threat_model(rows: dict[str, _RunsByModel]) -> dict[str, list[str]]:
    """Group the row labels by eps and kappa. A key names only the parameters that vary."""
    parameters = {}
    for label, models in rows.items():
        run = next(iter(models.values()))[0]
        kappa = run.manifest["identity"]["attack"]["kappa"]
        parameters[label] = f"eps {text.format_eps(run)}", f"kappa {kappa:g}"
    groups: dict[str, list[str]] = {}
    for label, values in parameters.items():
        varying = [x for x in values if not all(x in other for other in parameters.values())]
        groups.setdefault(", ".join(varying), []).append(label)
    return groups


def _format_model_heading(model: str, run: Run) -> str:
    summary = get_summary(run)
    details = [format_count(summary["images"], "images")]
    if summary["labelled"]:
        details.append(f"{text.format_percent(summary['clean_accuracy'])} clean")
    if get_protocol(run).targeted:
        details.append("targeted")
    return f"{model} ({', '.join(details)})"


def _compute_bounds(size: int, run: Run) -> np.ndarray:
    """Return the bounds on accuracy in percent, which are equal if every image was evaluated."""
    bounds = compute_accuracy_bounds(Outcomes.of_table(run.results), [size])[str(size)]
    return 100 * np.array(bounds or [math.nan] * 2)


def _get_accuracy(size: int, run: Run) -> float | None:
    return _compute_bounds(size, run)[1] if size in get_protocol(run).accuracy_sizes else None


def _get_metric(name: str, run: Run) -> float | None:
    is_upper_bound = name.endswith("_size") and text.get_min_tested_size(run) > 1
    if is_upper_bound or (text.get_fixed_size(run) and name != "mean_passes"):
        return None
    if (value := get_summary(run)[name]) is None:
        return math.inf if name == "median_size" and get_summary(run)["attacked"] else math.nan
    return 100 * value if name == "success_rate" else value


def _get_milliseconds(run: Run) -> float:
    return 1000 * run.summary["seconds"] / max(get_summary(run)["attacked"], 1)


def _format_column(cell_runs: list[list[Run]], column: Column) -> list[str]:
    """Format one cell for each list of runs. A cell with errors is marked, and is not ranked."""
    ranked_values, marked_cells = [], {}
    for index, runs in enumerate(cell_runs):
        values = {run: x for run in runs if (x := column.get_value(run)) is not None}
        if any(get_summary(run)["errors"] for run in values):
            (cell,) = format_seed_statistics([list(values.values())], column)
            if column.size:
                bounds = np.mean([_compute_bounds(column.size, run) for run in values], axis=0)
                cell = " to ".join(f"{bound:.{column.digits}f}" for bound in bounds)
            marked_cells[index] = cell + text.ERROR_MARK
        ranked_values.append([] if index in marked_cells else list(values.values()))
    cells = format_seed_statistics(ranked_values, column)
    return [marked_cells.get(index, cell) for index, cell in enumerate(cells)]


def format_seed_statistics(cells: list[list[float]], column: Column) -> list[str]:
    """Format each cell's values as "mean ± std". The lowest of several rounded means is bold."""
    means = [round(float(np.mean(x)), column.digits) if x else math.nan for x in cells]
    valid_means = [mean for mean in means if not math.isnan(mean)]
    best_mean = min(valid_means) if column.is_ranked and len(valid_means) > 1 else None

    def format_cell(values: list[float], mean: float) -> str:
        if not math.isfinite(mean):
            return "∞" if math.isinf(mean) else "n/a" if values else text.UNTESTED_MARK
        statistics = [mean, np.std(values, ddof=1)] if len(values) > 1 else [mean]
        cell = " ± ".join(f"{x:,.{column.digits}f}" for x in statistics)
        return text.BoldCell(cell) if mean == best_mean else cell

    return list(map(format_cell, cells, means, strict=True))
