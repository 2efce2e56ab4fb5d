"""Terminal output."""

import re
import shlex

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sparsegan.evaluation.requirements import GATE_EXIT_STATUS
from sparsegan.evaluation.summary import get_summary
from sparsegan.reporting import text, verdict
from sparsegan.runs.run import Run

_MIN_CRITIC_ACCURACY = 0.7  # on attacks without a distortion map; trained critics exceed 0.8


def escape_control_characters(value: str) -> Text:
    """Return text that is interpreted neither as rich markup nor as terminal escape sequences."""
    style = "bold" if isinstance(value, text.BoldCell) else ""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", value), style)


def print_line(line: str, stderr: bool = False) -> None:
    Console(stderr=stderr, soft_wrap=True).print(escape_control_characters(line))


def print_table(content: text.Table) -> None:
    header, rows = content
    columns = (Column(escape_control_characters(name), overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    console = Console()
    (console if console.is_terminal else Console(width=220)).print(table)


def print_run_summary(run: Run) -> None:
    """Print the verdict, the accuracies, the key metrics, the warnings and the gate results."""
    print_line(verdict.format_headline(run))
    for header, rows in (text.build_accuracy_table(run), text.build_key_metric_table(run)):
        if rows:
            print_table((header, rows))
    for caveat in verdict.collect_caveats(run).values():
        print_line(caveat)
    for warning in get_summary(run)["warnings"]:
        print_line(f"Note: {warning}")
    print_line(f"Examples and all metrics: {run.directory / 'report.html'}")


def exit_on_gate_failures(failures: list[str]) -> None:
    """Print `failures` and exit with `GATE_EXIT_STATUS`, unless there are none."""
    for failure in failures:
        print_line(f"Failed: {failure}", stderr=True)
    if failures:
        raise SystemExit(GATE_EXIT_STATUS)


def print_training_summary(summary: text.Summary) -> None:
    rows = [["steps", str(summary["steps"])]]
    for name, value in summary.items():
        if isinstance(value, float):
            rows.append([name.replace("_", " "), text.format_number(value, 3)])
    print_table((["Metric", "Value"], rows))
    if summary["fault"]:
        print_line(summary["fault"])
        return
    if (critic_accuracy := summary.get("detection_without_map", 1)) < _MIN_CRITIC_ACCURACY:
        print_line(
            f"The critics are only {critic_accuracy:.0%} accurate on attacks without a map, so "
            "evading them will barely reduce detectability. Increase --trainer.max_steps."
        )
    option = "--model" if "accuracy" in summary else "--attack.distortion"
    print_line(f"Use it with: sparsegan attack {option} {shlex.quote(summary['weights'])}")
