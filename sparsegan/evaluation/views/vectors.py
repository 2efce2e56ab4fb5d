"""The tasks whose prediction is one vector: tags and regression targets."""

from typing import Any

from torch import Tensor

from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.views.base import TaskView, format_items


class RegressionView(TaskView):
    @staticmethod
    def count_classes(outputs: Any) -> int:
        return int(outputs.shape[1])

    def predict_images(self, victim: VictimModel, images: Tensor) -> list[Tensor]:
        return list(victim.compute_outputs(images).cpu())

    def format_caption(self, prediction: Tensor, margin: float) -> str:
        return format_items([f"{value:.4g}" for value in prediction.tolist()])


class MultiLabelView(RegressionView):
    def format_caption(self, prediction: Tensor, margin: float) -> str:
        is_tagged = prediction.sigmoid() > getattr(self.criterion, "threshold", 0.5)
        tags = list(map(self.get_class_name, is_tagged.nonzero()[:, 0].tolist()))
        return format_items(tags) or "no tags"
