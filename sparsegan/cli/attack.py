"""`sparsegan attack`."""

from sparsegan.api.evaluation import evaluate
from sparsegan.api.results import GateError
from sparsegan.cli.job_parser import JobArguments, parse_job_arguments
from sparsegan.evaluation.summary import has_evaluated_images
from sparsegan.reporting.console import exit_on_gate_failures, print_run_summary
from sparsegan.utils.errors import UserError


def parse_attack(arguments: list[str]) -> JobArguments:
    return parse_job_arguments("attack", arguments)


def main(arguments: list[str]) -> None:
    try:
        evaluation = evaluate(**parse_attack(arguments).to_keywords())
    except GateError as error:
        evaluation = error.result
    print_run_summary(evaluation.run)
    if not has_evaluated_images(evaluation.run):
        raise UserError("No image could be evaluated.")
    exit_on_gate_failures(evaluation.failures)
