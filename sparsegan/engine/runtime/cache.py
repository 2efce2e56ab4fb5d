"""Keep prepared weights, compiled passes and CUDA graphs from one batch to the next."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from sparsegan.engine.fast_paths.operations import Model
from sparsegan.engine.runtime.graphs import GraphPool
from sparsegan.engine.runtime.model_state import compute_weights_checksum, snapshot_attributes
from sparsegan.models.modes import find_mode_overrides


class RuntimeCache:
    """Memoizes values that depend only on the model and the image shape.

    A batch therefore has the same result whether the cache is warm or empty.

    Attributes:
        graph_pool: The captured graphs of the current model state.
        max_chunk_size: The chunk size after running out of memory, or None.
    """

    def __init__(self) -> None:
        self._fingerprint: Hashable = None
        self._model: Model | None = None
        self._entries: dict[Hashable, Any] = {}
        self.graph_pool = GraphPool()
        self.max_chunk_size: int | None = None

    def clear_entries(self) -> None:
        """Discard all entries, and free the device memory of the graphs."""
        self.graph_pool.release_memory()
        self._entries, self.graph_pool, self.max_chunk_size = {}, GraphPool(), None

    def bind_model(self, model: Model, shape: torch.Size) -> None:
        """Discard all entries if the model, its state or `shape` differs from the last call's."""
        fingerprint = shape, snapshot_attributes(model), compute_weights_checksum(model)
        # An overridden `eval()` or `train()` runs for each batch, and may free captured tensors.
        if (
            (isinstance(model, torch.nn.Module) and find_mode_overrides(model))
            or model is not self._model
            or fingerprint != self._fingerprint
        ):
            self.clear_entries()
        self._model, self._fingerprint = model, fingerprint

    def get_or_create[Value](self, key: Hashable, create: Callable[[], Value]) -> Value:
        if key not in self._entries:
            self._entries[key] = create()
        return self._entries[key]


_ACTIVE_CACHE: ContextVar[RuntimeCache | None] = ContextVar("runtime_cache", default=None)


@contextmanager
def use_runtime_cache(cache: RuntimeCache | None) -> Iterator[None]:
    """Make the enclosed attack calls share `cache`. With None, each call has its own."""
    token = _ACTIVE_CACHE.set(cache)
    try:
        yield
    finally:
        _ACTIVE_CACHE.reset(token)


def get_shared_cache() -> RuntimeCache | None:
    """Return the cache of the enclosing `use_runtime_cache`."""
    return _ACTIVE_CACHE.get()
