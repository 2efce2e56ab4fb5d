"""What a run stores, measures and draws for each task. To add a task, add a view to `VIEWS`."""

from sparsegan.config import Task
from sparsegan.evaluation.views.base import TaskView
from sparsegan.evaluation.views.detection import DetectionView
from sparsegan.evaluation.views.segmentation import SegmentationView
from sparsegan.evaluation.views.vectors import MultiLabelView, RegressionView

__all__ = ["TaskView", "get_view_class"]

VIEWS: dict[Task, type[TaskView]] = {
    Task.DETECTION: DetectionView,
    Task.SEGMENTATION: SegmentationView,
    Task.MULTI_LABEL: MultiLabelView,
    Task.REGRESSION: RegressionView,
}


def get_view_class(task: Task) -> type[TaskView]:
    return VIEWS.get(task, TaskView)
