"""`sparsegan grid`."""

import sys

from sparsegan.api.grids import VerificationError, grid
from sparsegan.api.results import GateError
from sparsegan.config.commands import parse_command
from sparsegan.reporting.console import exit_on_gate_failures, print_line, print_table


def main(arguments: list[str]) -> None:
    try:
        result = grid(**parse_command("grid", arguments), distributed=True, use_wandb=True)
    except GateError as error:
        result = error.result
    except VerificationError as error:
        sys.exit(str(error))
    for title, table in result.tables.items():
        print_line(title)
        print_table(table)
    for note in result.notes:
        print_line(f"Note: {note}")
    print_line(
        f"Grid directory: {result.directory} (open grid.html, or run pdflatex grid.tex in it)"
    )
    exit_on_gate_failures(result.failures)
