"""Plots of visibility and detector accuracy against perturbed pixels, with one point per run."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sparsegan.reporting.curves import add_legend, create_figure, draw_series, style_axes
from sparsegan.runs.run import Run

type _Estimate = tuple[float, float, float]  # a value, and its error bar's lower and upper end


def plot_imperceptibility(runs: dict[str, Run]) -> dict[str, Figure]:
    """Return the plots by title. Each omits the runs that lack its metric or have no success."""
    visibilities: dict[str, _Estimate] = {}
    detections: dict[str, _Estimate] = {}
    for name, run in runs.items():
        if len(values := run.results["visibility"].dropna()):
            visibilities[name] = tuple(values.quantile([0.5, 0.25, 0.75]))
        if run.summary["fooled"] and (detection := run.strongest_detection):
            detections[name] = detection["accuracy"], *detection["interval"]
    figures = {}
    if visibilities:
        figures["Visibility"] = _plot_estimates(runs, visibilities, "Visibility, with quartiles")
        figures["Visibility"].axes[0].set_ylim(bottom=0)
    if detections:
        figures["Detection"] = _plot_estimates(runs, detections, "Highest detector accuracy")
        axes = figures["Detection"].axes[0]
        axes.axhline(0.5, color="grey", linestyle=":")
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    return figures


def _plot_estimates(runs: dict[str, Run], estimates: dict[str, _Estimate], y_label: str) -> Figure:
    figure = create_figure(has_legend=True)
    axes, lines = figure.subplots(), {}
    for name, (value, *bounds) in estimates.items():
        index, pixels = list(runs).index(name), runs[name].summary["mean_pixels"]
        lines[name] = draw_series(axes, index, [pixels], [value], bounds, as_points=True)
    axes.set_xlim(left=0)
    style_axes(axes, "Mean perturbed pixels", y_label)
    add_legend(figure, lines)
    return figure
