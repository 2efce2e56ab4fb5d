"""Check a gate that another attack has passed against the default attack.

A weak attack can converge to an overstated robust accuracy, which its records cannot reveal.
"""

import logging

import numpy as np
import pandas as pd

from sparsegan.attacks import Attack, GreedySwap
from sparsegan.data.source import sample_indices
from sparsegan.evaluation.gates import compute_gate_value, get_decisive_size, select_records
from sparsegan.evaluation.outcomes import Outcomes
from sparsegan.evaluation.requirements import Requirement
from sparsegan.evaluation.sample_attack import attack_sample, get_sample_size
from sparsegan.evaluation.statistics import convert_to_finite_or_none
from sparsegan.evaluation.summary import RunProtocol
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.runs.summary_schema import ReferenceCheck

log = logging.getLogger("sparsegan")
MIN_REFERENCE_IMAGES = 32


def run_reference_check(
    requirement: Requirement,
    task: EvaluationTask,
    attack: Attack,
    table: pd.DataFrame,
    protocol: RunProtocol,
) -> ReferenceCheck:
    """Attack a sample of the surviving images with the default GreedySwap.

    Each survivor outside the sample takes the result of one inside it.

    Returns:
        The count of sampled `images`, the metric's `value` for the per-image best of both attacks,
        and whether the requirement `holds` for that value.
    """
    rows = select_records(requirement, table, protocol)
    size = 1 if requirement.is_size_metric else get_decisive_size(requirement, protocol)
    survivors = rows[(Outcomes.of_table(rows).min_adversarial_size > size).numpy()]
    sample_size = max(get_sample_size(task), MIN_REFERENCE_IMAGES)
    indices = survivors["index"].iloc[sample_indices(len(survivors), sample_size)].tolist()
    if indices:
        log.info(
            "Checking %s with the default attack on %d images.", requirement.text, len(indices)
        )
        options = {x: getattr(attack, x) for x in ("eps", "unit", "seed", "chunk", "static_shapes")}
        reference = GreedySwap(at=(size,) if size <= task.shape.numel() else None, **options)
        results = attack_sample(task, reference, indices).reindex(indices)
        results = results.iloc[np.arange(len(survivors)) % len(indices)].set_axis(survivors.index)
        # An image that the reference could not evaluate counts against the model.
        sizes = results.fillna(1)
        sizes = sizes[sizes["size"] < survivors["size"].astype(float).fillna(np.inf)]
        sizes = sizes[sizes["size"] <= (protocol.tested_sizes or [np.inf])[-1]]
        rows = rows.copy()
        rows.loc[sizes.index, list(sizes)] = sizes.astype(int)
        rows.loc[sizes.index, ["status", "prediction"]] = "fooled", -1
    value = compute_gate_value(requirement, rows, protocol)
    return {
        "images": len(indices),
        "value": convert_to_finite_or_none(value),
        "holds": requirement.accepts(value),
    }
