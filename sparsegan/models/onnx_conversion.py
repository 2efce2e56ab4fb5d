"""Convert an ONNX graph with onnx2pytorch to a torch module that runs on any device."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from sparsegan.models.errors import call_wrapped_model
from sparsegan.models.onnx_graph import get_attributes, get_constants, import_onnx
from sparsegan.models.outputs import Outputs
from sparsegan.utils.errors import import_optional_dependency

# Operators that onnx2pytorch implements by creating a tensor on the default device.
_FACTORY_OPERATORS = ("Range", "Loop", "Scan", "If")
# Attributes that do not affect inference and that onnx2pytorch rejects.
_TRAINING_ATTRIBUTES = {"BatchNormalization": ("training_mode", "is_test", "consumed_inputs")}
_LAYER_OPERATORS = ("Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization")
# Operators whose operands after the first are read as Python numbers.
_SHAPE_OPERATORS = ("Reshape", "Squeeze", "Unsqueeze", "ReduceMean", "ReduceMax", "ReduceSum",
                    "Pad")  # fmt: skip


class TorchConversion(nn.Module):
    """The part of an ONNX model that computes `output_names`, in float32.

    Args:
        model: The `ModelProto`, which is not modified.
        output_names: The graph outputs to compute.
        fixed_batch_size: If set, Reshape nodes that declare this batch size accept any.
    """

    def __init__(
        self, model: Any, output_names: Sequence[str], fixed_batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.output_names = list(output_names)
        model = _extract_outputs(model, self.output_names)
        _resolve_initializer_aliases(model.graph)
        _store_weights_as_initializers(model.graph)
        _remove_training_attributes(model.graph)
        if fixed_batch_size:
            _generalize_batch_size(model.graph, fixed_batch_size)
        self.network = import_optional_dependency("onnx2pytorch", "onnx").ConvertModel(model)
        self.uses_default_device = any(x.op_type in _FACTORY_OPERATORS for x in model.graph.node)
        _register_tensor_attributes(self.network)
        _keep_shape_operands_on_host(self.network, model.graph)
        self.float().eval().requires_grad_(False)

    def forward(self, inputs: Tensor) -> Outputs:
        default_device = inputs.device if self.uses_default_device else nullcontext()
        with default_device, warnings.catch_warnings(action="ignore"):  # deprecated indexing
            results = call_wrapped_model(self.network, inputs)
        tensors = results if isinstance(results, list) else [results]
        return dict(zip(self.output_names, tensors, strict=True))


def _extract_outputs(model: Any, output_names: list[str]) -> Any:
    """Return a copy without the nodes that only other outputs, such as string labels, need."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    input_names = [value.name for value in model.graph.input if value.name not in initializer_names]
    return import_onnx().utils.Extractor(model).extract_model(input_names, output_names)


def _resolve_initializer_aliases(graph: Any) -> None:
    """Exporters share equal weights through Identity nodes, which onnx2pytorch does not follow."""
    targets = {tensor.name: tensor.name for tensor in graph.initializer}
    for node in graph.node:
        node.input[:] = [targets.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.input[0] in targets:
            targets[node.output[0]] = node.input[0]


def _store_weights_as_initializers(graph: Any) -> None:
    """onnx2pytorch builds layers only from initializers, not from Constant nodes."""
    constants = get_constants(graph)
    initializer_names = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        for index, name in enumerate(node.input) if node.op_type in _LAYER_OPERATORS else ():
            if index and name in constants and name not in initializer_names:
                tensor = graph.initializer.add()
                tensor.CopyFrom(constants[name])
                tensor.name = node.input[index] = f"{node.output[0]}/weight{index}"


def _remove_training_attributes(graph: Any) -> None:
    for node in graph.node:
        for attribute in list(node.attribute):
            if attribute.name in _TRAINING_ATTRIBUTES.get(node.op_type, ()):
                node.attribute.remove(attribute)


def _generalize_batch_size(graph: Any, batch_size: int) -> None:
    """Make each Reshape to `[batch_size, ...]` take its first dimension from its input."""
    numpy_helper, constants = import_onnx().numpy_helper, get_constants(graph)
    for node in graph.node:
        if node.op_type != "Reshape" or [x in constants for x in node.input] != [False, True]:
            continue
        shape = numpy_helper.to_array(constants[node.input[1]]).copy()
        if shape.size and shape[0] == batch_size:
            shape[0] = 0 if -1 in shape else -1  # 0 copies the input's dimension
            node.input[1] = f"{node.output[0]}/shape"
            graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
            if get_attributes(node).get("allowzero"):
                del node.attribute[:]


def _register_tensor_attributes(network: nn.Module) -> None:
    """Turn plain tensor attributes into buffers, so that `.to(device)` moves them."""
    for module in network.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor):
                delattr(module, name)
                module.register_buffer(name, value)


def _keep_shape_operands_on_host(network: Any, graph: Any) -> None:
    """Exempt constant shapes and axes from `.to(device)`: reading them would synchronize it."""
    operations = import_optional_dependency("onnx2pytorch.convert.operations", "onnx")
    shape_names, data_names = set[str](), set[str]()
    for node in graph.node:
        for index, name in enumerate(node.input):
            (shape_names if index and node.op_type in _SHAPE_OPERATORS else data_names).add(name)
    initializer_names = {tensor.name for tensor in graph.initializer}
    for name in (shape_names - data_names) & get_constants(graph).keys():
        if name in initializer_names:
            module, attribute = network, operations.get_buffer_name(name)
        else:
            module, attribute = getattr(network, network.mapping[name]), "constant"
        value = getattr(module, attribute)
        delattr(module, attribute)
        setattr(module, attribute, value)
