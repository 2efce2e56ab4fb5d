"""The view of a task that has no metric of its own, and nothing to draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from sparsegan.criteria import Criterion
from sparsegan.data.names import format_truncated_list
from sparsegan.engine.runtime.victim_model import VictimModel

type MetricState = dict[str, Tensor]  # one image's contribution to the task's metric

_MAX_CAPTION_ITEMS = 4


def format_items(items: Sequence[str]) -> str:
    return format_truncated_list(items, _MAX_CAPTION_ITEMS)


@dataclass
class TaskView:
    """Converts a model's outputs to predictions, and those to a metric, a caption and an overlay.

    Attributes:
        criterion: Its options select the operating point, such as the score threshold.
        class_names: By the model's class index. Classes beyond them are named by index.
    """

    criterion: Criterion
    class_names: Sequence[str]

    metric_name: ClassVar[str | None] = None  # summary.json has `clean_NAME` and `NAME_at`
    metric_title: ClassVar[str] = ""

    @staticmethod
    def count_classes(outputs: Any) -> int:
        """Return the number of classes, tags or regression targets in a batch's `outputs`."""
        return 0

    def predict_images(self, victim: VictimModel, images: Tensor) -> list[Any]:
        """Return a prediction on the CPU for each of the uint8 `images` `(N, C, H, W)`."""
        return [None] * len(images)

    def build_metric_state(
        self, prediction: Any, annotation: Any, clean_prediction: Any
    ) -> MetricState:
        """Score `prediction` against `annotation` or, if that is None, `clean_prediction`."""
        raise NotImplementedError

    @staticmethod
    def compute_metric(states: Sequence[MetricState]) -> float:
        """Return the metric over the images of `states`, or NaN if it is undefined."""
        raise NotImplementedError

    def format_caption(self, prediction: Any, margin: float) -> str:
        return f"margin {margin:.3g}"

    def draw_overlay(self, image: Tensor, prediction: Any) -> np.ndarray | None:
        """Return the uint8 `image` `(C, H, W)` with `prediction` drawn on it, as `(H, W, 3)`."""
        return None

    def get_class_name(self, index: int) -> str:
        return self.class_names[index] if index < len(self.class_names) else str(index)
