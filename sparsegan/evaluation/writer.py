"""The prediction writer of an attack run."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from sparsegan.attacks import Result
from sparsegan.data.workers import count_host_workers
from sparsegan.evaluation.batches import AttackBatch
from sparsegan.evaluation.isolation import SubBatchResult
from sparsegan.evaluation.predictions import MetricStates
from sparsegan.runs.png_files import write_png_files
from sparsegan.runs.records import (
    build_error_record,
    build_table,
    get_image_path,
    measure_successes,
)
from sparsegan.runs.schema import CRITERION_SCHEMA, SCHEMA
from sparsegan.runs.shards import ResultShards
from sparsegan.runs.tables import read_table
from sparsegan.utils.errors import RunDirectoryError, is_out_of_memory
from sparsegan.utils.lightning_bases import BasePredictionWriter


@dataclass
class _HostResult:
    """A `SubBatchResult` whose tensors are all on the CPU."""

    batch: AttackBatch
    outcome: Result | str
    seconds_per_image: float
    measurements: dict[str, Tensor] | None  # if None, the writer thread computes them
    metric_states: MetricStates | None


class RunWriter(BasePredictionWriter):
    """Writes the results of AttackDataModule's batches in a background thread, shard by shard.

    One shard is written while the next is attacked. Submitting a shard waits for the previous one,
    which bounds memory. The thread uses only the CPU, so it cannot disturb a CUDA graph capture.
    Call `close` after the Trainer has returned or raised.

    Args:
        on_shard: Called in the main thread with a shard's index and rows, once it is on disk.
        is_classification: If False, the records have margins instead of classes.
    """

    def __init__(
        self,
        run_directory: Path,
        unit: str,
        labelled: bool,
        save_images: bool,
        on_shard: Callable[[int, pd.DataFrame], None],
        is_classification: bool = True,
    ) -> None:
        super().__init__("batch")
        self.run_directory, self.unit, self.labelled = run_directory, unit, labelled
        self.save_images, self.on_shard = save_images, on_shard
        self.is_classification = is_classification
        self.executor = ThreadPoolExecutor(1, "sparsegan-writer")
        self.entries: list[_HostResult] = []  # of the shard that is being attacked
        self.pending_write: Future[tuple[int, pd.DataFrame]] | None = None
        self.start_time = 0.0

    def on_predict_batch_start(self, *_: Any) -> None:
        self.start_time = time.perf_counter()

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Any,
        batch: AttackBatch,
        *_: int,
    ) -> None:
        seconds_per_image = (time.perf_counter() - self.start_time) / len(batch.ids)
        self.entries += [self._copy_to_host(x, seconds_per_image) for x in prediction]
        if batch.is_last_in_shard:
            self.flush()
            entries, self.entries = self.entries, []
            self.pending_write = self.executor.submit(self._write_shard, batch.shard_index, entries)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flush()

    def poll(self) -> None:
        """Call `flush` if that would not block."""
        if self.pending_write and self.pending_write.done():
            self.flush()

    def flush(self) -> None:
        """Wait for the pending shard and call `on_shard`. A failed write raises on every call."""
        if self.pending_write:
            try:
                shard_index, table = self.pending_write.result()
            except OSError as error:
                raise RunDirectoryError(f"Cannot write to {self.run_directory}: {error}") from error
            self.pending_write = None
            self.on_shard(shard_index, table)

    def close(self) -> None:
        """Wait for the pending write, so that none outlasts the lock on the run directory."""
        self.executor.shutdown()

    def _copy_to_host(self, result: SubBatchResult, seconds_per_image: float) -> _HostResult:
        batch, outcome, metric_states = result
        batch = batch if self.is_classification else replace(batch, labels=None)
        measurements = None
        if not isinstance(outcome, str):
            measurements = self._measure_on_accelerator(outcome)
            values = {field.name: getattr(outcome, field.name) for field in fields(outcome)}
            outcome = replace(outcome, **_move_to_cpu(values))
            batch = replace(batch, images=outcome.originals, masks=None)  # avoids two transfers
        return _HostResult(batch.to("cpu"), outcome, seconds_per_image, measurements, metric_states)

    def _measure_on_accelerator(self, result: Result) -> dict[str, Tensor] | None:
        """Return None if `result` is on the CPU, or if the device runs out of memory."""
        if not _is_on_accelerator(result):
            return None
        try:
            return measure_successes(result, self.unit)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return None

    def _write_shard(
        self, shard_index: int, entries: list[_HostResult]
    ) -> tuple[int, pd.DataFrame]:
        """Write the images first: a shard's file marks it as complete."""
        shards = ResultShards(self.run_directory)
        table = pa.concat_tables(map(self._write_result, entries)).sort_by("index")
        shards.write(shard_index, table)
        return shard_index, read_table(shards.get_path(shard_index))

    def _write_result(self, entry: _HostResult) -> pa.Table:
        """Write the adversarial images, and return their records."""
        batch, result = entry.batch, entry.outcome
        indices, ids = batch.indices, batch.ids
        labels = [None] * len(ids) if batch.labels is None else batch.labels.tolist()
        if isinstance(result, str):
            image = batch.images[0] if len(batch.images) else None
            label = labels[0] if self.labelled else None
            record = build_error_record(indices[0], ids[0], label, image, result)
            return pa.Table.from_pylist(
                [record], SCHEMA if self.is_classification else CRITERION_SCHEMA
            )
        should_save = result.success & self.save_images
        files: list[str | None] = [None] * len(ids)
        for i in should_save.nonzero()[:, 0].tolist():
            files[i] = get_image_path(indices[i], ids[i], labels[i])
        seconds = [entry.seconds_per_image] * len(ids)
        columns: dict[str, Any] = {"index": indices, "id": ids, "file": files, "seconds": seconds}
        columns |= entry.metric_states or {}
        with ThreadPoolExecutor(1) as executor:
            png_write = executor.submit(self._write_images, result.images[should_save], files)
            measurements = entry.measurements or measure_successes(result, self.unit)
            table = build_table(result, batch.labels, batch.targets, measurements, columns)
            png_write.result()
        return table

    def _write_images(self, images: Tensor, files: list[str | None]) -> None:
        paths = [f"{self.run_directory}/{file}" for file in files if file]
        _, channels, height, width = images.shape
        pixels = images.permute(0, 2, 3, 1).contiguous().numpy().tobytes()
        write_png_files(paths, pixels, (height, width, channels), count_host_workers())


def _is_on_accelerator(result: Result) -> bool:
    return not result.images.is_cpu


def _move_to_cpu(value: Any) -> Any:
    """Move a tensor, or the tensors in nested dicts. Lists hold no tensors and are not searched."""
    if isinstance(value, dict):
        return {key: _move_to_cpu(item) for key, item in value.items()}
    return value.cpu() if torch.is_tensor(value) else value
