"""Run the model on clean and adversarial images, for the task's metric and the gallery."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from sparsegan.engine.problem.units import Units
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.runs.schema import MARGIN_COLUMNS, METRIC_STATE_COLUMNS, Record

type MetricStates = dict[str, list[Any]]  # by column, with one entry per image


def _iter_predictions(task: EvaluationTask, images: Tensor) -> Iterator[Any]:
    """Yield the prediction for each uint8 image, with one chunk's outputs in memory at a time."""
    victim = VictimModel(task.model, images.shape[1:], criterion=task.criterion)
    for start in range(0, len(images), victim.chunk_size):
        chunk = images[start : start + victim.chunk_size].to(task.device)
        yield from task.view.predict_images(victim, chunk)


def truncate_perturbation(original: Tensor, image: Tensor, unit: str, size: int) -> Tensor:
    """Return uint8 `(C, H, W)`: `original` with the `size` most changed units of `image`.

    >>> original, image = torch.zeros(1, 1, 3).byte(), torch.tensor([[[9, 200, 30]]]).byte()
    >>> truncate_perturbation(original, image, "pixels", 2).tolist()
    [[[0, 200, 30]]]
    """
    units, magnitudes = Units(unit, original.shape), (image.float() - original).abs()
    order = units.sum_values(magnitudes.flatten(1)[None]).argsort(descending=True, stable=True)
    is_kept = units.broadcast_to_values(order.argsort() < size)[0]
    return image.flatten(1).where(is_kept, original.flatten(1)).view(original.shape)


@dataclass(frozen=True)
class MetricStateBuilder:
    """Computes the columns `metric_sizes` and `metric_states` of a run's records.

    An image has a state for its original, for its adversarial example, and for the truncation of
    that example to each smaller reported size. A perturbation that is too small to meet the
    criterion can still lower the metric.
    """

    task: EvaluationTask
    unit: str
    reported_sizes: Sequence[int]

    def build_columns(
        self, indices: Sequence[int], originals: Tensor, images: Tensor, is_valid: Tensor
    ) -> MetricStates:
        """Return both columns, which are None for a task without a metric.

        Args:
            indices: Of the N images in the task.
            originals: uint8 `(N, C, H, W)`.
            images: The same, with the adversarial examples in place of the fooled images.
            is_valid: Shape `(N,)`. Where it is false, the entries are None.
        """
        columns: MetricStates = {name: [None] * len(indices) for name in METRIC_STATE_COLUMNS}
        for row in is_valid.nonzero()[:, 0].tolist() if self.task.view.metric_name else ():
            variants = self._build_variants(originals[row], images[row])
            columns["metric_sizes"][row] = list(variants)
            columns["metric_states"][row] = self._compute_states(indices[row], [*variants.values()])
        return columns

    def _build_variants(self, original: Tensor, image: Tensor) -> dict[int, Tensor]:
        size = int(Units(self.unit, image.shape).count_changed((image != original)[None]))
        smaller_sizes = (k for k in self.reported_sizes if k < size)
        truncations = {
            k: truncate_perturbation(original, image, self.unit, k) for k in smaller_sizes
        }
        return {0: original, **truncations, size: image}

    def _compute_states(self, index: int, variants: list[Tensor]) -> list[bytes]:
        task, predictions = self.task, list(_iter_predictions(self.task, torch.stack(variants)))
        annotation = None if task.annotations is None else task.annotations[index]
        states = (task.view.build_metric_state(x, annotation, predictions[0]) for x in predictions)
        # safetensors rejects tensors that share memory.
        return [save({key: x.contiguous().clone() for key, x in state.items()}) for state in states]


def annotate_example(task: EvaluationTask, record: Record, pair: Tensor) -> dict[str, np.ndarray]:
    """Return the gallery's `captions` and `overlays` of an original and its adversarial example."""
    predictions = list(_iter_predictions(task, pair))
    margins = [record[name] for name in MARGIN_COLUMNS]
    captions = map(task.view.format_caption, predictions, margins, strict=True)
    overlays = map(task.view.draw_overlay, pair, predictions, strict=True)
    arrays = {"captions": list(captions), "overlays": [x for x in overlays if x is not None]}
    return {name: np.array(values) for name, values in arrays.items() if values}
