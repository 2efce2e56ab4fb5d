"""The kinds of model output that a criterion can evaluate."""

from enum import StrEnum


class Task(StrEnum):
    """What a model computes, which selects its adapter and the format of its annotations."""

    CLASSIFICATION = "classification"
    DETECTION = "detection"
    SEGMENTATION = "segmentation"
    EMBEDDING = "embedding"
    MULTI_LABEL = "multi_label"
    REGRESSION = "regression"
    CUSTOM = "custom"
