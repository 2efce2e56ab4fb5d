"""Collect the execution reports of all ranks and restarts of an attack run."""

import json
import uuid
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from sparsegan.engine.runtime.report import ExecutionReport
from sparsegan.runs.shards import ResultShards
from sparsegan.utils.files import write_json


class ExecutionLog(Callback):
    """Saves this process's cumulative `report` after each batch, in the shard directory."""

    def __init__(self, run_directory: Path, report: ExecutionReport) -> None:
        self._report = report
        self._path = ResultShards(run_directory).directory / f"execution-{uuid.uuid4().hex}.json"

    def on_predict_batch_end(self, *_: Any) -> None:
        write_json(self._path, self._report.to_dict())

    def merge_reports(self) -> ExecutionReport:
        """Return the sum of this process's report and those that other processes have saved."""
        merged = ExecutionReport()
        merged.update(self._report)
        for path in set(self._path.parent.glob("execution-*.json")) - {self._path}:
            try:
                merged.update(ExecutionReport.from_dict(json.loads(path.read_text())))
            except ValueError, KeyError:
                merged.add_fallback("execution_log", "the report of one process is damaged")
        return merged
