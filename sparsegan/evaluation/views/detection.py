"""Detections after non-maximum suppression, and COCO's mean average precision."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegan.engine.fast_paths.operations import call_model_code
from sparsegan.engine.runtime.errors import convert_model_errors
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.views.base import MetricState, TaskView, format_items
from sparsegan.utils.backends import disable_tf32
from sparsegan.utils.overlays import draw_boxes

type Detections = dict[str, Tensor]  # `boxes` (M, 4) as xyxy, `scores` (M,) and `labels` (M,)

DEFAULT_SCORE_THRESHOLD = 0.5  # for a criterion without the option `score_threshold`
MAX_DETECTIONS = 100  # per image, as in COCO


class DetectionView(TaskView):
    """Keeps the detections that reach the criterion's score threshold.

    Average precision depends only on the ranking of the scores. Without that threshold, objects
    whose scores an attack has lowered to just below it would still count as detected.
    """

    metric_name, metric_title = "map", "mAP"

    @staticmethod
    def count_classes(outputs: Any) -> int:
        return int(outputs["scores"].shape[2])

    @property
    def score_threshold(self) -> float:
        return getattr(self.criterion, "score_threshold", DEFAULT_SCORE_THRESHOLD)

    def predict_images(self, victim: VictimModel, images: Tensor) -> list[Detections]:
        detector: Any = victim.model
        with victim.enter_evaluation_mode(), disable_tf32(), convert_model_errors():
            candidates = call_model_code(detector.detect, victim.convert_to_inputs(images))
        return list(map(self._select_confident, candidates))

    def _select_confident(self, detections: Detections) -> Detections:
        scores, order = detections["scores"].sort(descending=True, stable=True)
        kept = order[scores >= self.score_threshold][:MAX_DETECTIONS]
        dtypes = {"boxes": torch.float32, "scores": torch.float32, "labels": torch.int64}
        return {name: detections[name][kept].to("cpu", dtype) for name, dtype in dtypes.items()}

    def build_metric_state(
        self, prediction: Detections, annotation: Detections | None, clean_prediction: Detections
    ) -> MetricState:
        ground_truth = clean_prediction if annotation is None else annotation
        is_object = ground_truth["labels"] >= 0
        return {
            **prediction,
            "true_boxes": ground_truth["boxes"][is_object].float(),
            "true_labels": ground_truth["labels"][is_object].long(),
        }

    @staticmethod
    def compute_metric(states: Sequence[MetricState]) -> float:
        """Average over the classes that have objects, and over the IoU thresholds 0.5 to 0.95."""
        from torchmetrics.detection import MeanAveragePrecision  # slow, and `compare` needs none

        if not any(len(state["true_labels"]) for state in states):
            return math.nan
        if not any(len(state["labels"]) for state in states):
            return 0.0
        metric = MeanAveragePrecision(backend="faster_coco_eval", sync_on_compute=False)
        truths = [{"boxes": x["true_boxes"], "labels": x["true_labels"]} for x in states]
        metric.update(list(states), truths)
        return float(metric.compute()["map"])

    def format_caption(self, prediction: Detections, margin: float) -> str:
        counts = Counter(map(self.get_class_name, prediction["labels"].tolist())).most_common()
        names = [name if count == 1 else f"{name} x {count}" for name, count in counts]
        return format_items(names) or "no detections"

    def draw_overlay(self, image: Tensor, prediction: Detections) -> np.ndarray:
        labels, scores = prediction["labels"].tolist(), prediction["scores"].tolist()
        captions = [
            f"{self.get_class_name(label)} {score:.0%}"
            for label, score in zip(labels, scores, strict=True)
        ]
        return draw_boxes(image.numpy(), prediction["boxes"].numpy(), labels, captions)
