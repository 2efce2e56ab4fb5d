"""List the settings of a run that the user did not set."""

from typing import Any

from torch import Tensor

from sparsegan.data.columns import NO_LABELS
from sparsegan.data.names import escape_file_name
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.models.resizing import Resize
from sparsegan.models.transforms import round_significant_digits


def list_inferred_settings(task: EvaluationTask, output_name: str | None) -> dict[str, Any]:
    """Return the value in effect for each unset option that applies to this model and data.

    Args:
        task: The run's model and data.
        output_name: The output that holds the scores, if the model has several.

    Returns:
        JSON values by option name. `label_file`, `input_layout`, `channel_order` and
        `masked_classes` are not options, and `classes` names the source of the class order.
    """
    values = _get_model_settings(task, output_name) | _get_data_settings(task)
    return {
        name: escape_file_name(value) if isinstance(value, str) else value
        for name, value in values.items()
        if value is not None
        and (getattr(task.settings, name, None) is None or name in task.inferred_options)
    }


def _get_model_settings(task: EvaluationTask, output_name: str | None) -> dict[str, Any]:
    model = task.model
    preprocess = (
        model.resize.preprocess if isinstance(model.resize, Resize) else task.images.preprocess
    )
    return {
        "size": list(preprocess.size or task.shape[1:]),
        "crop": preprocess.crop if preprocess.size and not preprocess.transform else None,
        "channels": task.shape[0],
        "transform": str(preprocess.transform) if preprocess.transform else None,
        "mean": _list_values(model.mean) or [0.0],
        "std": _list_values(model.std) or [1.0],
        "input_layout": "NHWC" if getattr(model.net, "channels_last", None) is True else None,
        "channel_order": "BGR" if model.bgr else None,
        "detector_layout": getattr(model, "layout", None),
        "output": output_name if model.output is None else model.output,
        "masked_classes": task.masked_classes.nonzero()[:, 0].tolist() or None,
    }


def _list_values(tensor: Tensor | None) -> list[float]:
    return [] if tensor is None else list(round_significant_digits(tensor.flatten()))


def _get_data_settings(task: EvaluationTask) -> dict[str, Any]:
    source, classes, skip = task.images.source, task.classes, task.settings.skip
    selected = task.images_before_exclusion or task.images
    is_contiguous = list(selected.positions) == list(range(skip, skip + len(selected)))
    values: dict[str, Any] = {
        "split": source.split,
        "shuffle": None if is_contiguous else "stratified by class",
        "label_file": source.label_file and str(source.label_file),
        "root": source.root and str(source.root),
        "image_column": source.image_name,
        "label_column": NO_LABELS,
    }
    if task.images.labels and (labels := task.images.get_column("label")):
        are_indices = classes.are_class_indices([classes.get_label_name(x) for x in set(labels)])
        origin = classes.class_list.origin if classes.class_list and not are_indices else None
        values |= {
            "label_column": source.label_name or ",".join(source.one_hot_names or ()) or None,
            "label_offset": classes.offset if are_indices else None,
            "classes": f"names from {origin}" if origin else "labels are class indices",
        }
    return values
