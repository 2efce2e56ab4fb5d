"""Identify torch operations by name, and call them on behalf of the user's model."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

Operation = Callable[..., Any]
Model = Callable[[Tensor], Any]

LAYER_OPERATIONS = {"conv2d", "convolution", "linear"}
ROUNDING_OPERATIONS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
CLAMP_OPERATIONS = {"clamp", "clip", "hardtanh", "relu6"}
RANK_OPERATIONS = {"median", "kthvalue", "sort", "topk"}


def call_model_code(function: Operation, /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's model, or an operation that the model has requested.

    This frame marks the boundary in a traceback. An exception is attributed to the model if this
    is its innermost engine frame, and to the engine otherwise.
    """
    return function(*args, **kwargs)


@cache
def get_operation_name(function: Operation) -> str:
    """Return "relu" for each of `F.relu`, `Tensor.relu_` and `aten.relu.default`."""
    return getattr(function, "__name__", "").partition(".")[0].strip("_")


def bind_arguments(names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `args[1:]`, keyed by `names`, merged with `kwargs`."""
    return {**dict(zip(names, args[1:], strict=False)), **kwargs}


def collect_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, which may be a nested list or tuple."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in collect_tensors(item)]
    return [value] if isinstance(value, Tensor) else []
