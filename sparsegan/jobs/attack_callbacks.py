"""Progress and signal callbacks of an attack run."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import Logger

from sparsegan.attacks import Attack
from sparsegan.engine.problem.search_history import SIZE_NOT_FOUND, SearchHistory
from sparsegan.evaluation.metrics import RobustnessMetrics
from sparsegan.evaluation.outcomes import Outcomes, convert_metrics_to_json
from sparsegan.jobs.ranks import Ranks
from sparsegan.jobs.signals import raise_on_stop_signals
from sparsegan.runs.shards import ResultShards
from sparsegan.runs.tables import read_table
from sparsegan.utils.progress import ProgressCallback

_LIVE_METRICS = ("images", "clean_accuracy", "success_rate", "robust_accuracy", "median_size",
    "mean_size", "median_pixels", "mean_pixels", "mean_passes", "target_resistance")  # fmt: skip
_UPDATE_INTERVAL_SECONDS = 0.5


class LiveMetrics(Callback):
    """On rank 0, logs the run's cumulative metrics, with the image count as the step.

    Ranks have unequal batch counts, so a collective would deadlock. The shards of other ranks, and
    those written before resuming, are read from the run directory.

    Args:
        at: The sizes at which robust accuracy is logged.
    """

    def __init__(
        self,
        ranks: Ranks,
        shards: ResultShards,
        labelled: bool,
        loggers: Sequence[Logger],
        report: ProgressCallback,
        attack: Attack,
        at: Sequence[int] = (),
    ) -> None:
        self._ranks, self._shards, self._labelled = ranks, shards, labelled
        self._loggers, self._report = loggers, report
        hidden = bool(getattr(attack, "hidden", False))
        self._metrics = RobustnessMetrics(within=(), at=at, hidden=hidden, sync_on_compute=False)
        prefixes = "robust_accuracy_at", "target_resistance_at"
        self._names = [*(f"{prefix}/{size}" for prefix in prefixes for size in at), *_LIVE_METRICS]
        self._counted_indices: set[int] = set()
        self._image_count, self._status = 0, ""
        self._update_time = time.monotonic()
        self._max_passes = attack.get_max_passes()
        self._expected_passes = attack.estimate_passes()  # per image; then the observed mean

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._read_new_shards()
        self._report(self._image_count, self._status)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Wait until all ranks have written their shards."""

        def poll_shards() -> None:
            if self._is_update_due():
                self._read_new_shards()

        self._ranks.raise_if_stopped()  # the DataModule ends early after a stop request
        self._ranks.all_gather(None, poll_shards)
        self._read_new_shards()

    def report_batch_progress(self, history: SearchHistory) -> None:
        """Advance the progress bar by the passes used, and raise if any rank has stopped."""
        if not self._is_update_due():
            return
        self._ranks.report_progress()
        if self._ranks.is_rank_zero:
            passes = history.count_passes()
            mean_passes = int(passes[passes > 1].sum()) / max(int((passes > 1).sum()), 1)
            fraction = _estimate_progress(mean_passes, self._expected_passes, self._max_passes)
            prefix = f"{self._status}, and" if self._status else "fooled"
            success_count = int((history.sizes < SIZE_NOT_FOUND).sum())
            status = f"{prefix} {success_count} of {len(passes)} in this batch"
            self._report(self._image_count + fraction * len(passes), status)

    def add_shard(self, shard_index: int, table: pd.DataFrame) -> None:
        """Count a shard that this rank has written, unless `_read_new_shards` already has."""
        if self._ranks.is_rank_zero and shard_index not in self._counted_indices:
            self._update_metrics(shard_index, table)
            if self._ranks.world_size == 1 or not self._read_new_shards():
                self._log_metrics()

    def _is_update_due(self) -> bool:
        if is_due := time.monotonic() - self._update_time > _UPDATE_INTERVAL_SECONDS:
            self._update_time = time.monotonic()
        return is_due

    def _read_new_shards(self) -> bool:
        """On rank 0, count and log the uncounted shards. Return whether there were any."""
        indices = (
            self._shards.list_completed() - self._counted_indices
            if self._ranks.is_rank_zero
            else ()
        )
        for shard_index in indices:
            self._update_metrics(shard_index, read_table(self._shards.get_path(shard_index)))
        if indices:
            self._log_metrics()
        return bool(indices)

    def _update_metrics(self, shard_index: int, table: pd.DataFrame) -> None:
        self._counted_indices.add(shard_index)
        self._metrics.update(Outcomes.of_table(table, self._labelled))

    def _log_metrics(self) -> None:
        metrics: dict[str, Any] = convert_metrics_to_json(self._metrics.compute())
        entries = {f"live/{x}": metrics[x] for x in self._names if metrics.get(x) is not None}
        self._image_count = metrics["images"]
        for logger in self._loggers:
            logger.log_metrics(entries, self._image_count)
        self._expected_passes = metrics["mean_passes"] or self._expected_passes
        self._status = f"fooled {metrics['fooled']} of {metrics['attacked']}"
        self._report(self._image_count, self._status)


def _estimate_progress(used_passes: float, expected_passes: float, max_passes: int) -> float:
    """Return the completed fraction of a batch, from its pass counts per image.

    The estimated total is at least `1.25 * used_passes`, and at most `max_passes`.

    >>> [_estimate_progress(used_passes, 200, 1000) for used_passes in (100, 160, 600, 950)]
    [0.5, 0.8, 0.8, 0.95]
    """
    total_passes = max(expected_passes, 1.25 * used_passes)
    return used_passes / min(total_passes, max(max_passes, used_passes + 1))


class StopOnSignal(Callback):
    """Raises `Interrupted` on a stop signal. Completed shards are already on disk."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        raise_on_stop_signals(self._run_directory)  # Lightning has just installed its handlers
