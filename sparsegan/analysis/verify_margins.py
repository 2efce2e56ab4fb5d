"""Verify the margins and the task metric of a run with any criterion but `Misclassification`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from sparsegan.engine.problem.criterion_binding import measure_margins
from sparsegan.evaluation.predictions import MetricStateBuilder
from sparsegan.evaluation.requirements import flatten_metrics
from sparsegan.evaluation.summary import get_protocol
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.evaluation.task_metrics import compute_task_metrics
from sparsegan.runs.records import reconstruct_image
from sparsegan.runs.run import Run
from sparsegan.runs.schema import METRIC_STATE_COLUMNS, Record

MARGIN_TOLERANCE = 1e-3  # in addition to the rounding noise
METRIC_TOLERANCE = 5e-3  # another device may change a borderline box or pixel


@dataclass
class MarginVerifier:
    """Checks batches of records, and collects their recomputed metric states by image index."""

    run: Run
    task: EvaluationTask
    states: dict[int, tuple[Any, ...]] = field(default_factory=dict)

    def check_records(
        self, records: list[Record], originals: Tensor
    ) -> Iterator[tuple[Record, str]]:
        """Compare records with the criterion. The model must accept the uint8 `originals`."""
        task, indices = self.task, [record["index"] for record in records]
        images = torch.stack(
            [
                original if record["where"] is None else reconstruct_image(original, record)
                for record, original in zip(records, originals, strict=True)
            ]
        )
        margins = measure_margins(
            task.model,
            task.criterion,
            originals.to(task.device),
            images.to(task.device),
            task.read_annotations(indices),
            self.run.manifest["identity"]["attack"]["kappa"],
        )
        builder = MetricStateBuilder(task, self.run.unit, get_protocol(self.run).reported_sizes)
        columns = builder.build_columns(indices, originals, images, ~margins.invalid)
        self.states |= zip(indices, zip(*columns.values(), strict=True), strict=True)
        for row, record in enumerate(records):
            values = {name: tensor[row].item() for name, tensor in vars(margins).items()}
            for message in self._check_record(record, **values):
                yield record, message

    def _check_record(
        self,
        record: Record,
        clean_margin: float,
        margin: float,
        raw_margin: float,
        noise: float,
        misclassified: bool,
        invalid: bool,
    ) -> Iterator[str]:
        status, kappa = record["status"], self.run.manifest["identity"]["attack"]["kappa"]
        if invalid:
            yield from [f"is {status}, but its margin is not finite"] if status != "error" else []
            return
        if misclassified != (status == "misclassified") and abs(clean_margin - kappa) > noise:
            yield f"its status cannot be {status}: its clean margin is {clean_margin:.4g}"
        elif status == "skipped":
            yield "its status cannot be skipped"
        if status == "fooled" and not margin < 0:
            yield f"does not meet the criterion: its margin is {margin:.4g}"
        for name, value in (("clean_margin", clean_margin), ("margin", raw_margin)):
            stored, tolerance = record[name], noise + MARGIN_TOLERANCE * max(abs(value), 1)
            is_close = stored is not None and (stored == value or abs(stored - value) <= tolerance)
            if status != "error" and not is_close:
                yield f"its {name} is {value:.4g}, not {stored}"

    def check_task_metrics(self) -> Iterator[str]:
        """Compare the summary's mAP or mIoU with that of all the records that were checked."""
        states = pd.DataFrame.from_dict(self.states, "index", object, list(METRIC_STATE_COLUMNS))
        protocol, stored = get_protocol(self.run), dict(flatten_metrics(self.run.summary))
        metrics = compute_task_metrics(
            self.run.results.join(states), protocol.task, protocol.labelled, protocol.reported_sizes
        )
        for name, value in flatten_metrics(metrics):
            claim = stored.get(name)
            if claim != value and (
                claim is None or value is None or abs(claim - value) > METRIC_TOLERANCE
            ):
                yield f"summary.json: {name} is {claim}, but the model gives {value}"
