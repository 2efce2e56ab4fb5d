"""Capture a pass as two CUDA graphs, forward and backward, so that any loss can run between them.

Other devices get an emulation with the same static buffers, which runs the model at each replay.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from sparsegan.engine.runtime.model_pass import ModelPass, Pullback
from sparsegan.engine.runtime.report import get_active_report


class GraphPool:
    """Captured passes that share device memory, so a pass must end before the next begins.

    Attributes:
        passes: By key, a checked capture, or the cause for which the key runs eagerly.
        call_counts: By key, the calls so far.
        is_disabled: Set when the device has run out of memory.
    """

    def __init__(self) -> None:
        self.passes: dict[Hashable, CapturedPass | str] = {}
        self.call_counts: Counter[Hashable] = Counter()
        self.is_disabled = False
        self._cuda_resources: tuple[Any, torch.cuda.Stream] | None = None
        self._cuda_graphs: list[torch.cuda.CUDAGraph] = []  # the memory pool ends with the last

    def release_memory(self) -> bool:
        """Free all graphs and capture no more. Returns whether there were any CUDA graphs.

        The garbage collector must not do this: destroying a graph during a capture invalidates it.
        """
        had_graphs = bool(self._cuda_graphs)
        self.passes.clear()
        for graph in self._cuda_graphs:
            graph.reset()
        self._cuda_graphs.clear()
        self.is_disabled = True
        if had_graphs:  # the allocator keeps a graph's pool until it is asked to release it
            torch.cuda.empty_cache()
        return had_graphs

    def capture_function(
        self, function: Callable[[], Tensor], device: torch.device
    ) -> tuple[Tensor, Callable[[], object]]:
        """Return the static output of `function`, and a function that recomputes it in place."""
        if device.type != "cuda":
            output = function().clone()
            return output, lambda: output.copy_(function())
        # `torch.cuda.graph` would also run the garbage collector and empty the allocator's cache.
        with torch.cuda.device(device):
            if self._cuda_resources is None:
                self._cuda_resources = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            (memory_pool, stream), graph = self._cuda_resources, torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._cuda_graphs.append(graph)
                # Other threads, such as the prediction writer's, may use the device meanwhile.
                graph.capture_begin(memory_pool, capture_error_mode="thread_local")
                try:
                    output = function()
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(stream)
        return output, graph.replay


class CapturedPass:
    """A `ModelPass` for inputs in the shape of `images`, which replays `model_pass`."""

    def __init__(self, model_pass: ModelPass, images: Tensor, pool: GraphPool) -> None:
        device, pullbacks = images.device, list[Pullback | None]()
        self._model_pass = model_pass  # keeps the tensors alive that the graphs read
        self._images = static_images = images.clone()

        def run_forward() -> Tensor:
            logits, pullback = model_pass(static_images)
            pullbacks[:] = [pullback]
            return logits

        def run_backward() -> Tensor:
            pullback = pullbacks.pop()  # returns the activations to the pool
            assert pullback
            return pullback(cotangent)

        self._logits, self._replay_forward = pool.capture_function(run_forward, device)
        self._cotangent = cotangent = torch.zeros_like(self._logits)
        self._is_differentiable = pullbacks[0] is not None
        if self._is_differentiable:
            self._gradient, self._replay_backward = pool.capture_function(run_backward, device)

    def __call__(self, images: Tensor) -> tuple[Tensor, Pullback | None]:
        if images.is_cuda:  # an emulated replay calls the model, which counts its inputs
            get_active_report().model_inputs += len(images)
        self._images.copy_(images)
        self._replay_forward()
        return self._logits.clone(), self._compute_gradient if self._is_differentiable else None

    def _compute_gradient(self, cotangent: Tensor) -> Tensor:
        self._cotangent.copy_(cotangent)
        self._replay_backward()
        return self._gradient.clone(memory_format=torch.contiguous_format)
