"""Plots of success rate and robust accuracy against perturbation size."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.evaluation.statistics import compute_wilson_interval
from sparsegan.evaluation.summary import select_attacked_records
from sparsegan.reporting.text import ERROR_MARK, format_metric_name
from sparsegan.utils.visualization import NotebookFigure

type CurveInput = tuple[pd.DataFrame, range]  # a run's records and its tested sizes

# Okabe and Ito's colorblind-safe palette.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", "-.", ":")
_MARKERS = "osD^v"


def _get_line_style(index: int) -> dict[str, Any]:
    line_style = _LINE_STYLES[index % len(_LINE_STYLES)]
    return {"color": _COLORS[index % len(_COLORS)], "linestyle": line_style, "linewidth": 2}


def draw_series(
    axes: Axes, index: int, x: Sequence[float], y: Any, bounds: Any, as_points: bool = False
) -> Line2D:
    """Draw a step curve with a band, or points with error bars. `bounds` has shape (2, len(x))."""
    style, (low, high) = _get_line_style(index), bounds
    color = style["color"]
    if as_points:
        axes.vlines(x, low, high, color=color)
        return axes.plot(x, y, color=color, linestyle="", marker=_MARKERS[index % len(_MARKERS)])[0]
    axes.fill_between(x, low, high, step="post", color=color, alpha=0.15, linewidth=0)
    return axes.step(x, y, where="post", **style)[0]


def style_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def style_log_axes(axes: Axes, x_min: float, x_max: float, x_label: str, y_label: str) -> None:
    """Set a logarithmic x-axis for counts and a percentage y-axis."""
    axes.set(xscale="log", xlim=(x_min, x_max), ylim=(-0.02, 1.02))
    decades_per_inch = np.log10(x_max / x_min) / (axes.bbox.width / axes.figure.dpi)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades_per_inch < 0.7 else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    style_axes(axes, x_label, y_label)


def style_size_axes(axes: Axes, max_size: float, unit: str, y_label: str) -> None:
    style_log_axes(axes, 0.9, max_size, f"Perturbation size ({format_unit_name(unit)})", y_label)


def add_legend(figure: Figure, lines: dict[str, Line2D], column_count: int = 2) -> None:
    if any(lines):  # the curve of a single run has an empty name
        options: dict[str, Any] = {"loc": "outside lower center", "fontsize": 8, "frameon": False}
        legend = figure.legend(list(lines.values()), list(lines), ncols=column_count, **options)
        for label in legend.get_texts():
            label.set_parse_math(False)


def create_figure(has_legend: bool) -> Figure:
    """Use constrained layout only for a legend, since it doubles the rendering time."""
    if has_legend:
        return NotebookFigure((6.4, 3.6), layout="constrained")
    figure = NotebookFigure((6.4, 3.4))
    figure.subplots_adjust(0.12, 0.15, 0.98, 0.97)
    return figure


def compute_success_curve(results: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct perturbation sizes, and the cumulative success rate at each."""
    sizes = select_attacked_records(results)["size"].to_numpy()
    distinct_sizes, counts = np.unique(sizes[np.isfinite(sizes)], return_counts=True)
    return distinct_sizes.astype(int), counts.cumsum() / max(len(sizes), 1)


def plot_success_curves(runs: dict[str, pd.DataFrame], unit: str) -> Figure:
    """Plot the success rate against size. `runs` maps each legend label to a run's records."""
    figure = create_figure(any(runs))
    axes, lines = figure.subplots(), {}
    curves = {name: compute_success_curve(results) for name, results in runs.items()}
    max_size = 1.5 * max(sizes.max(initial=6) for sizes, _ in curves.values())
    for index, (name, (sizes, rates)) in enumerate(curves.items()):
        x, y = [0.9, *sizes, max_size], [0, *rates, rates.max(initial=0)]
        (lines[name],) = axes.step(x, y, where="post", **_get_line_style(index))
    style_size_axes(axes, max_size, unit, "Success rate")
    add_legend(figure, lines)
    return figure


def count_robust_images(results: pd.DataFrame, sizes: Sequence[int]) -> tuple[np.ndarray, int]:
    """Return the count of robust images at each size, and the count of evaluated images."""
    min_sizes = Outcomes.of_table(results).min_adversarial_size.numpy()
    sorted_sizes = np.sort(min_sizes[~np.isnan(min_sizes)])
    return len(sorted_sizes) - np.searchsorted(sorted_sizes, sizes, "right"), len(sorted_sizes)


def format_accuracy_label(tables: Iterable[pd.DataFrame]) -> str:
    """Return the name of the metric that these runs' curves show."""
    names = sorted({format_metric_name(table["target"].notna().any()) for table in tables})
    return " or ".join(names).capitalize()


def make_size_grid(runs: Iterable[CurveInput]) -> list[int]:
    """Return log-spaced sizes that cover each run's perturbations and smallest tested size."""
    sparse_runs = [(results, tested_sizes) for results, tested_sizes in runs if tested_sizes]
    min_sizes = [tested_sizes[0] for _, tested_sizes in sparse_runs]
    max_sizes = [int(results["size"].fillna(0).max()) for results, _ in sparse_runs]
    grid = np.geomspace(1, 1.5 * max([6, *min_sizes, *max_sizes]), 150)
    return sorted({*grid.round().astype(int).tolist(), *min_sizes})


def plot_accuracy_curves(runs: dict[str, CurveInput], unit: str) -> Figure:
    """Plot robust accuracy with 95% intervals, at the sizes that each run tested.

    The line counts the images that could not be evaluated as fooled, and the band's upper edge
    counts them as robust.
    """
    figure = create_figure(any(runs))
    axes, lines = figure.subplots(), {}
    size_grid = make_size_grid(runs.values())
    for index, (name, (results, tested_sizes)) in enumerate(runs.items()):
        sizes = [size for size in size_grid if size in tested_sizes]
        counts, total = count_robust_images(results, sizes)
        if sizes and total:
            error_count = int((results["status"] == "error").sum())
            total += error_count
            bounds = [
                np.array([compute_wilson_interval(n + offset, total) for n in counts])[:, side]
                for side, offset in enumerate((0, error_count))
            ]
            label = name + ERROR_MARK if name and error_count else name
            lines[label] = draw_series(axes, index, sizes, counts / total, bounds, len(sizes) == 1)
    y_label = format_accuracy_label(results for results, _ in runs.values())
    style_size_axes(axes, size_grid[-1], unit, y_label)
    add_legend(figure, lines)
    return figure
