"""Read the ground truth of tasks other than classification, transformed like the images."""

from sparsegan.data.annotations.base import (
    IGNORE_INDEX,
    Annotation,
    Annotations,
    collate_annotations,
)
from sparsegan.data.annotations.loading import load_annotations

__all__ = ["IGNORE_INDEX", "Annotation", "Annotations", "collate_annotations", "load_annotations"]
