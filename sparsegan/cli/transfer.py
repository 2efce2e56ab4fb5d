"""`sparsegan transfer`."""

from sparsegan.api.analysis import transfer
from sparsegan.config.commands import parse_command
from sparsegan.reporting.console import print_table


def main(arguments: list[str]) -> None:
    print_table(transfer(**parse_command("transfer", arguments)).table)
