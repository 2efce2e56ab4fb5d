"""`sparsegan detect`."""

from sparsegan.api.analysis import detect
from sparsegan.config.commands import parse_command
from sparsegan.reporting.console import print_line, print_table


def main(arguments: list[str]) -> None:
    result = detect(**parse_command("detect", arguments))
    print_table(result.table)
    print_line(result.verdict)
