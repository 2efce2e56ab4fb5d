"""Backward rules for single operations, applied wherever they occur in a model."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsegan.engine.fast_paths.operations import (
    LAYER_OPERATIONS,
    RANK_OPERATIONS,
    ROUNDING_OPERATIONS,
    Operation,
    bind_arguments,
    call_model_code,
    get_operation_name,
)
from sparsegan.engine.surrogates.smoothed_gradients import (
    MAX_POOL_OPERATIONS,
    PIECEWISE_ACTIVATIONS,
    attach_gradient,
    call_with_derivative,
    compute_smoothed_derivative,
    smooth_max_pool,
)

_MAX_WINDOW_SIZE = 49  # the longest axis whose order statistics are treated as a rank filter
_RANK_TEMPERATURE = 0.25  # the distance from an order statistic at which a weight falls to 1/e
# Operations that are finite at points where their derivative is not.
_SINGULAR_OPERATIONS = {
    *("sqrt", "pow", "norm", "linalg_norm", "linalg_vector_norm", "std", "hypot", "atan2"),
    *("acos", "asin", "log", "exp", "rsqrt", "lp_pool2d"),
}


def smooth_order_statistic(window: Tensor, statistic: Tensor, dim: int) -> Tensor:
    """Return `statistic`, with its gradient spread over close values of `window` along `dim`."""
    distance = (window.detach() - statistic.detach().unsqueeze(dim)).abs_()
    weights = distance.mul_(-1 / _RANK_TEMPERATURE).exp_()
    return attach_gradient(statistic, (window * weights).sum(dim) / weights.sum(dim))


def _smooth_rank_operation(name: str, output: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the values and indices of median, kthvalue, sort or topk, with smoothed gradients."""
    names = ("k", "dim") if name in ("kthvalue", "topk") else ("dim",)
    x, dim = args[0], bind_arguments(names, args, kwargs).get("dim", -1)
    if not isinstance(output, tuple) or x.ndim < 4 or x.shape[dim] > _MAX_WINDOW_SIZE:
        return output
    values, indices = output
    if values.ndim < x.ndim:
        return type(output)((smooth_order_statistic(x, values, dim), indices))
    dim %= x.ndim
    return type(output)((smooth_order_statistic(x.unsqueeze(dim), values, dim + 1), indices))


def _zero_non_finite(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(g if g is None else g.nan_to_num(0, 0, 0) for g in gradients)


class BackwardRulesMode(TorchFunctionMode):
    """Smooths the derivatives of activations, and keeps gradients finite.

    Args:
        strength: Of the smoothing, from 0 to about 1.
        straight_through: Also pass gradients through rounding, rank filters, and any break in the
            autograd graph that preserves the shape (Athalye, Carlini and Wagner, ICML 2018).
    """

    def __init__(self, strength: float, *, straight_through: bool) -> None:
        super().__init__()
        self._strength, self._straight_through = strength, straight_through
        self._detached_input: Tensor | None = None  # the latest input whose gradient was lost

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, get_operation_name(func)
        x = args[0] if args else None
        if not isinstance(x, Tensor):
            return call_model_code(func, *args, **kwargs)
        if not x.requires_grad:
            x = self._reconnect_graph(x) if name in LAYER_OPERATIONS else x
            return call_model_code(func, x, *args[1:], **kwargs)
        if self._straight_through and name in ("numpy", "array"):
            self._detached_input = x
            return call_model_code(func, x.detach(), *args[1:], **kwargs)
        if name in PIECEWISE_ACTIVATIONS and self._strength and x.ndim > 1:
            derivative = compute_smoothed_derivative(name, args, kwargs, self._strength)
            return call_with_derivative(func, args, kwargs, derivative)
        is_rounding = name in ROUNDING_OPERATIONS or name.startswith("fake_quantize")
        if self._straight_through and is_rounding:
            return call_with_derivative(func, args, kwargs, None)
        output = call_model_code(func, *args, **kwargs)
        return self._apply_backward_override(name, output, args, kwargs)

    def _apply_backward_override(
        self, name: str, output: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if self._straight_through and name in RANK_OPERATIONS:
            return _smooth_rank_operation(name, output, args, kwargs)
        if not isinstance(output, Tensor):
            return output
        if name in MAX_POOL_OPERATIONS and self._strength:
            return smooth_max_pool(name, output, args, kwargs, self._strength)
        if name in _SINGULAR_OPERATIONS and output.grad_fn:
            output.grad_fn.register_hook(_zero_non_finite)
        if self._straight_through and not output.requires_grad and output.shape == args[0].shape:
            self._detached_input = args[0]
        return output

    def _reconnect_graph(self, x: Tensor) -> Tensor:
        source = self._detached_input
        if source is None or source.shape != x.shape or not x.is_floating_point():
            return x
        return attach_gradient(x, source.to(x))


class ForcedGradMode(TorchFunctionMode):
    """Records the autograd graph even inside the model's own `no_grad` blocks."""

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if get_operation_name(func) == "set_grad_enabled":
            return func(True)
        with torch.enable_grad():
            return call_model_code(func, *args, **(kwargs or {}))
