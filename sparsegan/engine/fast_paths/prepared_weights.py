"""Substitute faster weights during a pass, without copying or modifying the model."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sparsegan.engine.fast_paths.operations import Operation, call_model_code, get_operation_name
from sparsegan.engine.fast_paths.precision import has_fast_bfloat16
from sparsegan.engine.fast_paths.trace import Layer, Trace, bind_norm_arguments


class PreparedWeights(TorchFunctionMode):
    """Runs the traced layers with batch norm folded in, channels last, and in `dtype`.

    Args:
        trace: A forward pass of the model.
        dtype: Of every layer but the last, where bfloat16 would round logits to steps of 1/16.
        allow_packing: Use oneDNN's weight layout in forward-only bfloat16 passes on a CPU.
    """

    def __init__(self, trace: Trace, dtype: torch.dtype, *, allow_packing: bool = True) -> None:
        super().__init__()
        self.folded_norm_ids: set[int] = set()  # id(running_mean)
        self._allow_packing = allow_packing
        # The next three are keyed by the id of the original weight.
        self._layers: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._relu_only_ids: set[int] = set()  # convolutions whose only consumer is a ReLU
        self._packed_weights: dict[int, Tensor] = {}
        self._rectified_output: Tensor | None = None  # the latest output with a fused ReLU
        last_key = next(reversed(trace.layers), None)
        for key, layer in trace.layers.items():
            if layer.call_count > 1:
                continue
            weight, bias = layer.weight, layer.bias
            is_relu_only = layer.has_relu and layer.consumer_count == 1
            if (norm := layer.norm) and _can_fold_norm(layer, trace):
                weight, bias = nn.utils.fuse_conv_bn_weights(
                    weight, bias, norm["running_mean"], norm["running_var"],
                    norm.get("eps", 1e-5), norm.get("weight"), norm.get("bias"),
                )  # fmt: skip
                self.folded_norm_ids.add(id(norm["running_mean"]))
                is_relu_only = layer.norm_has_relu and layer.norm_consumer_count == 1
            if is_relu_only:
                self._relu_only_ids.add(key)
            layer_dtype = weight.dtype if key == last_key else dtype
            layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
            weight = weight.detach().to(layer_dtype, memory_format=layout)
            self._layers[key] = weight, None if bias is None else bias.detach().to(layer_dtype)

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, get_operation_name(func)
        if name in ("conv2d", "linear") and len(args) > 1 and id(args[1]) in self._layers:
            weight, bias = self._layers[id(args[1])]
            kwargs.pop("bias", None)
            if func is F.conv2d and len(args) == 7 and self._can_pack(args[0], weight, args[4]):
                return self._run_packed_convolution(*args)
            with torch.autocast(weight.device.type, enabled=False):
                x = args[0].to(weight.dtype)
                return call_model_code(func, x, weight, bias, *args[3:], **kwargs)
        if name == "batch_norm" and args:
            if id(bind_norm_arguments(func, args, kwargs)["running_mean"]) in self.folded_norm_ids:
                return args[0]
        elif name == "relu" and args and args[0] is self._rectified_output:
            return args[0]
        elif name == "view" and not kwargs and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape  # a view of channels-last activations may not exist
        return call_model_code(func, *args, **kwargs)

    def _can_pack(self, x: Tensor, weight: Tensor, padding: Any) -> bool:
        is_supported = x.ndim == 4 and weight.dtype == torch.bfloat16 and isinstance(padding, tuple)
        is_allowed = self._allow_packing and not torch.is_grad_enabled()
        return is_supported and is_allowed and _has_packed_convolutions(x.device)

    def _run_packed_convolution(
        self, x: Tensor, original_weight: Tensor, _: Any, *geometry: Any
    ) -> Tensor:
        """Run a forward-only convolution in oneDNN's weight layout, fused with its ReLU."""
        key, (stride, padding, dilation, groups) = id(original_weight), geometry
        (weight, bias), mkldnn = self._layers[key], torch.ops.mkldnn
        options = padding, stride, dilation, groups
        if key not in self._packed_weights:
            self._packed_weights[key] = call_model_code(
                mkldnn._reorder_convolution_weight, weight, *options, list(x.shape)
            )
        x = x.to(weight.dtype, memory_format=torch.channels_last)
        activation = "relu" if key in self._relu_only_ids else "none"
        arguments = x, self._packed_weights[key], bias, *options, activation
        output: Tensor = call_model_code(mkldnn._convolution_pointwise, *arguments, [], "")
        self._rectified_output = output if activation == "relu" else None
        return output


def _can_fold_norm(layer: Layer, trace: Trace) -> bool:
    # Folding would round the weights of a half-precision model a second time.
    if not layer.norm or layer.weight.element_size() <= 2:
        return False
    return layer.consumer_count == trace.norm_call_counts[id(layer.norm["running_mean"])] == 1


@cache
def _has_packed_convolutions(device: torch.device) -> bool:
    names = ("_reorder_convolution_weight", "_convolution_pointwise")
    is_available = all(hasattr(torch.ops.mkldnn, name) for name in names)
    return is_available and device.type == "cpu" and has_fast_bfloat16(device)
