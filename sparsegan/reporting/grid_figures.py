"""A grid's plots. A line is the mean over seeds, and its band is their range."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.figure import Figure

from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.evaluation.summary import get_protocol, get_summary
from sparsegan.reporting import curves, text
from sparsegan.reporting.grid import GridResults
from sparsegan.runs.run import Run
from sparsegan.utils.visualization import NotebookFigure

_MAX_PANEL_COLUMNS = 3


def plot_grid_figures(results: GridResults) -> dict[str, tuple[str, Figure]]:
    """Return each caption and figure, by its file stem."""
    figures = {}
    for unit in results.units:
        suffix = "" if unit == "pixels" else f"-{unit.replace(':', '-')}"
        if any(results.get_sizes(unit).values()):
            runs = [run for _, run in results.cell_runs if run.unit == unit]
            metric_name = curves.format_accuracy_label(run.results for run in runs)
            caption = f"{metric_name} against perturbation size."
            if any(get_summary(run)["errors"] for run in runs):
                caption += " Runs that could not evaluate some images are omitted."
            figures[f"accuracy{suffix}"] = caption, _plot_accuracy(results, unit)
        caption = "Success rate within each size, against the passes per image."
        figures[f"passes{suffix}"] = caption, _plot_success_by_passes(results, unit)
    return figures


def _aggregate_seeds(points: Iterable[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean, shape (points,), and the range, shape (2, points), over the seeds."""
    statistics = np.array([[np.mean(x), min(x), max(x)] for x in points]).T
    return statistics[0], statistics[1:]


def _collect_accuracies(runs: list[Run], size_grid: list[int]) -> dict[int, list[float]]:
    """Return, for each size in increasing order, the accuracy of each run that tested it."""
    accuracies: dict[int, list[float]] = {}
    for run in runs:
        tested_sizes = get_protocol(run).accuracy_sizes
        counts, total = curves.count_robust_images(run.results, size_grid)
        for size, count in zip(size_grid, counts, strict=True):
            if total and size in tested_sizes and not get_summary(run)["errors"]:
                accuracies.setdefault(size, []).append(count / total)
    return dict(sorted(accuracies.items()))


def _plot_accuracy(results: GridResults, unit: str) -> Figure:
    """Draw one panel for each model."""
    models = [model for model, sizes in results.get_sizes(unit).items() if sizes]
    column_count = min(len(models), _MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(models) / column_count)
    figure_size = max(3.6 * column_count, 5), 2.9 * row_count + 0.5
    figure, lines = NotebookFigure(figure_size, layout="constrained"), {}
    for panel_number, model in enumerate(models, 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        model_runs = results.group_by_model(unit)[model]
        size_grid = curves.make_size_grid((run.results, run.tested_sizes) for run in model_runs)
        for index, (attack, runs) in enumerate(results.group_by_attack(unit, model).items()):
            if accuracies := _collect_accuracies(runs, size_grid):
                series = list(accuracies), *_aggregate_seeds(accuracies.values())
                as_points = bool(text.get_fixed_size(runs[0]))
                lines[attack] = curves.draw_series(axes, index, *series, as_points)
        y_label = curves.format_accuracy_label(run.results for run in model_runs)
        curves.style_size_axes(axes, size_grid[-1], unit, y_label)
        axes.set_title(model, parse_math=False)
    curves.add_legend(figure, lines, 2 * column_count)
    return figure


def _compute_success_rates(run: Run, size: int, passes: np.ndarray) -> np.ndarray:
    """Return the fraction of attacked images fooled within `size`, after each of `passes`."""
    counts = np.searchsorted(np.sort(run.list_passes_to_size(size)), passes, "right")
    return np.asarray(counts / max(get_summary(run)["attacked"], 1))


def _plot_success_by_passes(results: GridResults, unit: str) -> Figure:
    """Draw a row of panels for each model, with one panel for each size."""
    sizes = {model: x or [ANY_SIZE[-1]] for model, x in results.get_sizes(unit).items()}
    column_count = max(map(len, sizes.values()))
    figure_size = max(2.5 * column_count, 5), 2.4 * len(sizes) + 0.6
    figure, lines = NotebookFigure(figure_size, layout="constrained"), {}
    for row, (model, model_runs) in enumerate(results.group_by_model(unit).items()):
        pass_counts = (run.results["forwards"] + run.results["backwards"] for run in model_runs)
        max_passes = max(10, *(int(counts.fillna(0).max()) for counts in pass_counts))
        passes = np.unique(np.geomspace(1, max_passes, 150).round())
        for column, size in enumerate(sizes[model]):
            axes = figure.add_subplot(len(sizes), column_count, row * column_count + column + 1)
            for index, (attack, runs) in enumerate(results.group_by_attack(unit, model).items()):
                if runs := [run for run in runs if size in (run.tested_sizes or ANY_SIZE[-1:])]:
                    rates = np.array([_compute_success_rates(run, size, passes) for run in runs])
                    series = passes.tolist(), *_aggregate_seeds(rates.T)
                    lines[attack] = curves.draw_series(axes, index, *series)
            y_label = "" if column else f"{model}\nSuccess rate"
            curves.style_log_axes(axes, 1, 1.1 * max_passes, "Passes", y_label)
            axes.set_title(text.format_size_label(size, unit), fontsize=10)
    curves.add_legend(figure, lines, min(2 * column_count, 6))
    return figure
