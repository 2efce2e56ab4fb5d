"""Load a model spec as a classifier, or another task's model, of float images in [0, 1]."""

from sparsegan.config import ModelOptions
from sparsegan.models.classifier import Classifier
from sparsegan.models.specs import load_model

__all__ = ["Classifier", "ModelOptions", "load_model"]
