"""Extract the class scores from a model's output, which may be a nested structure."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegan.models.errors import call_wrapped_model
from sparsegan.models.task_hints import suggest_criterion
from sparsegan.utils.errors import AmbiguousInputError, ModelSetupError

_SCORE_NAMES = ("logits", "out", "output", "scores", "probs")
Outputs = dict[str, Tensor]


def flatten_outputs(output: Any, name: str = "") -> Outputs:
    """Return each tensor in `output` by its key or index. Nested keys are joined as `a.b`."""
    if isinstance(output, np.ndarray) and output.dtype.kind not in "biuf":  # such as class names
        return {}
    if isinstance(output, np.ndarray | Tensor):
        tensor = torch.as_tensor(output)
        return {name or "0": tensor.dequantize() if tensor.is_quantized else tensor}
    if isinstance(output, Mapping):
        members = dict(output)
    elif isinstance(output, tuple | list):
        members = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        members = {"logits": output.logits} if hasattr(output, "logits") else {}
    nested = (flatten_outputs(x, f"{name}.{key}".lstrip(".")) for key, x in members.items())
    return {key: tensor for outputs in nested for key, tensor in outputs.items()}


def is_score_candidate(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and all(size == 1 for size in tensor.shape[2:])


def extract_scores(output: Any, choice: int | str | None = None) -> Tensor:
    """Return the output `choice`, or else the one whose name or shape identifies class scores."""
    if not (outputs := flatten_outputs(output)):
        raise ModelSetupError(f"The model returns {type(output)}, not logits.")
    return outputs[select_scores_name(outputs, choice)]


def resolve_output_name(outputs: Outputs, choice: int | str) -> str:
    """Return the key in `outputs` that `choice`, a key or an index, refers to."""
    names = {str(index): name for index, name in enumerate(outputs)} | {x: x for x in outputs}
    if (key := names.get(str(choice))) is None:
        raise ModelSetupError(f"--output {choice}: the outputs are {format_shapes(outputs)}.")
    return key


def select_scores_name(outputs: Outputs, choice: int | str | None = None) -> str:
    """Return the key of the class scores in `outputs`. `choice` is a key or an index."""
    if choice is not None:
        key = resolve_output_name(outputs, choice)
        outputs = {key: outputs[key]}
    floats = {name: x for name, x in outputs.items() if x.is_floating_point()}
    if not floats:
        dtype = next(iter(outputs.values())).dtype
        raise ModelSetupError(f"The model returns {dtype}, not logits.")
    if len(floats) > 1:  # a loss has no batch dimension
        floats = {name: x for name, x in floats.items() if x.ndim and is_score_candidate(x)}
    if not floats:
        message = f"Expected an output of N x classes, got {format_shapes(outputs)}."
        raise ModelSetupError(f"{message} {suggest_criterion(outputs)}".strip())
    name = next((name for name in _SCORE_NAMES if name in floats), None)
    if name is None and len({id(tensor) for tensor in floats.values()}) > 1:
        message = (
            f"The model has several outputs that could be class scores: {format_shapes(floats)}. "
            "Return only the scores, or select them with --output (output= in `evaluate`). "
            f"{suggest_criterion(outputs)}"
        )
        raise AmbiguousInputError(message.strip(), "output", list(floats))
    return name or next(iter(floats))


def move_outputs(output: Any, device: torch.device) -> Any:
    """Return `output` on `device`: a tensor if it is one, and otherwise a dict of its tensors."""
    outputs = {name: tensor.to(device) for name, tensor in flatten_outputs(output).items()}
    return outputs["0"] if isinstance(output, Tensor) else outputs


def format_shapes(outputs: Outputs) -> str:
    shapes = {name: " x ".join(["N", *map(str, x.shape[1:])]) for name, x in outputs.items()}
    return ", ".join(f"{name} ({shape})" for name, shape in shapes.items())


def call_in_batches(model: Callable[..., Any], images: Tensor, min_size: int, max_size: int) -> Any:
    """Call a model that accepts `min_size` to `max_size` images on any number of them."""
    if min_size <= len(images) <= max_size:
        return call_wrapped_model(model, images)
    results = []
    for batch in images.split(max_size):
        padding = batch[:1].expand(max(min_size - len(batch), 0), -1, -1, -1)
        outputs = flatten_outputs(call_wrapped_model(model, torch.cat([batch, padding])))
        results.append({name: x[: len(batch)] for name, x in outputs.items() if x.ndim})
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}


def is_graph_required(images: Tensor) -> bool:
    """Return whether the pass is differentiated or traced, and so needs a surrogate in torch."""
    is_differentiated = images.requires_grad and torch.is_grad_enabled()
    return is_differentiated or torch.overrides.has_torch_function((images,))


def attach_surrogate_gradient(surrogate: Tensor, values: Tensor) -> Tensor:
    """Return exactly `values`, which were computed outside torch, with `surrogate`'s gradient."""
    return values + (surrogate - surrogate.detach()).nan_to_num(0).to(values.dtype)
