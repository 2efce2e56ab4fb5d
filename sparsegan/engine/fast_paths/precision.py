"""Which reduced-precision kernels a device has."""

from functools import cache
from typing import Literal

import torch

from sparsegan.engine.fast_paths.trace import Trace

Precision = Literal["auto", "float32", "bfloat16"]
# Per image. Below this count, the casts to bfloat16 cost more than they save.
_MIN_BFLOAT16_MULTIPLICATIONS = 2e6


@cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes bfloat16 natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    # ONEDNN_MAX_CPU_ISA may restrict oneDNN to an older instruction set than the processor's.
    return is_native and getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", bool)()


def should_use_bfloat16(precision: Precision, trace: Trace) -> bool:
    """Return whether the search should try bfloat16 on the traced float32 model."""
    is_large = trace.multiplication_count >= _MIN_BFLOAT16_MULTIPLICATIONS
    is_faster = is_large and has_fast_bfloat16(trace.images.device)
    is_requested = precision == "bfloat16" or (precision == "auto" and is_faster)
    return is_requested and trace.images.dtype == torch.float32
