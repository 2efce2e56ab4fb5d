"""`sparsegan compare`."""

from sparsegan.api.comparison import compare
from sparsegan.api.results import GateError
from sparsegan.config.commands import parse_command
from sparsegan.reporting.compare import Comparison
from sparsegan.reporting.console import exit_on_gate_failures, print_line, print_table
from sparsegan.reporting.exports import RENDERERS


def main(arguments: list[str]) -> None:
    options = parse_command("compare", arguments)
    runs, output_format = options.pop("runs"), options.pop("format")
    try:
        result = compare(runs, **options)
    except GateError as error:
        result = error.result
    if output_format:
        print(RENDERERS[output_format](result.details), end="")
    else:
        _print_comparison(result.details)
    exit_on_gate_failures(result.failures)


def _print_comparison(comparison: Comparison) -> None:
    for title, table in comparison.tables.items():
        print_line(title)
        print_table(table)
    for pair in comparison.model_pairs:
        print_line(pair.format_verdict())
    for note in comparison.notes:
        print_line(f"Note: {note}")
