"""Record the layers and the preprocessing of a model from one forward pass."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sparsegan.engine.fast_paths.operations import (
    CLAMP_OPERATIONS,
    LAYER_OPERATIONS,
    RANK_OPERATIONS,
    ROUNDING_OPERATIONS,
    Operation,
    bind_arguments,
    call_model_code,
    collect_tensors,
    get_operation_name,
)

_STATISTICS, _AFFINE = ("running_mean", "running_var"), ("weight", "bias")
_NORMALIZATION_OPERATIONS = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "to", "float", "view", "reshape"),
    *("flatten", "contiguous", "unsqueeze", "getitem"),
}
_GRADIENT_MASKING_OPERATIONS = {
    *(ROUNDING_OPERATIONS | CLAMP_OPERATIONS | RANK_OPERATIONS),
    *("where", "relu", "threshold"),
}


@dataclass
class Layer:
    """A convolution or linear layer, and the consumers of its output."""

    weight: Tensor
    bias: Tensor | None
    call_count: int = 0
    consumer_count: int = 0
    has_relu: bool = False  # a ReLU consumes the output
    norm: dict[str, Any] | None = None  # the arguments of a batch norm that consumes the output
    norm_consumer_count: int = 0
    norm_has_relu: bool = False


@dataclass(frozen=True)
class NetworkInput:
    """The output of the preprocessing, and the name of the operation that consumes it."""

    operation: str
    images: Tensor


def bind_norm_arguments(function: Operation, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `F.batch_norm` or `torch.batch_norm` by name."""
    tensor_names = _STATISTICS + _AFFINE if function is F.batch_norm else _AFFINE + _STATISTICS
    return bind_arguments((*tensor_names, "training", "momentum", "eps"), args, kwargs)


class Trace(TorchFunctionMode):
    """Records one forward pass.

    Args:
        images: A copy of the model's input, of shape (N, C, H, W).
        model_tensors: The model's parameters and buffers. Only layers that use these are recorded.
    """

    def __init__(self, images: Tensor, model_tensors: list[Tensor]) -> None:
        super().__init__()
        self.images = images
        self.layers: dict[int, Layer] = {}  # by id(weight)
        self.norm_call_counts: Counter[int] = Counter()  # by id(running_mean)
        self.multiplication_count = 0  # per image
        self.network_inputs: list[NetworkInput] = []  # an ensemble has several
        self.preprocessing_operations: set[str] = set()  # before the first layer
        self.network_operations: set[str] = set()  # from the first layer on
        self._model_tensor_ids = {id(tensor) for tensor in model_tensors}
        # Both are keyed by id(tensor), and hold the tensor so that its id stays unique.
        self._layer_outputs: dict[int, tuple[Tensor, Layer, bool]] = {}  # True after the norm
        self._origins: dict[int, tuple[Tensor, NetworkInput]] = {}

    def __exit__(self, *error: Any) -> None:
        self._layer_outputs.clear()
        self._origins.clear()
        super().__exit__(*error)

    @property
    def masks_gradients(self) -> bool:
        """Whether the preprocessing has a torch operation whose derivative can be zero."""
        return bool(self.preprocessing_operations & _GRADIENT_MASKING_OPERATIONS)

    @property
    def only_normalizes(self) -> bool:
        """Whether the preprocessing is only arithmetic and reshaping, with a reliable gradient."""
        return self.preprocessing_operations <= _NORMALIZATION_OPERATIONS

    def get_layer_signature(self) -> Hashable:
        """Return a value that is equal for two traces with the same layers and consumers."""
        layers = tuple(
            (key, x.call_count, x.consumer_count, x.norm_consumer_count, bool(x.norm))
            for key, x in self.layers.items()
        )
        return layers, tuple(self.norm_call_counts.values())

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, get_operation_name(func)
        output = call_model_code(func, *args, **kwargs)
        if not (args and (collect_tensors(output) or name == "setitem")):
            return output
        self._record_origin(name, args[0], output)
        if self.network_operations or name in LAYER_OPERATIONS:
            self.network_operations.add(name)
        else:
            self.preprocessing_operations.add(name)
        self._record_consumer(collect_tensors([args, list(kwargs.values())]))
        if name in ("conv2d", "linear") and collect_tensors(args[1:2]):
            bias = bind_arguments(_AFFINE, args, kwargs).get("bias")
            self._record_layer(name, args[1], bias, output)
        elif name == "batch_norm":
            self._record_norm(args[0], bind_norm_arguments(func, args, kwargs), output)
        elif name == "relu":
            self._record_relu(args[0], output)
        return output

    def _record_origin(self, name: str, x: Any, output: Any) -> None:
        """Link `output` to its latest ancestor that has the shape of a batch of images."""
        origin = self._origins[id(x)][1] if id(x) in self._origins else None
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim == 4:
            image_count, channel_count, *sides = x.shape
            if image_count == len(self.images) and channel_count <= 4 and min(sides) > 1:
                origin = NetworkInput(name, x.detach().clone())
        if origin and name in LAYER_OPERATIONS:
            self.network_inputs.append(origin)
        elif origin and isinstance(output, Tensor):
            self._origins[id(output)] = output, origin

    def _record_consumer(self, inputs: list[Tensor]) -> None:
        for tensor in inputs:
            if id(tensor) in self._layer_outputs:
                _, layer, is_normalized = self._layer_outputs[id(tensor)]
                layer.norm_consumer_count += is_normalized
                layer.consumer_count += not is_normalized

    def _record_layer(self, name: str, weight: Tensor, bias: Tensor | None, output: Tensor) -> None:
        self.multiplication_count += output.numel() * weight[0].numel() // len(self.images)
        if all(id(tensor) in self._model_tensor_ids for tensor in collect_tensors([weight, bias])):
            layer = self.layers.setdefault(id(weight), Layer(weight, bias))
            layer.call_count += 1
            if name == "conv2d":
                self._layer_outputs[id(output)] = output, layer, False

    def _record_norm(self, x: Tensor, norm: dict[str, Any], output: Tensor) -> None:
        self.norm_call_counts[id(norm["running_mean"])] += 1
        is_constant = (
            not norm.get("training") and id(norm["running_mean"]) in self._model_tensor_ids
        )
        if is_constant and id(x) in self._layer_outputs:
            _, layer, is_normalized = self._layer_outputs[id(x)]
            if not is_normalized:
                layer.norm = norm
                self._layer_outputs[id(output)] = output, layer, True

    def _record_relu(self, x: Tensor, output: Tensor) -> None:
        if id(x) in self._layer_outputs:
            _, layer, is_normalized = self._layer_outputs[id(x)]
            layer.norm_has_relu |= is_normalized
            layer.has_relu |= not is_normalized
            if output is x:  # after an in-place ReLU, later consumers read rectified values
                del self._layer_outputs[id(x)]
