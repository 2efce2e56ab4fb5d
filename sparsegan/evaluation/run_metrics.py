"""The run metrics that need the model: the random baseline and the requirement outcomes."""

from collections.abc import Sequence

import pandas as pd
import torch

from sparsegan.attacks import Attack, RandomPixels
from sparsegan.attacks.sizes import get_default_sizes, select_reported_sizes
from sparsegan.data.source import sample_indices
from sparsegan.engine.problem.units import Units
from sparsegan.evaluation.gates import (
    compute_gate_value,
    evaluate_requirement,
    find_convergence_failure,
    validate_requirement,
)
from sparsegan.evaluation.outcomes import Outcomes, convert_column_to_tensor
from sparsegan.evaluation.reference_check import run_reference_check
from sparsegan.evaluation.requirements import parse_requirements
from sparsegan.evaluation.sample_attack import attack_sample, get_sample_size
from sparsegan.evaluation.statistics import compute_median, convert_to_finite_or_none
from sparsegan.evaluation.summary import (
    RunProtocol,
    compute_record_metrics,
    select_attacked_records,
    summarize_records,
)
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.evaluation.task_metrics import compute_task_metrics
from sparsegan.runs.schema import COLUMNS, CRITERION_SCHEMA
from sparsegan.runs.settings import serialize_attack
from sparsegan.runs.summary_schema import RandomBaseline, RatesBySize, RunMetrics, SizeMetrics
from sparsegan.utils.errors import ConfigError


def get_reported_sizes(task: EvaluationTask, attack: Attack) -> tuple[int, ...]:
    """Return the sizes at which a run reports robust accuracy. With `hidden` there are none."""
    if getattr(attack, "hidden", False):
        return ()
    requested = attack.at or get_default_sizes(Units(attack.unit, task.shape).total)
    required = {x.size for x in parse_requirements(task.settings.require) if x.size}
    return select_reported_sizes(sorted({*requested, *required}), attack.get_tested_sizes())


def _build_protocol(task: EvaluationTask, attack: Attack) -> RunProtocol:
    return RunProtocol(
        attack_name=type(attack).__name__,
        attack_options=serialize_attack(attack)["init_args"],
        unit=attack.unit,
        labelled=task.is_labelled,
        targeted=task.settings.targets is not None,
        hidden=bool(getattr(attack, "hidden", False)),
        tested_sizes=attack.get_tested_sizes(),
        reported_sizes=get_reported_sizes(task, attack),
        class_names=task.class_names,
        task=task.criterion.task,
        is_classification=task.is_classification,
    )


def check_requirements(task: EvaluationTask, attack: Attack) -> None:
    """Raise ConfigError, before the attack, for a requirement that the run could not support."""
    if not (requirements := parse_requirements(task.settings.require)):
        return
    protocol = _build_protocol(task, attack)
    row = dict.fromkeys(("label", "prediction", "clean_prediction", "size"), 0)
    row |= {"target": 1} if protocol.targeted else {}
    placeholder_table = pd.DataFrame([{**row, "status": "fooled"}] * 6, columns=list(COLUMNS))
    metrics = summarize_records(placeholder_table, at=protocol.reported_sizes)
    no_records = pd.DataFrame(columns=CRITERION_SCHEMA.names)
    metrics |= compute_task_metrics(no_records, protocol.task, True, protocol.reported_sizes)
    for requirement in requirements:
        validate_requirement(requirement, protocol)
        requirement.validate_metric(metrics)
        if requirement.class_name and (
            requirement.find_label(protocol.class_names) not in (task.images.labels or ())
        ):
            raise ConfigError(
                f"{requirement.text}: no selected image has class {requirement.class_name!r}."
            )


def compute_run_metrics(task: EvaluationTask, attack: Attack, table: pd.DataFrame) -> RunMetrics:
    """Return the metrics of summary.json, from all of a run's records."""
    protocol, outcomes = _build_protocol(task, attack), []
    for requirement in parse_requirements(task.settings.require):
        needs_reference = (
            requirement.claims_robustness
            and not requirement.is_task_metric  # the check stores no predictions, so this fails
            and not protocol.is_reference_attack
            and requirement.accepts(compute_gate_value(requirement, table, protocol))
            and not find_convergence_failure(requirement, table, protocol)
        )
        check = None
        if needs_reference:
            check = run_reference_check(requirement, task, attack, table, protocol)
        outcomes.append(evaluate_requirement(requirement, table, protocol, check))
    return {
        **compute_record_metrics(table, protocol),
        "random_defects": _compute_random_baseline(task, attack, table, protocol.reported_sizes),
        "requirements": outcomes,
    }


def _compute_random_baseline(
    task: EvaluationTask, attack: Attack, table: pd.DataFrame, at: Sequence[int]
) -> RandomBaseline | None:
    """Run RandomPixels on a sample of the attacked images, and compare the attack on those."""
    rows = select_attacked_records(table)
    if isinstance(attack, RandomPixels) or not (at and len(rows)):
        return None
    common_options = ("eps", "unit", "kappa", "seed", "chunk", "precision", "static_shapes")
    baseline = RandomPixels(
        at=tuple(at), **{name: getattr(attack, name) for name in common_options}
    )
    indices = rows["index"].iloc[sample_indices(len(rows), get_sample_size(task))].tolist()
    if (results := attack_sample(task, baseline, indices)).empty:
        return None

    def compute_metrics(sizes: torch.Tensor) -> SizeMetrics:
        rates: RatesBySize = {str(size): (sizes <= size).double().mean().item() for size in at}
        median_size = convert_to_finite_or_none(compute_median(sizes))
        return SizeMetrics(median_size=median_size, success_within=rates)

    attack_sizes = Outcomes.of_table(rows[rows["index"].isin(results.index)]).size
    return {
        "images": len(results),
        **compute_metrics(convert_column_to_tensor(results["size"].fillna(torch.inf))),
        "attack": compute_metrics(attack_sizes),
    }
