"""Determine in which mode a model's parameters receive gradients."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparsegan.models.modes import find_mode_overrides, set_trainable_evaluation_mode
from sparsegan.utils.errors import ModelError


def list_unreached_parameters(model: nn.Module, logits: Tensor) -> list[str]:
    """Return the names of the trainable parameters that are not in the graph of `logits`."""
    visited, stack = set(), [logits.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in visited:
            visited.add(node)
            stack += [parent for parent, _ in node.next_functions]
    reached_ids = {id(getattr(node, "variable", None)) for node in visited}
    parameters = model.named_parameters()
    return [name for name, x in parameters if x.requires_grad and id(x) not in reached_ids]


def should_call_eval(model: nn.Module, compute_logits: Callable[[], Tensor]) -> bool:
    """Return False if `eval()` disconnects parameters from the logits without changing the logits.

    That is the case for adapters that `eval()` merges into a frozen layer. `compute_logits` must
    raise the model's exceptions as `ModelError`.
    """
    if not find_mode_overrides(model):
        return True
    with set_trainable_evaluation_mode(model, call_eval=True):
        expected = compute_logits()
    if not (unreached_names := list_unreached_parameters(model, expected)):
        return True
    try:
        with set_trainable_evaluation_mode(model, call_eval=False):
            actual = compute_logits()
    except ModelError:  # forward depends on state that eval() creates
        return True
    tolerance = 0.02 * expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    is_equivalent = torch.allclose(actual, expected, atol=tolerance, equal_nan=True)
    return not is_equivalent or len(list_unreached_parameters(model, actual)) >= len(
        unreached_names
    )
