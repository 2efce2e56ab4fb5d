"""Run a second attack on a sample of a run's images, without recording it."""

import warnings
from collections.abc import Sequence

import pandas as pd
import torch

from sparsegan.attacks import Attack
from sparsegan.engine.problem.flags import InconclusiveAttackWarning
from sparsegan.evaluation.isolation import IsolatingAttackModule
from sparsegan.evaluation.task import EvaluationTask

MIN_SAMPLE_IMAGES, MAX_SAMPLE_IMAGES, SAMPLE_VALUES = 8, 200, 2**22
SIZE_COLUMNS = ["size", "pixels", "values"]


def get_sample_size(task: EvaluationTask) -> int:
    """Return the count of images that hold `SAMPLE_VALUES` values, clamped to the limits."""
    return min(max(SAMPLE_VALUES // task.shape.numel(), MIN_SAMPLE_IMAGES), MAX_SAMPLE_IMAGES)


def attack_sample(task: EvaluationTask, attack: Attack, indices: Sequence[int]) -> pd.DataFrame:
    """Return `SIZE_COLUMNS` by image index, which are infinite where the attack failed.

    They are NaN where the attack could not evaluate the image. An image that is unreadable, or on
    which the model raises, has no row.
    """
    module, rows = IsolatingAttackModule(task, attack), dict[int, list[float]]()
    for decoded in task.iter_batches(indices):
        if decoded.error:
            continue
        with warnings.catch_warnings(action="ignore", category=InconclusiveAttackWarning):
            results = module.attack_isolating_errors(task.build_attack_batch(decoded))
        for subset, result, _ in results:
            if not isinstance(result, str):
                sizes = torch.stack([getattr(result, x) for x in SIZE_COLUMNS], 1).cpu().double()
                sizes[~result.success.cpu()] = torch.inf
                sizes[result.error.cpu()] = torch.nan
                rows |= dict(zip(subset.indices, sizes.tolist(), strict=True))
    return pd.DataFrame(list(rows.values()), list(rows), SIZE_COLUMNS, float)
