"""The interface of eager, compiled and captured passes, and the checks between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sparsegan.engine.fast_paths.operations import (
    Operation,
    call_model_code,
    collect_tensors,
    get_operation_name,
)

# From the gradient of the logits to the gradient of the images. Call it at most once, and before
# the next pass.
Pullback = Callable[[Tensor], Tensor]
# From images to detached logits, and to the pullback if the logits are differentiable.
ModelPass = Callable[[Tensor], tuple[Tensor, Pullback | None]]

_HOST_READS = {"numpy", "array", "tolist", "item", "dlpack"}
_PUBLIC_NAMES = {
    "local_scalar_dense": "item() or bool()",
    "lift_fresh": "torch.tensor",
    "to_copy": "to(device)",
}
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def run_test_pass(model_pass: ModelPass, images: Tensor) -> list[Tensor]:
    """Return the logits, and the gradient of a fixed linear function of them if there is one."""
    logits, pullback = model_pass(images)
    return [logits] if pullback is None else [logits, pullback(create_test_cotangent(logits))]


def create_test_cotangent(logits: Tensor) -> Tensor:
    return torch.arange(1, logits.numel() + 1, device=logits.device).sin().view(logits.shape)


def are_outputs_close(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    """Return whether each pair of tensors has a relative L2 distance of at most `tolerance`."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return False
    pairs = (
        (a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0))
        for a, b in zip(actual, expected, strict=True)
    )
    return all((a - b).norm() <= tolerance * b.norm() for a, b in pairs)


def find_host_dependency(model_pass: ModelPass, images: Tensor) -> str | None:
    """Run `model_pass`, and name its first operation that moves data to or from the host.

    Such a pass can be neither captured nor traced. A failed CUDA capture can leave the device's
    random generator unusable, so this check precedes every capture.
    """
    names: list[str] = []
    with _HostReadMode(names), _HostTransferMode(names, images.device):
        run_test_pass(model_pass, images)
    return names[0] if names else None


class _HostReadMode(TorchFunctionMode):
    """Records the reads of tensor values that bypass the dispatcher."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := get_operation_name(func)) in _HOST_READS:
            self._names.append(name)
        return call_model_code(func, *args, **(kwargs or {}))


class _HostTransferMode(TorchDispatchMode):
    """Records operations that synchronize with the host, or that read or write host memory."""

    def __init__(self, names: list[str], device: torch.device) -> None:
        super().__init__()
        self._names, self._device = names, device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = call_model_code(func, *args, **(kwargs or {}))
        name, tensors = get_operation_name(func), collect_tensors([args, output])
        if name.startswith("index") and isinstance(args[1], list | tuple):
            synchronizes = any(x.dtype == torch.bool for x in collect_tensors(args[1]))
        else:
            synchronizes = bool(_SYNCHRONIZING_TAGS.intersection(func.tags))
        is_copy = name in ("to_copy", "copy")
        # A scalar on the host is passed to a kernel by value.
        uses_host_memory = any(x.device != self._device and (x.ndim or is_copy) for x in tensors)
        is_host_constant = name == "lift_fresh" and (output.ndim or not output.is_cpu)
        if synchronizes or uses_host_memory or is_host_constant:
            self._names.append(_PUBLIC_NAMES.get(name, name))
        return output
