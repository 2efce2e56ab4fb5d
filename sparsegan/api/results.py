"""What the API functions return, and `load_run`."""

from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from sparsegan.engine.problem.units import format_unit_name
from sparsegan.evaluation.gates import list_failures
from sparsegan.evaluation.requirements import RequirementError
from sparsegan.reporting import text
from sparsegan.reporting.curves import plot_success_curves
from sparsegan.reporting.pages import encode_data_uri, plot_run_curve
from sparsegan.reporting.verdict import format_headline
from sparsegan.runs.run import Run
from sparsegan.runs.run_directory import SUMMARY_FILE, read_manifest
from sparsegan.utils.errors import ConfigError, RunDirectoryError
from sparsegan.utils.files import read_json
from sparsegan.utils.visualization import NotebookFigure

type RunLike = Evaluation | Run | str | Path


class Result:
    """Shows a verdict as its `repr`, and adds tables, a chart and notes in a notebook."""

    @property
    def verdict(self) -> str:
        """The main finding, in one line."""
        raise NotImplementedError

    @property
    def failures(self) -> list[str]:
        """The requirements that are not met."""
        return []

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.verdict}>"

    def _repr_html_(self) -> str:
        return self._render_html()

    def _render_html(
        self,
        tables: Mapping[str, text.Table] | None = None,
        chart: Figure | Path | None = None,
        notes: Iterable[str] = (),
    ) -> str:
        elements = [f"<p><strong>{escape(self.verdict)}</strong></p>"]
        for title, (header, rows) in (tables or {}).items():
            if rows:
                table = pd.DataFrame(rows, columns=header).to_html(index=False, escape=True)
                elements += [f"<p>{escape(title)}</p>", table]
        if isinstance(chart, Figure) or (chart and chart.is_file()):
            image = chart if isinstance(chart, Figure) else Image.open(chart).convert("RGB")
            elements.append(f'<img alt="Chart" src="{encode_data_uri(image)}">')
        elements += [f"<p>{escape(note)}</p>" for note in (*self.failures, *notes)]
        return f"<div>{''.join(elements)}</div>"


class GateError(RequirementError):
    """Raised after the work has finished, so `result` is complete."""

    result: Any


def raise_on_failures[R: Result](result: R) -> R:
    """Return `result` if it meets its requirements."""
    if result.failures:
        error = GateError(" ".join(result.failures))
        error.result = result
        raise error
    return result


class Evaluation(Result, tuple[dict[str, Any], pd.DataFrame]):
    """A finished attack run. It unpacks as `summary, results`.

    Attributes:
        summary: The contents of summary.json, and the run directory under "folder".
        results: One row per image.
        directory: The run directory.
    """

    run: Run

    def __new__(cls, run: Run) -> Self:
        summary = {**run.summary, "folder": str(run.directory)}
        evaluation = super().__new__(cls, (summary, run.results))
        evaluation.run = run
        return evaluation

    def __init__(self, run: Run) -> None:
        self.summary, self.results = self
        self.directory = run.directory

    def __getnewargs__(self) -> tuple[Run]:
        return (self.run,)

    @property
    def verdict(self) -> str:
        return f"{format_headline(self.run)} See {self.directory}."

    @property
    def failures(self) -> list[str]:
        return list_failures(self.summary.get("requirements", []))

    def plot(self) -> Figure:
        """Return the success rate as a function of the perturbation size."""
        return plot_success_curves({"": self.results}, self.summary["unit"])

    def _repr_html_(self) -> str:
        tables = {"": text.build_accuracy_table(self.run)}
        return self._render_html(tables, plot_run_curve(self.run)[0], self.summary["warnings"])


class _FitResult(Result):
    def __init__(self, summary: dict[str, Any], directory: Path | None = None) -> None:
        self.summary = summary
        self.directory = directory or Path(summary["weights"]).parent
        self.weights = self.directory / PureWindowsPath(summary["weights"]).name  # either separator


class Hardening(_FitResult):
    """A finished hardening run.

    Attributes:
        summary: The contents of summary.json.
        weights: The file with the hardened weights.
        directory: The run directory.
    """

    @property
    def verdict(self) -> str:
        rows = self.summary["before_and_after"]
        robust = next((row for row in rows if row["size"] == self.summary.get("pixels")), rows[-1])
        clean_change, robust_change = (
            f"{text.format_percent(row['before'])} -> {text.format_percent(row['after'])}"
            for row in (rows[0], robust)
        )
        return (
            f"Clean accuracy {clean_change}; robust accuracy at size {robust['size']} "
            f"{robust_change}. See {self.directory}."
        )

    def plot(self) -> Figure:
        """Return accuracy as a function of the perturbation size, before and after."""
        figure = NotebookFigure((6.4, 3.4), layout="constrained")
        axes, table = figure.subplots(), pd.DataFrame(self.summary["before_and_after"])
        for stage in ("before", "after"):
            axes.plot(table["size"], table[stage], marker="o", label=stage.capitalize())
        unit = format_unit_name(self.summary["unit"])
        axes.set(xlabel=f"Perturbed {unit}", ylabel="Accuracy", ylim=(-0.02, 1.02))
        axes.legend(frameon=False)
        return figure

    def _repr_html_(self) -> str:
        summary = self.summary
        table = text.build_paired_accuracy_table(summary["before_and_after"], summary["unit"])
        return self._render_html({"": table}, self.plot(), summary["notes"])


class Training(_FitResult):
    """A finished training run.

    Attributes:
        summary: The contents of summary.json, with the held-out metrics.
        weights: The exported weights, for `model` or for an attack's `distortion`.
        directory: The run directory.
    """

    @property
    def verdict(self) -> str:
        outcome = self.summary.get("fault") or f"Trained for {self.summary['steps']:,} steps."
        return f"{outcome} See {self.weights}."

    def _repr_html_(self) -> str:
        metrics = self.summary.items()
        rows = [[name, f"{value:.4g}"] for name, value in metrics if isinstance(value, float)]
        return self._render_html({"": (["Metric", "Value"], rows)}, self.directory / "maps.png")


def load_run(directory: str | Path) -> Evaluation | Hardening | Training:
    """Open a finished run of `evaluate`, `harden` or `train`, or of their commands.

    Args:
        directory: The run directory.

    Returns:
        What the function that wrote the run returned.

    Raises:
        UserError: If `directory` does not contain a finished run.
    """
    if not isinstance(directory, str | Path):
        raise ConfigError(f"directory: expected a path, got {type(directory).__name__}.")
    directory = Path(directory)
    if "attack" in read_manifest(directory)["identity"]:
        return Evaluation(Run(directory))
    if not (directory / SUMMARY_FILE).is_file():
        raise RunDirectoryError(f"{directory} is unfinished. Repeat its command to resume it.")
    summary = read_json(directory / SUMMARY_FILE)
    return (Hardening if "before_and_after" in summary else Training)(summary, directory)


def open_attack_run(run: RunLike) -> Run:
    """Read an attack run from its directory, since the files may have changed."""
    if isinstance(run, Evaluation | Run):
        return Run(run.directory)
    if not isinstance(run, str | Path):
        raise ConfigError(
            f"run: expected an Evaluation or its run directory, got {type(run).__name__}."
        )
    return Run(run)


def to_list(value: Any) -> list[Any]:
    """Accept one item in place of a list or tuple of items. An Evaluation is one item."""
    if value is None:
        return []
    return list(value) if type(value) in (list, tuple) else [value]
