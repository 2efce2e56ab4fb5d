"""Name the `--criterion` that suits a model whose output is not a classifier's."""

from collections.abc import Mapping

from torch import Tensor

from sparsegan.config import Task

_CRITERION_NAMES = {
    Task.DETECTION: "ObjectVanishing",
    Task.SEGMENTATION: "SegmentationError",
    Task.EMBEDDING: "EmbeddingDistance",
    Task.MULTI_LABEL: "MultiLabelError",
    Task.REGRESSION: "RegressionError",
}
_MODEL_KINDS = {
    Task.CLASSIFICATION: "a classifier",
    Task.DETECTION: "a detector",
    Task.SEGMENTATION: "a segmenter",
    Task.EMBEDDING: "an embedding model",
}


def format_criterion_hint(task: Task) -> str:
    """Return a clause such as `pass --criterion ObjectVanishing`."""
    name = _CRITERION_NAMES.get(task)
    return f"pass --criterion {name}" if name else "omit --criterion"


def describe_task_mismatch(name: str, model_task: Task) -> str:
    """Return the error message for the model `name`, which cannot serve the requested task."""
    return f"{name} is {_MODEL_KINDS[model_task]}: {format_criterion_hint(model_task)}."


def suggest_criterion(output: Tensor | Mapping[str, Tensor]) -> str:
    """Return sentences that name the criteria which a model's `output` suggests, or ""."""
    outputs = {"": output} if isinstance(output, Tensor) else output
    shapes = [x.shape for x in outputs.values() if x.is_floating_point()]
    tasks = []
    if any("box" in name.lower() for name in outputs):
        tasks = [Task.DETECTION]
    elif any("hidden_state" in name for name in outputs):
        tasks = [Task.EMBEDDING]
    elif any(len(shape) == 4 and min(shape[2:]) > 1 for shape in shapes):
        tasks = [Task.SEGMENTATION, Task.DETECTION]  # a detector may return a grid of cells
    elif any(len(shape) == 3 and min(shape[1:]) >= 4 for shape in shapes):
        tasks = [Task.DETECTION]
    return " ".join(f"If it is {_MODEL_KINDS[x]}, {format_criterion_hint(x)}." for x in tasks)
