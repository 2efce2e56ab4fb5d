"""Forward passes that recompute only the receptive fields of a few changed pixels.

The model runs on placeholders, which are meta tensors. Convolutions, pooling and pointwise
operations process only the changed positions. Any other operation receives dense tensors.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sparsegan.engine.fast_paths.operations import (
    Model,
    Operation,
    bind_arguments,
    call_model_code,
    collect_tensors,
    get_operation_name,
)
from sparsegan.models.outputs import flatten_outputs
from sparsegan.utils.errors import ModelError

MIN_MULTIPLICATIONS = 2e7  # per pass; below this count the indexing costs more than it saves
_MIN_SAVED_FRACTION = 0.2  # of the multiplications
_MAX_CHANGED_FRACTION = 0.8  # of the positions; above it the dense operation is faster
_COPY_COST = 30  # multiplications that take as long as copying one value
_WINDOWS_PER_STRIP = 24

_PER_CHANNEL_OPERATIONS = {"batch_norm", "prelu"}
_POINTWISE_OPERATIONS = {
    *("add", "iadd", "sub", "mul", "div", "clamp", "clone", "contiguous", "to", "float", "dropout"),
    *("relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish"),
    *("sigmoid", "tanh", *_PER_CHANNEL_OPERATIONS),
}
_WINDOW_PARAMETERS = {
    "conv2d": ("weight", "bias", "stride", "padding", "dilation", "groups"),
    "max_pool2d": ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    "avg_pool2d": ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor"),
}
_UNSUPPORTED_PARAMETERS = "ceil_mode", "divisor", "divisor_override"
_Pair = tuple[int, int]


@dataclass
class _SparseActivations:
    """The activations of clean images, and those of their candidates where they differ."""

    stored_mask: Tensor  # (clean images + candidates, H, W): the positions that `values` stores
    values: Tensor  # (stored positions + 1, C); the last row is the padding value
    clean_indices: Tensor  # for each candidate, the index of its clean image

    @cached_property
    def value_indices(self) -> Tensor:
        """For every position, its row in `values`."""
        indices = self.stored_mask.flatten().cumsum(0).view_as(self.stored_mask) - 1
        clean_range = torch.arange(len(self.stored_mask) - len(self.clean_indices))
        return indices.where(
            self.stored_mask, indices[torch.cat([clean_range, self.clean_indices])]
        )

    def to_dense(self) -> Tensor:
        indices = self.value_indices[-len(self.clean_indices) :]
        return F.embedding(indices, self.values).permute(0, 3, 1, 2)

    def gather_positions(self, mask: Tensor) -> Tensor:
        """Return shape (1, C, 1, positions in `mask` + 1). `mask` includes `stored_mask`."""
        values = self.values
        if mask is not self.stored_mask:
            values = F.embedding(F.pad(self.value_indices[mask], (0, 1)), values)
        return values[None, None].permute(0, 3, 1, 2)


def _create_placeholder(activations: _SparseActivations) -> Tensor:
    """Return a meta tensor, so that code that bypasses the mode fails instead of misreading it."""
    values, sides = activations.values, activations.stored_mask.shape[1:]
    shape = len(activations.clean_indices), values.shape[1], *sides
    placeholder: Any = torch.empty(shape, dtype=values.dtype, device="meta")
    placeholder.represented_value = activations
    return placeholder


def _unwrap_placeholder(x: Any) -> Any:
    return getattr(x, "represented_value", x)


def _materialize_tensors(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_materialize_tensors, x))
    if isinstance(_unwrap_placeholder(x), _SparseActivations):
        x.represented_value = _unwrap_placeholder(x).to_dense()
    return _unwrap_placeholder(x)


class IncrementalMode(TorchFunctionMode):
    """Runs a model on candidates that differ from their clean images in few pixels.

    Args:
        multiplication_count: Of one dense pass on one image.
    """

    def __init__(self, multiplication_count: int) -> None:
        super().__init__()
        self.multiplication_count = multiplication_count
        self.net_savings = 0.0  # multiplications saved so far, beyond `_MIN_SAVED_FRACTION`

    def run_model(self, model: Model, clean: Tensor, clean_indices: Tensor, images: Tensor) -> Any:
        """Return the outputs of `images`, where `images[i]` is near `clean[clean_indices[i]]`."""
        changed_mask = (images != clean[clean_indices]).any(1)
        stored_mask = F.pad(changed_mask, (0, 0, 0, 0, len(clean), 0), value=True)
        clean_values = clean.movedim(1, 3).flatten(0, 2)
        values = torch.cat([clean_values, images.movedim(1, 3)[changed_mask], clean_values[:1]])
        inputs = _create_placeholder(_SparseActivations(stored_mask, values, clean_indices))
        self.net_savings -= _MIN_SAVED_FRACTION * self.multiplication_count * len(images)
        with self:
            output = call_model_code(model, inputs)
            tensors = flatten_outputs(output)
        tensors = {name: _materialize_tensors(x) for name, x in tensors.items()}
        if any(x.is_meta for x in tensors.values()):
            raise ModelError("The model reads activations outside torch's function dispatch.")
        return tensors["0"] if isinstance(output, Tensor) else tensors

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, get_operation_name(func)
        first = args[0][0] if name == "cat" and args and args[0] else args[0] if args else None
        if isinstance(x := _unwrap_placeholder(first), _SparseActivations) and "out" not in kwargs:
            attribute = getattr(func, "__self__", func).__name__ if name == "get" else name
            if attribute in ("shape", "size", "ndim", "dim", "len"):
                return call_model_code(func, *args, **kwargs)
            if attribute in ("dtype", "device", "is_floating_point", "requires_grad"):
                return func(x.values)
            output = None
            if name in _WINDOW_PARAMETERS:
                arguments = bind_arguments(_WINDOW_PARAMETERS[name], args, kwargs)
                output = self._apply_window_operation(func, x, arguments)
            elif name in _POINTWISE_OPERATIONS or (
                name == "cat" and kwargs.get("dim", args[-1]) == 1
            ):
                output = _apply_pointwise_operation(func, x, args, kwargs)
            if output is not None:
                return output
        dense_kwargs = {key: _materialize_tensors(value) for key, value in kwargs.items()}
        return call_model_code(func, *_materialize_tensors(args), **dense_kwargs)

    def _apply_window_operation(
        self, func: Operation, x: _SparseActivations, arguments: dict[str, Any]
    ) -> Tensor | None:
        """Concatenate the changed windows into strips, and apply `func` with stride = kernel.

        Returns None if the arguments are unsupported or the dense operation is faster.
        """
        weight = arguments.get("weight")
        kernel = _to_pair(arguments["kernel_size"] if weight is None else weight.shape[2:])
        stride = _to_pair(arguments.get("stride") or (kernel if weight is None else 1))
        padding = arguments.get("padding", 0)
        if padding == "same" and kernel[0] * kernel[1] % 2:
            padding = kernel[0] // 2, kernel[1] // 2
        if (
            isinstance(padding, str)
            or _to_pair(arguments.get("dilation", 1)) != (1, 1)
            or any(map(arguments.get, _UNSUPPORTED_PARAMETERS))
            or not arguments.get("count_include_pad", True)
        ):
            return None
        padding, clean_count = _to_pair(padding), len(x.stored_mask) - len(x.clean_indices)
        if any(2 * pad > side for pad, side in zip(padding, kernel, strict=True)):
            return None  # max_pool2d, which dilates the mask, rejects such padding
        planes = x.stored_mask[None].to(torch.float32, memory_format=torch.channels_last)
        stored_mask = F.max_pool2d(planes, kernel, stride, padding)[0].contiguous().bool()
        changed_mask = stored_mask[clean_count:]
        changed_count, position_count = int(changed_mask.sum()), changed_mask.numel()
        if changed_count > _MAX_CHANGED_FRACTION * position_count or stored_mask[0].numel() == 1:
            return None

        def apply_operation(images: Tensor, stride: _Pair, padding: _Pair) -> Tensor:
            images = images.permute(0, 3, 1, 2)
            if weight is None:
                output = call_model_code(func, images, kernel, stride, padding)
            else:
                bias, groups = arguments.get("bias"), arguments.get("groups", 1)
                output = call_model_code(
                    func, images, weight, bias, stride, padding, (1, 1), groups
                )
            return output.movedim(1, 3).flatten(0, 2)

        x.values[-1] = -torch.inf if get_operation_name(func) == "max_pool2d" else 0
        borders = (padding[1],) * 2 + (padding[0],) * 2
        indices = F.pad(x.value_indices[clean_count:], borders, value=len(x.values) - 1)
        windows = indices.unfold(1, kernel[0], stride[0]).unfold(2, kernel[1], stride[1])
        filler_count = _WINDOWS_PER_STRIP - changed_count % _WINDOWS_PER_STRIP
        windows = F.pad(windows[changed_mask], (0, 0, 0, 0, 0, filler_count))
        strip_indices = windows.unflatten(0, (-1, _WINDOWS_PER_STRIP)).transpose(1, 2).flatten(2)
        strips = F.embedding(strip_indices, x.values)
        clean_shape = x.stored_mask[:clean_count].shape
        clean = x.values[: clean_shape.numel()].unflatten(0, clean_shape)
        changed_values = apply_operation(strips, kernel, (0, 0))[: changed_count + 1]
        values = torch.cat([apply_operation(clean, stride, padding), changed_values])
        self.net_savings += (position_count - len(values)) * (
            0 if weight is None else weight.numel()
        )
        self.net_savings -= _COPY_COST * (strips.numel() + values.numel() + 8 * planes.numel())
        return _create_placeholder(_SparseActivations(stored_mask, values, x.clean_indices))


def _apply_pointwise_operation(
    func: Operation, x: _SparseActivations, args: Any, kwargs: Any
) -> Tensor | None:
    """Apply `func` at the stored positions. Returns None if its operands vary by position."""
    name = get_operation_name(func)
    operands = list(map(_unwrap_placeholder, collect_tensors([args, list(kwargs.values())])))
    masks = [y.stored_mask for y in operands if isinstance(y, _SparseActivations)]
    is_supported = all(mask.shape == x.stored_mask.shape for mask in masks)
    if name in _PER_CHANNEL_OPERATIONS | {"dropout"}:
        is_supported &= not kwargs.get("training", name != "prelu")
    else:  # dense operands may vary only by channel
        dense = [y for y in operands if isinstance(y, Tensor)]
        is_supported &= all(y.ndim <= 4 and y.numel() == (1, 1, 1, *y.shape)[-3] for y in dense)
    if not is_supported:
        return None
    stored_mask = reduce(torch.logical_or, masks)

    def gather_argument(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return [gather_argument(item) for item in argument]
        value = _unwrap_placeholder(argument)
        is_sparse = isinstance(value, _SparseActivations)
        return value.gather_positions(stored_mask) if is_sparse else value

    inputs = gather_argument(args)
    output = call_model_code(func, *inputs, **{k: gather_argument(v) for k, v in kwargs.items()})
    result = _SparseActivations(stored_mask, output[0, :, 0].T.contiguous(), x.clean_indices)
    if output is not inputs[0]:
        return _create_placeholder(result)
    args[0].represented_value = result
    return args[0]


def _to_pair(sizes: Any) -> _Pair:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])
