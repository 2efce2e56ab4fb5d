"""`sparsegan harden`."""

import shlex
from dataclasses import fields
from pathlib import Path

from sparsegan.api.fitting import harden
from sparsegan.cli.job_parser import parse_job_arguments
from sparsegan.config import HardenSettings, ModelOptions
from sparsegan.reporting import text
from sparsegan.reporting.console import print_line, print_table
from sparsegan.reporting.hardening import build_class_table

_MAX_PRINTED_CLASSES = 10


def main(arguments: list[str]) -> None:
    parsed = parse_job_arguments("harden", arguments)
    result = harden(**parsed.to_keywords(), command=shlex.join(["sparsegan", "harden", *arguments]))
    summary, rows = result.summary, result.summary["before_and_after"]
    print_table(text.build_paired_accuracy_table(rows, summary["unit"]))
    print_table(build_class_table(summary, _MAX_PRINTED_CLASSES))
    step = f"{summary['kept_step']:,} of {summary['steps']:,}"
    print_line(f"On {rows[0]['images']:,} images, with the weights of step {step}.")
    for note in summary["notes"]:
        print_line(f"Note: {note}")
    print_line(f"Report: {result.directory / 'report.html'}")
    if summary["kept_step"]:
        model_arguments = shlex.join(list_model_arguments(parsed.settings, result.directory))
        print_line(f"Use it with: sparsegan attack {model_arguments} --data DATA")


def list_model_arguments(settings: HardenSettings, run_directory: Path) -> list[str]:
    """Return the options that load the hardened model."""
    arguments = ["--model", settings.model, "--weights", str(run_directory)]
    defaults = HardenSettings()
    for name in (*(entry.name for entry in fields(ModelOptions)), "classes", "label_offset"):
        value = getattr(settings, name)
        if value != getattr(defaults, name) and not name.startswith("weights"):
            arguments += [
                f"--{name}",
                str(value).lower() if isinstance(value, bool) else str(value),
            ]
    return arguments
