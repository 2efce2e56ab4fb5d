"""Context managers for the global flags of `torch.backends`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch

backends: Any = torch.backends
_IS_BENCHMARK_REQUESTED = ContextVar("is_benchmark_requested", default=False)


@contextmanager
def use_deterministic_cudnn(benchmark: bool = False) -> Iterator[None]:
    """Restrict cuDNN to deterministic algorithms, so that a resumed run finds the same pixels.

    Args:
        benchmark: If true, cuDNN selects its fastest algorithms instead, also in nested calls.
    """
    cudnn, benchmark = backends.cudnn, benchmark or _IS_BENCHMARK_REQUESTED.get()
    previous, token = (cudnn.deterministic, cudnn.benchmark), _IS_BENCHMARK_REQUESTED.set(benchmark)
    cudnn.deterministic, cudnn.benchmark = not benchmark, benchmark
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = previous
        _IS_BENCHMARK_REQUESTED.reset(token)


def _restore_precision(backend: Any, precision: str) -> None:
    """Make `backend` inherit from its parent, unless the result would differ from `precision`."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Set `fp32_precision` and the legacy TF32 flags, which raise on read if the two differ."""
    targets = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    with ExitStack() as stack:
        # Writing back a value that was inherited would detach the backend from its parent.
        # Only torch's own snapshot can restore cuDNN's default, which is inherited TF32.
        if hasattr(backends, "_get_fp32_precision_state"):
            stack.callback(backends._set_fp32_precision_state, backends._get_fp32_precision_state())
        else:
            for backend in targets:
                stack.callback(_restore_precision, backend, backend.fp32_precision)
        with suppress(RuntimeError):  # the caller's flags are inconsistent
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend in targets:
            backend.fp32_precision = "ieee"
        yield
