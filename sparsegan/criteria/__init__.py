"""What counts as a success: an exact margin that decides, and a smooth loss that steers."""

from sparsegan.criteria.base import Criterion, Outputs, Reference
from sparsegan.criteria.classification import Misclassification
from sparsegan.criteria.detection import ObjectVanishing
from sparsegan.criteria.embedding import EmbeddingDistance
from sparsegan.criteria.multi_label import MultiLabelError
from sparsegan.criteria.regression import RegressionError
from sparsegan.criteria.segmentation import SegmentationError

__all__ = [
    "Criterion",
    "EmbeddingDistance",
    "Misclassification",
    "MultiLabelError",
    "ObjectVanishing",
    "Outputs",
    "Reference",
    "RegressionError",
    "SegmentationError",
]
