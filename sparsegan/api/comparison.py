"""`sparsegan.compare`."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from sparsegan.api.options import PathLike, Sizes
from sparsegan.api.results import Result, RunLike, open_attack_run, raise_on_failures, to_list
from sparsegan.config import parse_sizes
from sparsegan.reporting.compare import Comparison, compare_runs
from sparsegan.reporting.curves import plot_success_curves
from sparsegan.reporting.exports import export_comparison
from sparsegan.reporting.regression_gate import list_regressions
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.formatting import format_count


class RunComparison(Result):
    """The comparison of several attack runs.

    Attributes:
        table: One row of metrics per run.
        details: The formatted tables, the paired tests and the notes.
    """

    def __init__(self, details: Comparison, regressions: list[str]) -> None:
        self.details, self._regressions = details, regressions
        self.table = pd.DataFrame(details.rows)

    @property
    def verdict(self) -> str:
        verdicts = " ".join(pair.format_verdict() for pair in self.details.model_pairs)
        return verdicts or f"{format_count(len(self.details.runs), 'runs')}; see `table`."

    @property
    def failures(self) -> list[str]:
        return self._regressions

    def plot(self) -> Figure:
        """Return the success curves of the runs that have the unit of the first run."""
        unit, results = next(iter(self.details.curves.items()))
        return plot_success_curves(results, unit)

    def _repr_html_(self) -> str:
        return self._render_html(self.details.tables, self.plot(), self.details.notes)


def compare(
    *runs: RunLike | Sequence[RunLike],
    at: Sizes | None = None,
    fail_on_fall: bool = False,
    out: PathLike | None = None,
) -> RunComparison:
    """Compare models under one attack, or attacks on one model.

    Args:
        *runs: Results of `evaluate` or run directories, or a list of them. The first is the
            baseline.
        at: The perturbation sizes to compare at. The default is those that the runs report.
        fail_on_fall: Raise if a later model is significantly less accurate than the first,
            overall or on a class, or if the runs cannot detect such a regression.
        out: A directory for comparison.md, .tex, .csv and .html.

    Returns:
        The metrics of each run, and the paired tests.

    Raises:
        UserError: With `fail_on_fall`, if the runs differ in their attack or images.
        AssertionError: With `fail_on_fall`, on a regression. Its `result` is the comparison.
    """
    opened_runs = [open_attack_run(run) for entry in runs for run in to_list(entry)]
    if not opened_runs:
        raise ConfigError("runs: expected at least one run, got none.")
    sizes = () if at is None else parse_sizes(at)
    comparison = compare_runs(opened_runs, sizes)
    if out:
        export_comparison(comparison, Path(out))
    regressions = list_regressions(comparison.runs, sizes) if fail_on_fall else []
    return raise_on_failures(RunComparison(comparison, regressions))
