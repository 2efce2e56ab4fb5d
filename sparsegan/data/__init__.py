"""Read a data spec as a map-style dataset of (id, uint8 image, label)."""

from sparsegan.config import Layout, Selection
from sparsegan.data.dataset import UNLABELLED, ImageSet
from sparsegan.data.images import ImageDecodeError
from sparsegan.data.preprocess import Preprocess
from sparsegan.data.selection import select_indices
from sparsegan.data.source import Source
from sparsegan.data.specs import open_source

__all__ = [
    "UNLABELLED",
    "ImageDecodeError",
    "ImageSet",
    "Layout",
    "Preprocess",
    "Selection",
    "Source",
    "open_source",
    "select_indices",
]
