"""Recompute the metrics and gates of a finished run from its records."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sparsegan.evaluation.gates import evaluate_requirement, validate_requirement
from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.evaluation.requirements import flatten_metrics, parse_requirements
from sparsegan.evaluation.summary import (
    compute_record_metrics,
    get_protocol,
    has_current_metrics,
    read_search_records,
    summarize_outcomes,
)
from sparsegan.runs.run import Run
from sparsegan.runs.schema import Status
from sparsegan.runs.summary_schema import RequirementOutcome
from sparsegan.utils.errors import UserError


def evaluate_stored_requirements(
    run: Run, texts: str | Sequence[str] | None
) -> list[RequirementOutcome]:
    """Evaluate requirements on a finished run, which need not have been started with them."""
    if not (requirements := parse_requirements(texts)):
        return []
    protocol, table = get_protocol(run), read_search_records(run)
    outcomes: list[RequirementOutcome] = []
    stored = run.summary.get("requirements", ())
    checks = {outcome["requirement"]: outcome.get("reference_check") for outcome in stored}
    for requirement in requirements:
        try:
            validate_requirement(requirement, protocol)
        except UserError as error:
            text, reason = requirement.text, str(error).rstrip(".")
            outcomes.append({"requirement": text, "value": None, "holds": False, "reason": reason})
        else:
            check = checks.get(requirement.text)
            outcomes.append(evaluate_requirement(requirement, table, protocol, check))
    return outcomes


def iter_expected_metrics(run: Run) -> Iterator[tuple[str, Any]]:
    """Yield each key of summary.json that depends on the records, with its expected value.

    The definitions are those of the release that wrote the run.
    """
    labelled = run.manifest["preflight"]["accuracy"] is not None
    stored_outcomes = run.summary.get("requirements", [])
    texts = [outcome["requirement"] for outcome in stored_outcomes]
    if has_current_metrics(run):
        protocol = get_protocol(run)._replace(labelled=labelled)
        yield from compute_record_metrics(read_search_records(run), protocol).items()
        yield "requirements", evaluate_stored_requirements(run, texts)
        return
    for name, value in _compute_version_1_metrics(run, labelled).items():
        if name in run.summary or run.has_sizes:
            yield name, value
    if stored_outcomes:
        values = dict(flatten_metrics(run.summary))
        outcomes = [
            {
                "requirement": requirement.text,
                "value": values.get(requirement.metric),
                "holds": requirement.accepts(requirement.get_value(run.summary)),
            }
            for text in texts
            for requirement in parse_requirements(text)
        ]
        yield "requirements", outcomes


def _compute_version_1_metrics(run: Run, labelled: bool) -> dict[str, Any]:
    """Version 1 excludes error rows from success rates, and has no `target_resistance`."""
    outcomes = Outcomes.of_table(run.results, labelled)
    outcomes = outcomes._replace(
        size=outcomes.size.where(outcomes.status != Status.error, torch.nan),
        targeted=torch.zeros_like(outcomes.targeted),
    )
    return {"unit": run.unit, **summarize_outcomes(outcomes, run.results, run.reported_sizes)}
