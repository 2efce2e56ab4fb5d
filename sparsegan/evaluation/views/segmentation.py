"""Label maps, and their mean intersection over union."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.views.base import MetricState, TaskView, format_items
from sparsegan.utils.overlays import draw_label_map

IGNORED_LABEL = 255


class LabelMap(NamedTuple):
    labels: Tensor  # (H, W)
    class_count: int


class SegmentationView(TaskView):
    """An image's metric state is the non-zero cells of its confusion matrix."""

    metric_name, metric_title = "miou", "mIoU"

    @staticmethod
    def count_classes(outputs: Any) -> int:
        return int(outputs.shape[1])

    def predict_images(self, victim: VictimModel, images: Tensor) -> list[LabelMap]:
        logits = victim.compute_outputs(images)
        if logits.shape[2:] != images.shape[2:]:
            logits = F.interpolate(logits, images.shape[2:], mode="bilinear")
        return [LabelMap(labels, logits.shape[1]) for labels in logits.argmax(1).cpu()]

    def build_metric_state(
        self, prediction: LabelMap, annotation: Tensor | None, clean_prediction: LabelMap
    ) -> MetricState:
        truth = clean_prediction.labels if annotation is None else annotation
        ignore_index = getattr(self.criterion, "ignore_index", IGNORED_LABEL)
        is_scored = (truth != IGNORED_LABEL) & (truth != ignore_index)
        cells = truth[is_scored].long() * prediction.class_count + prediction.labels[is_scored]
        cells, counts = cells.unique(return_counts=True)
        options = torch.tensor([prediction.class_count, ignore_index])
        return {"cells": cells, "counts": counts, "options": options}

    @staticmethod
    def compute_metric(states: Sequence[MetricState]) -> float:
        """Pool all pixels, and average over the classes that are annotated or predicted."""
        from torchmetrics.classification import MulticlassJaccardIndex  # see `DetectionView`

        class_count, ignore_index = states[0]["options"].tolist()
        matrix = torch.zeros(class_count**2, dtype=torch.long)
        for state in states:
            matrix[state["cells"]] += state["counts"]
        if not matrix.any():
            return math.nan
        metric = MulticlassJaccardIndex(
            class_count, ignore_index=ignore_index, sync_on_compute=False
        )
        no_labels = torch.empty(0, dtype=torch.long)
        metric.update(no_labels, no_labels)  # `compute` warns unless `update` was called
        metric.merge_state({"confmat": matrix.view(class_count, class_count)})
        return float(metric.compute())

    def format_caption(self, prediction: LabelMap, margin: float) -> str:
        fractions = prediction.labels.flatten().bincount() / prediction.labels.numel()
        largest = fractions.argsort(descending=True)[: int(fractions.count_nonzero())].tolist()
        return format_items([f"{self.get_class_name(x)} ({fractions[x]:.0%})" for x in largest])

    def draw_overlay(self, image: Tensor, prediction: LabelMap) -> np.ndarray:
        return draw_label_map(image.numpy(), prediction.labels.numpy())
