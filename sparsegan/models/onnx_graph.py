"""Rewrite the outputs of an ONNX graph so that class scores are tensors that never saturate."""

from typing import Any

from sparsegan.utils.errors import import_optional_dependency

_ACTIVATIONS = ("Softmax", "Sigmoid")
# Operators that keep the values of their first input and their order.
_RESHAPING_OPERATORS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def import_onnx() -> Any:
    return import_optional_dependency("onnx", "onnx")


def get_attributes(node: Any) -> dict[str, Any]:
    """Return the attributes of `node` as Python values."""
    helper = import_onnx().helper
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_constants(graph: Any) -> dict[str, Any]:
    """Return the `TensorProto` of each initializer and `Constant` node, by value name."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and "value" in (attributes := get_attributes(node)):
            constants[node.output[0]] = attributes["value"]
    return constants


def remove_final_activations(graph: Any) -> dict[str, str]:
    """Replace each Softmax or Sigmoid that only a graph output consumes with Identity.

    Returns:
        The type of the removed operator, by output name.
    """
    producers, removed = _get_producers(graph), {}
    consumed_names = [name for node in graph.node for name in node.input]
    for output in graph.output:
        node, consumer_count = producers.get(output.name), 0
        while node and node.op_type == "Identity":
            node, consumer_count = producers.get(node.input[0]), 1
        if node and _is_activation(node) and consumed_names.count(node.output[0]) == consumer_count:
            removed[output.name], node.op_type = node.op_type, "Identity"
            del node.attribute[:]
    return removed


def bypass_activations(graph: Any) -> dict[str, str]:
    """Give each output that is a reshaped, cast, scaled or shared activation an unsaturated path.

    A softmax becomes a LogSoftmax and a sigmoid its input. Other consumers, such as an ArgMax or
    a threshold, still receive the probabilities.

    Returns:
        The type of the bypassed operator, by output name.
    """
    helper, bypassed = import_onnx().helper, {}
    for output in graph.output:
        path = _trace_to_activation(graph, output.name)
        if not path:
            continue
        operator, source, attributes = _describe_activation(graph, path[0])
        bypassed[output.name] = operator
        _rename_value(graph, output.name, f"{output.name}/probabilities")
        name = f"{output.name}/logits"
        replacement = "LogSoftmax" if operator == "Softmax" else "Identity"
        graph.node.append(helper.make_node(replacement, [source], [name], **attributes))
        for node in path[1:]:
            if node.op_type in (*_RESHAPING_OPERATORS, "Cast"):
                inputs, name = [name, *node.input[1:]], f"{name}/{node.op_type}"
                graph.node.append(
                    helper.make_node(node.op_type, inputs, [name], **get_attributes(node))
                )
        graph.node.append(helper.make_node("Identity", [name], [output.name]))
    return bypassed


def remove_zipmaps(graph: Any) -> list[str] | None:
    """Make each ZipMap output the tensor of its scores, and return the class names of its keys."""
    onnx, producers, class_names = import_onnx(), _get_producers(graph), None
    for output in graph.output:
        node = producers.get(output.name)
        while node and node.op_type == "Identity":
            node = producers.get(node.input[0])
        if node and node.op_type == "ZipMap":
            keys = [key for values in get_attributes(node).values() for key in values]
            class_names = [key.decode() if isinstance(key, bytes) else str(key) for key in keys]
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
            del graph.value_info[:]  # may declare intermediate values as sequences of maps
    return class_names


def _get_producers(graph: Any) -> dict[str, Any]:
    return {name: node for node in graph.node for name in node.output}


def _is_activation(node: Any) -> bool:
    """A softmax over axis 0 mixes images, so removing it would change the predictions."""
    return node.op_type in _ACTIVATIONS and get_attributes(node).get("axis") != 0


def _is_decomposed_softmax(node: Any, producers: dict[str, Any]) -> bool:
    """Return whether `node` is the Div of `Exp(x) / ReduceSum(Exp(x))`."""
    operands = [producers.get(name) for name in node.input]
    types = [operand and operand.op_type for operand in operands]
    is_quotient = node.op_type == "Div" and types == ["Exp", "ReduceSum"]
    return is_quotient and producers[node.input[1]].input[0] == node.input[0]


def _describe_activation(graph: Any, node: Any) -> tuple[str, str, dict[str, Any]]:
    """Return the operator type, the input name and the attributes of an activation."""
    if node.op_type == "Div":
        return "Softmax", _get_producers(graph)[node.input[0]].input[0], {"axis": 1}
    return node.op_type, node.input[0], get_attributes(node)


def _trace_to_activation(graph: Any, name: str) -> list[Any]:
    """Return the nodes from an activation to the value `name`, if all preserve the class order."""
    producers, constants, path = _get_producers(graph), get_constants(graph), list[Any]()
    while node := producers.get(name):
        path.insert(0, node)
        if _is_activation(node) or _is_decomposed_softmax(node, producers):
            return path
        if not _is_order_preserving(node, constants):
            break
        name = next((operand for operand in node.input if operand not in constants), "")
    return []


def _is_order_preserving(node: Any, constants: dict[str, Any]) -> bool:
    onnx = import_onnx()
    if node.op_type == "Cast":
        types = onnx.TensorProto
        return get_attributes(node)["to"] in (types.FLOAT, types.FLOAT16, types.DOUBLE)
    if node.op_type == "Mul":  # such as a conversion to percent
        factors = [onnx.numpy_helper.to_array(constants[x]) for x in node.input if x in constants]
        return len(factors) == 1 and factors[0].size == 1 and factors[0].item() > 0
    return node.op_type in (*_RESHAPING_OPERATORS, "Log")


def _rename_value(graph: Any, old_name: str, new_name: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_name if name == old_name else name for name in names]
