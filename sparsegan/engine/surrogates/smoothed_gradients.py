"""Smoothed derivatives of activations, clamps and max pooling.

A large perturbation switches activations on and off, which the true gradient does not predict. So
the derivative of a piecewise activation becomes a sigmoid, and max pooling passes a fraction of its
gradient to the whole window. Related: Guo, Li and Chen, NeurIPS 2020.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.engine.fast_paths.operations import (
    CLAMP_OPERATIONS,
    Operation,
    bind_arguments,
    call_model_code,
)

_RELATIVE_WIDTH = 0.23  # at strength 1: the sigmoid's width over the layer's root mean square
_AVERAGE_POOL_FRACTION = 0.35  # at strength 1: the weight of average pooling in the gradient
_INTRINSIC_WIDTHS = {"gelu": 0.35, "silu": 0.55, "mish": 0.5, "hardswish": 0.7}
PIECEWISE_ACTIVATIONS = {"relu", "leaky_relu", *CLAMP_OPERATIONS, *_INTRINSIC_WIDTHS}
MAX_POOL_OPERATIONS = {"max_pool2d", "adaptive_max_pool2d"}


def compute_smoothing_strength(eps: int) -> float:
    """Return a strength in (0, 1] that grows with `eps`, the bound in 8-bit steps."""
    return float((eps / 255) ** 0.55)


class _OverriddenDerivative(torch.autograd.Function):
    """Runs an elementwise operation, possibly in place, with a given derivative. None means 1."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operation: Callable[[Tensor], Tensor], derivative: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(derivative)
        output = operation(x)
        if output is x:
            ctx.mark_dirty(x)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (derivative,) = ctx.saved_tensors
        return gradients[0] if derivative is None else gradients[0] * derivative, None, None


def call_with_derivative(
    function: Operation, args: Any, kwargs: dict[str, Any], derivative: Tensor | None
) -> Tensor:
    """Return `function(*args, **kwargs)`, with `derivative` (None for 1) for `args[0]`."""

    def run_operation(x: Tensor) -> Tensor:
        return call_model_code(function, x, *args[1:], **kwargs)

    return call_model_code(_OverriddenDerivative.apply, args[0], run_operation, derivative)


def _get_clamp_bounds(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if name == "hardtanh":
        arguments = bind_arguments(("min_val", "max_val"), args, kwargs)
        return arguments.get("min_val", -1), arguments.get("max_val", 1)
    arguments = bind_arguments(("min", "max"), args, kwargs)
    return (0, 6) if name == "relu6" else (arguments.get("min"), arguments.get("max"))


def compute_smoothed_derivative(
    name: str, args: Any, kwargs: dict[str, Any], strength: float
) -> Tensor:
    """Return the smoothed derivative at `args[0]` of the activation `name`."""
    x = args[0].detach()
    sample = x[:, :, ::3, ::3] if x.ndim == 4 else x
    mean_square = sample.float().square().mean(tuple(range(1, x.ndim)), keepdim=True)
    variance = mean_square * (_RELATIVE_WIDTH * strength) ** 2
    width = (variance + _INTRINSIC_WIDTHS.get(name, 1e-9) ** 2).sqrt()
    sharpness = width.reciprocal().to(x.dtype)
    if name in CLAMP_OPERATIONS:
        low, high = _get_clamp_bounds(name, args, kwargs)
        above_low = torch.ones_like(x) if low is None else ((x - low) * sharpness).sigmoid_()
        return above_low if high is None else above_low - ((x - high) * sharpness).sigmoid_()
    derivative = (x * sharpness).sigmoid_()
    if name == "leaky_relu":
        slope = bind_arguments(("negative_slope",), args, kwargs).get("negative_slope", 0.01)
        derivative.mul_(1 - slope).add_(slope)
    return derivative


def smooth_max_pool(name: str, output: Tensor, args: Any, kwargs: Any, strength: float) -> Tensor:
    """Return the max pool's `output`, with a fraction of its gradient from an average pool."""
    if name == "adaptive_max_pool2d":
        mean = F.adaptive_avg_pool2d(args[0], (output.shape[-2], output.shape[-1]))
    else:
        names = "kernel_size", "stride", "padding", "dilation", "ceil_mode"
        arguments = bind_arguments(names, args, kwargs)
        if arguments.get("dilation", 1) not in (1, [1, 1], (1, 1)):
            return output
        kernel_size, padding = arguments["kernel_size"], arguments.get("padding", 0)
        stride = arguments.get("stride") or kernel_size
        ceil_mode = arguments.get("ceil_mode", False)
        mean = F.avg_pool2d(args[0], kernel_size, stride, padding, ceil_mode)
    proxy = output.lerp(mean.to(output.dtype), _AVERAGE_POOL_FRACTION * strength)
    return attach_gradient(output, proxy)


def attach_gradient(values: Tensor, proxy: Tensor) -> Tensor:
    """Return `values`, with the gradient of `proxy`."""
    return values.detach() + (proxy - proxy.detach())
