"""Evaluate a run's requirements. One that the records cannot establish does not hold."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.evaluation.convergence import (
    compute_convergence,
    format_failure_reason,
    format_rerun_options,
    format_size,
)
from sparsegan.evaluation.requirements import RATE_PATTERN, Requirement
from sparsegan.evaluation.statistics import convert_to_finite_or_none
from sparsegan.evaluation.summary import RunProtocol, summarize_records
from sparsegan.evaluation.task_metrics import compute_task_metrics
from sparsegan.runs.summary_schema import ReferenceCheck, RequirementOutcome
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.formatting import format_count

# The worst-case record, for the model, of an image that could not be evaluated.
WORST_CASE_VALUES = {"status": "fooled", "prediction": -1, "size": 1, "pixels": 1, "values": 1}
_CLASS_METRIC_PATTERN = re.compile(r"(precision|recall|f1)_")


def validate_requirement(requirement: Requirement, protocol: RunProtocol) -> None:
    """Raise ConfigError if no run with this protocol could support the requirement."""
    text, metric, name = requirement.text, requirement.metric, protocol.attack_name
    is_robust_accuracy = metric.startswith(("robust_accuracy", "map_at", "miou_at"))
    needs_classes = requirement.class_name or _CLASS_METRIC_PATTERN.match(metric)
    if needs_classes and not protocol.is_classification:
        raise ConfigError(
            f"{text} needs one class per image, and so --criterion Misclassification."
        )
    if protocol.targeted and (requirement.claims_robustness or is_robust_accuracy):
        raise ConfigError(
            f"A targeted attack cannot support {text}: an image that does not reach its target "
            "may still be misclassified. Run without --targets."
        )
    has_no_metric = protocol.hidden and (is_robust_accuracy or metric.startswith("target_"))
    if has_no_metric or (protocol.has_distortion_map and requirement.claims_robustness):
        raise ConfigError(
            f"An attack with a distortion map cannot support {text}: it overstates robustness. "
            "Run without --attack.distortion."
        )
    if requirement.size is not None and requirement.size not in protocol.tested_sizes:
        raise ConfigError(
            f"{name} does not test {format_size(requirement.size, protocol.unit)} with these "
            f"options, so it cannot support {text}."
        )
    if requirement.is_size_metric and min(protocol.tested_sizes[:1], default=1) > 1:
        raise ConfigError(
            f"With these options {name} does not search for the smallest perturbation, so "
            f"{metric} would be overstated. Require robust_accuracy_at.K instead."
        )
    if not protocol.labelled and (metric.startswith("clean_") or requirement.class_name):
        raise ConfigError(f"{text} needs labelled data.")
    if requirement.class_name:
        requirement.find_label(protocol.class_names)


def select_records(
    requirement: Requirement, table: pd.DataFrame, protocol: RunProtocol
) -> pd.DataFrame:
    """Return the records that the requirement applies to."""
    if requirement.class_name is None:
        return table
    return table[table["label"].astype(float) == requirement.find_label(protocol.class_names)]


def get_decisive_size(requirement: Requirement, protocol: RunProtocol) -> int:
    """Return the size at which a stronger attack would change the requirement's outcome."""
    if requirement.is_size_metric:
        return max(math.ceil(requirement.bound) - (requirement.comparison != ">"), 1)
    return requirement.size or (protocol.tested_sizes or ANY_SIZE)[-1]


def compute_gate_value(
    requirement: Requirement, table: pd.DataFrame, protocol: RunProtocol
) -> float:
    """Return the requirement's metric, with the error rows counted against the requirement.

    The metric is computed without those rows, with them fooled, and with them robust. The result
    is the least favourable of the three. With an error row, mAP and mIoU are NaN.
    """
    at = [requirement.size] if requirement.size else []
    rows = select_records(requirement, table, protocol)
    is_error, variants = rows["status"] == "error", [rows]
    if requirement.is_task_metric:
        smaller_sizes = [k for k in protocol.reported_sizes if k < (requirement.size or 0)]
        metrics = compute_task_metrics(rows, protocol.task, protocol.labelled, smaller_sizes + at)
        return math.nan if is_error.any() else requirement.get_value(metrics)
    if is_error.any() and _depends_on_errors(requirement):
        labels = rows["label"].fillna(0)
        worst_columns = {
            name: rows[name].mask(is_error, x) for name, x in WORST_CASE_VALUES.items()
        }
        worst_columns["clean_prediction"] = rows["clean_prediction"].fillna(-1)
        best_columns = {
            name: rows[name].mask(is_error, labels) for name in ("prediction", "clean_prediction")
        }
        best_columns["status"] = rows["status"].mask(is_error, "resisted")
        variants += [
            rows.assign(label=labels, **columns) for columns in (worst_columns, best_columns)
        ]
    values = [
        requirement.get_value(summarize_records(variant, protocol.unit, protocol.labelled, at))
        for variant in variants
    ]
    if any(map(math.isnan, values)):
        return math.nan
    if requirement.comparison == "==":
        return max(values, key=lambda value: abs(value - requirement.bound))
    return min(values) if requirement.comparison[0] == ">" else max(values)


def _depends_on_errors(requirement: Requirement) -> bool:
    metric = requirement.metric
    return requirement.is_size_metric or metric == "fooled" or bool(RATE_PATTERN.search(metric))


def evaluate_requirement(
    requirement: Requirement,
    table: pd.DataFrame,
    protocol: RunProtocol,
    reference_check: ReferenceCheck | None = None,
) -> RequirementOutcome:
    """Return the entry of `requirements` in summary.json.

    Args:
        requirement: One that `validate_requirement` accepts.
        table: All of the run's records.
        protocol: The run's protocol.
        reference_check: The result of `run_reference_check`, if it was run.
    """
    # `verify` compares the stored `reason`, so its wording is part of `METRICS_VERSION`.
    value = compute_gate_value(requirement, table, protocol)
    if not requirement.accepts(value):
        reason: str | None = f"the metric is {_format_value(value)}"
        error_count = int((select_records(requirement, table, protocol)["status"] == "error").sum())
        if error_count and _depends_on_errors(requirement):
            images = format_count(error_count, "images")
            reason = f"{reason}, with {images} that could not be evaluated counted against it"
    elif not _can_fail(requirement, table, protocol):
        reason = "there are too few images for it to fail, even if all were fooled. Use more images"
    else:
        reason = find_convergence_failure(requirement, table, protocol)
        reason = reason or _find_reference_failure(requirement, protocol, reference_check)
    return {
        "requirement": requirement.text,
        "value": convert_to_finite_or_none(value),
        "holds": reason is None,
        "reason": reason,
        "reference_check": reference_check,
    }


def _can_fail(requirement: Requirement, table: pd.DataFrame, protocol: RunProtocol) -> bool:
    """Whether an attack could falsify a claim of robustness. A wide interval can prevent that."""
    if not (requirement.claims_robustness and "interval" in requirement.metric):
        return True
    is_correct = table["status"].isin(["fooled", "resisted"])
    columns = {name: table[name].mask(is_correct, x) for name, x in WORST_CASE_VALUES.items()}
    return not requirement.accepts(
        compute_gate_value(requirement, table.assign(**columns), protocol)
    )


def find_convergence_failure(
    requirement: Requirement, table: pd.DataFrame, protocol: RunProtocol
) -> str | None:
    """Return why the search has not converged for a claim of robustness, or None."""
    if not requirement.claims_robustness:
        return None
    size = get_decisive_size(requirement, protocol)
    for rows in (select_records(requirement, table, protocol), table):
        (result,) = compute_convergence(rows, [size], protocol.attack_name).values()
        if not result["converged"]:
            return (
                f"robust accuracy at {format_size(size, protocol.unit)} has not converged: "
                f"{format_failure_reason(result)}. Run again with {format_rerun_options(result)}"
            )
    return None


def _find_reference_failure(
    requirement: Requirement, protocol: RunProtocol, check: ReferenceCheck | None
) -> str | None:
    if protocol.is_reference_attack or not requirement.claims_robustness:
        return None
    hint = "Run again with --attack Audit"
    if check is None:
        return f"{protocol.attack_name} was not checked against the default attack. {hint}"
    if check["holds"]:
        return None
    return (
        f"{protocol.attack_name} is too weak with these options: the default attack on "
        f"{format_count(check['images'], 'images')} changes the metric to "
        f"{_format_value(check['value'])}. {hint}"
    )


def _format_value(value: float | None) -> str:
    return "null" if value is None or math.isnan(value) else f"{value:.4g}"


def format_outcome(outcome: Mapping[str, Any]) -> str:
    """Return one sentence for an entry of `requirements`."""
    status = "holds" if outcome["holds"] else "does not hold"
    reason = outcome.get("reason") or f"the metric is {_format_value(outcome['value'])}"
    return f"{outcome['requirement']} {status}: {reason}."


def list_failures(outcomes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a sentence for each outcome that does not hold."""
    return [format_outcome(outcome) for outcome in outcomes if not outcome["holds"]]
