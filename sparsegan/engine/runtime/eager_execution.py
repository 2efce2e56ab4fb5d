"""Run compiled and checkpointed modules as plain modules, so that function modes apply to them."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from sparsegan.engine.fast_paths.operations import Operation


def set_compiler_stance(stance: Literal["default", "force_eager"]) -> AbstractContextManager[Any]:
    """Set torch's compiler stance, unless the compiler is not imported: that takes seconds."""
    return torch.compiler.set_stance(stance) if "torch._dynamo" in sys.modules else nullcontext()


class KeepActivationsMode(TorchFunctionMode):
    """Makes non-reentrant activation checkpoints keep their activations.

    A checkpoint would recompute its layers in the backward pass, outside the modes that substitute
    weights and gradients. It discards activations through saved-tensor hooks, which this mode
    replaces on the calling thread's stack. The checkpoint pops the replacement when it ends.
    """

    found_checkpoint = False

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if hooks and getattr(hooks[0], "__module__", None) == checkpoint.__name__:
            self.found_checkpoint = True
            replacement = saved_tensors_hooks(Tensor.detach, lambda x: x)
            replacement.__exit__()
            replacement.__enter__()
        return func(*args, **(kwargs or {}))


def has_reentrant_checkpoint(output: Tensor) -> bool:
    """Return whether the autograd graph of `output` has a checkpoint with `use_reentrant=True`."""
    pending, visited = [output.grad_fn], set()
    while pending:
        if (node := pending.pop()) and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in visited)
