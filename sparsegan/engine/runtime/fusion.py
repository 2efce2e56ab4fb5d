"""Compile a pass, including its prepared weights and surrogate gradient, with Inductor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from sparsegan.engine.runtime.eager_execution import set_compiler_stance
from sparsegan.engine.runtime.model_pass import ModelPass, Pullback, create_test_cotangent
from sparsegan.engine.runtime.report import get_active_report
from sparsegan.utils.errors import reraise_as_user_error


class CompiledPass:
    """A `ModelPass` for inputs in the shape of `images`.

    `make_fx` records the ATen operations of `model_pass` below the function modes, so the compiled
    graphs contain the surrogate's backward pass. `logits` is an output of `model_pass`.
    """

    def __init__(self, model_pass: ModelPass, images: Tensor, logits: Tensor) -> None:
        def run_joint_pass(images: Tensor, cotangent: Tensor) -> list[Tensor]:
            logits, pullback = model_pass(images)
            return [logits] if pullback is None else [logits, pullback(cotangent.clone())]

        joint_module = make_fx(run_joint_pass)(images, create_test_cotangent(logits))
        forward_module, backward_module = _split_joint_module(joint_module)
        self._forward = _compile_module(forward_module)
        self._backward = backward_module and _compile_module(backward_module)

    def __call__(self, images: Tensor) -> tuple[Tensor, Pullback | None]:
        get_active_report().model_inputs += len(images)
        logits, *saved_values = self._forward(images.contiguous())
        return logits, partial(self._compute_gradient, saved_values) if self._backward else None

    def _compute_gradient(self, saved_values: list[Tensor], cotangent: Tensor) -> Tensor:
        assert self._backward
        return self._backward(cotangent.contiguous(), *saved_values)


def _split_joint_module(joint: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule | None]:
    """Split at the first use of the cotangent, which is where the pullback begins.

    Returns the modules images -> (logits, *saved) and (cotangent, *saved) -> gradient.
    """
    images, cotangent, *nodes, output = joint.graph.nodes
    logits, *gradients = output.args[0]
    split_index = nodes.index(next(iter(cotangent.users))) if gradients else len(nodes)
    forward_nodes, backward_nodes = nodes[:split_index], nodes[split_index:]
    backward_inputs = {source for node in backward_nodes for source in node.all_input_nodes}
    saved_nodes = [node for node in (images, *forward_nodes) if node in backward_inputs]

    def extract_module(inputs: list[fx.Node], body: list[fx.Node], result: Any) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(fx.node.map_arg(result, copies.__getitem__))
        return fx.GraphModule(joint, graph)

    forward = extract_module([images], forward_nodes, (logits, *saved_nodes))
    if not gradients:
        return forward, None
    return forward, extract_module([cotangent, *saved_nodes], backward_nodes, gradients[0])


def _compile_module(module: fx.GraphModule) -> Callable[..., Any]:
    compiled_module = torch.compile(module, dynamic=False, fullgraph=True)

    def run_module(*inputs: Tensor) -> Any:
        with (
            reraise_as_user_error("torch.compile fails on this model", "Set compile=False."),
            set_compiler_stance("default"),
            torch.no_grad(),
        ):
            return compiled_module(*inputs)

    return run_module
