"""`sparsegan verify`."""

import sys

from sparsegan.api.analysis import MAX_DISPLAYED_MISMATCHES, verify
from sparsegan.config.commands import parse_command
from sparsegan.reporting.console import print_line


def main(arguments: list[str]) -> None:
    result = verify(**parse_command("verify", arguments))
    for mismatch in result.mismatches[:MAX_DISPLAYED_MISMATCHES]:
        print_line(mismatch)
    if result.mismatches:
        sys.exit(result.verdict)
    print_line(result.verdict)
    print_line(f"Not checked: {'; '.join(result.unverified_claims)}.")
