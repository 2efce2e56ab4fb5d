"""Convert the outputs of models other than classifiers to the formats that criteria expect."""

from sparsegan.config import Task
from sparsegan.models.adapters.base import TaskAdapter
from sparsegan.models.adapters.detector import Detector
from sparsegan.models.adapters.segmenter import Segmenter
from sparsegan.models.adapters.vectors import Embedder, Regressor, Tagger

ADAPTERS: dict[Task, type[TaskAdapter]] = {
    adapter.task: adapter for adapter in (Detector, Segmenter, Embedder, Tagger, Regressor)
}

__all__ = ["ADAPTERS", "Detector", "Embedder", "Regressor", "Segmenter", "Tagger", "TaskAdapter"]
