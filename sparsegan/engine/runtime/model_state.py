"""Inspect a model's tensors and Python attributes, to detect that they have changed."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from sparsegan.engine.fast_paths.operations import Model

_HOOK_ATTRIBUTES = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def list_modules(model: Model) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def list_model_tensors(model: Model) -> list[Tensor]:
    """Return the parameters and buffers of `model`. A plain function has none."""
    return [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []


def get_model_device(model: Model) -> torch.device | None:
    """Return the device of the model's first tensor, or None if it has no tensor."""
    return next((tensor.device for tensor in list_model_tensors(model)), None)


def has_hooks(model: Model) -> bool:
    """Return whether a forward or backward hook is registered on `model`, or on all modules."""
    return any(
        getattr(torch.nn.modules.module, f"_global_{name}", None)
        or any(vars(module).get(f"_{name}") for module in list_modules(model))
        for name in _HOOK_ATTRIBUTES
    )


def snapshot_attributes(model: Model) -> Hashable:
    """Return a value that changes with any module's scalars, container lengths or tensors.

    It reads no tensor values, so it misses a write through `.data`.
    """
    attributes = (
        value
        for module in list_modules(model)
        for owner in (module, type(module))
        for name, value in vars(owner).items()
        if not name.startswith("__")
    )
    return tuple(map(_summarize_value, (*attributes, *list_model_tensors(model))))


def _summarize_value(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, list | dict | set):
        return len(value)
    return repr(value) if isinstance(value, int | float | str) else None


def compute_weights_checksum(model: Model) -> Hashable:
    """Return the address and a position-weighted sum of each dense tensor, with one host sync."""
    tensors = [
        tensor.detach()
        for tensor in list_model_tensors(model)
        if tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_complex())
    ]
    if not tensors:
        return ()
    device = tensors[0].device
    weights = torch.arange(1, max(map(Tensor.numel, tensors)) + 1, device=device).sin()
    sums = [(x.flatten().to(weights) * weights[: x.numel()]).sum() for x in tensors]
    return tuple(x.data_ptr() for x in tensors), torch.stack(sums).cpu().numpy().tobytes()
