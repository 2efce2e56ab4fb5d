"""Helpers that write and open test images."""

from pathlib import Path

import numpy as np
from PIL import Image

from sparsegan.config import Layout
from sparsegan.data import open_source
from sparsegan.data.classes import build_class_mapping


def save_image(name, color=(9, 99, 199), size=(4, 4)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, color).save(name)


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def open_spec(spec, purpose="test", **layout):
    return open_source(str(spec), Layout(**layout), purpose)


def get_class_indices(source, count, names=None, classes_spec=None, offset=None):
    """Return the labels as the class indices of a model with `count` classes."""
    return build_class_mapping(source, count, names, classes_spec, offset).map_labels(
        source.columns["label"]
    )
