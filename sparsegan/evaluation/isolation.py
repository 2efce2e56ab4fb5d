"""Confine an exception of the model to the images that cause it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sparsegan.attacks import Attack, Result
from sparsegan.engine.runtime.errors import format_error_cause
from sparsegan.evaluation.batches import AttackBatch
from sparsegan.evaluation.module import AttackModule
from sparsegan.evaluation.predictions import MetricStateBuilder, MetricStates
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.runs.records import has_valid_logits
from sparsegan.utils.errors import (
    ModelError,
    QueryLimitError,
    UserError,
    format_exception_summary,
    is_raised_by_user_code,
)

QUERY_LIMIT_NOTE = "max_queries was reached before the attack on this image finished"


class SubBatchResult(NamedTuple):
    """A slice of a batch, with its Result or the note of its `error` record."""

    batch: AttackBatch
    outcome: Result | str
    metric_states: MetricStates | None = None


class IsolatingAttackModule(AttackModule):
    """Bisects a batch on `ModelError` until each failing image is in a batch of its own.

    Args:
        at: The sizes at which `predict_step` computes the states of the task's metric.
    """

    def __init__(self, task: EvaluationTask, attack: Attack, at: Sequence[int] = ()) -> None:
        # In a resumed run, the module's metrics would omit the shards of earlier processes.
        super().__init__(task.model, attack, log_metrics=False, criterion=task.criterion)
        self.task, self._state_builder = task, MetricStateBuilder(task, attack.unit, at)

    def predict_step(self, batch: AttackBatch, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        if batch.error:
            return [SubBatchResult(batch, batch.error)]
        try:
            return list(map(self._add_metric_states, self.attack_isolating_errors(batch)))
        except Exception as error:  # the boundary to a user's Attack subclass
            if isinstance(error, UserError) or not is_raised_by_user_code(error):
                raise
            cause = format_exception_summary(error)
            raise UserError(
                f"The attack failed on the batch of {batch.ids[0]} ({cause})."
            ) from error

    def _add_metric_states(self, entry: SubBatchResult) -> SubBatchResult:
        batch, result, _ = entry
        if isinstance(result, str) or not self.task.view.metric_name:
            return entry
        states = self._state_builder.build_columns(
            batch.indices, result.originals, result.images, has_valid_logits(result)
        )
        return entry._replace(metric_states=states)

    def attack_isolating_errors(self, batch: AttackBatch) -> list[SubBatchResult]:
        try:
            return [
                SubBatchResult(batch, self(batch.images, batch.labels, batch.targets, batch.masks))
            ]
        except QueryLimitError:
            return [SubBatchResult(batch, QUERY_LIMIT_NOTE)]
        except ModelError as error:
            note = f"the model raised {format_error_cause(error)}"
        self.task.check_model()
        if len(batch.ids) == 1:
            return [SubBatchResult(batch, note)]
        middle = len(batch.ids) // 2
        halves = batch.select(slice(middle)), batch.select(slice(middle, None))
        return [result for half in halves for result in self.attack_isolating_errors(half)]
