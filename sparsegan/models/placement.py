"""Device placement of models that `nn.Module.to` does not move, or cannot move."""

import io
import re
import warnings

import torch
from torch import jit, nn

# TorchScript operators that have no kernel for another device.
_CPU_OPERATOR = re.compile(r"\b(quantized::|prepacked::|mkldnn_prepacked::|aten::to_mkldnn)")
_QUANTIZED_PACKAGE = re.compile(r"torch\.ao\.nn\.(\w+\.)?quantized\.(dynamic\.)?modules")


def list_script_graphs(net: nn.Module) -> list[str]:
    """Return the text of the graph of each outermost TorchScript module in `net`."""
    if isinstance(net, jit.ScriptModule) and hasattr(net, "forward"):
        return [str(getattr(net, "inlined_graph", ""))]
    return [graph for child in net.children() for graph in list_script_graphs(child)]


def is_cpu_only(net: nn.Module) -> bool:
    """Return whether `net` has quantized or prepacked operators, which run only on the CPU."""
    is_quantized = any(_QUANTIZED_PACKAGE.match(type(x).__module__) for x in net.modules())
    graphs = list_script_graphs(net)
    if isinstance(getattr(net, "program", None), torch.fx.GraphModule):
        graphs.append(str(net.get_submodule("program").code).replace("quantized.", "quantized::"))
    return is_quantized or any(_CPU_OPERATOR.search(graph) for graph in graphs)


def get_constant_device(net: nn.Module) -> torch.device | None:
    """Return the device of the tensors in a TorchScript graph, as after `jit.freeze`, if any."""
    graph = getattr(net, "inlined_graph", None) if isinstance(net, jit.ScriptModule) else None
    constants = graph.findAllNodes("prim::Constant") if graph else []
    # Tracing stores Python scalars as 0-dimensional tensors, which work with any device.
    values = (node.output().toIValue() for node in constants if _is_tensor_node(node))
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return next((tensor.device for tensor in tensors if tensor.ndim), None)


def reload_script(script: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy of a TorchScript module with all tensors on `device`, constants included."""
    from torch.jit._serialization import load, save  # torch has no public equivalents

    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        save(script, buffer)
        buffer.seek(0)
        return load(buffer, map_location=device)


def _is_tensor_node(node: torch.Node) -> bool:
    return isinstance(node.output().type(), torch.TensorType)
