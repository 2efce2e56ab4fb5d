"""Report spatial filters in preprocessing that runs before the perturbation is added."""

from contextlib import suppress
from typing import Any

from sparsegan.models import Classifier
from sparsegan.models.filters import detect_spatial_filter
from sparsegan.models.specs import USER_TRANSFORM_NAME
from sparsegan.models.transforms import Transform, decompose_transform
from sparsegan.utils.errors import ConfigError, UserError

BYPASS_EXPLANATION = "Pixels are perturbed after the transform, so they would bypass the filter."


def check_model_transform(model: Classifier) -> list[str]:
    """Raise if the user's transform has a spatial filter. Return a warning if it may have one."""
    transform = model.preprocess.transform
    if not isinstance(transform, Transform) or transform.name != USER_TRANSFORM_NAME:
        return []
    result = detect_spatial_filter(transform)
    hint = f"{BYPASS_EXPLANATION} Move the filter into the model, or pass --resize_inside true."
    if result == "present":
        raise ConfigError(
            f"The transform filters the image, as a median filter, a blur or JPEG does. {hint}"
        )
    warning = f"The transform resamples images of every size, so it may have a filter. {hint}"
    return [warning] if result == "possible" else []


def describe_dataset_filters(dataset: Any) -> list[str]:
    """Return a warning if the transform of a Dataset, or of one that it wraps, may filter."""
    attributes = getattr(dataset, "__dict__", {})
    if not callable(transform := attributes.get("transform")):
        return describe_dataset_filters(attributes["dataset"]) if "dataset" in attributes else []
    with suppress(UserError):  # it need not accept PIL images
        if detect_spatial_filter(decompose_transform(transform, "dataset")) != "absent":
            return [
                f"The Dataset's transform appears to filter the image. {BYPASS_EXPLANATION} Move "
                "the filter into the model, or pass it as transform= with resize_inside=True."
            ]
    return []
