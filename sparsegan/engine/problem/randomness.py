"""Per-image random numbers that do not depend on the batch, the process or the device."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_MAX_HASHED_VALUES = 2**22  # per operation, to bound the memory of the int64 intermediate


def _mix_bits(x: Tensor) -> Tensor:
    """Apply SplitMix64's finalizer (Steele, Lea and Flood, 2014) to wrapping signed integers."""
    x = (x ^ ((x >> 30) & (2**34 - 1))) * -0x40A7B892E31B1A47
    x = (x ^ ((x >> 27) & (2**37 - 1))) * -0x6B2FB644ECCEEE15
    return x ^ ((x >> 31) & (2**33 - 1))


class RandomStreams:
    """One counter-based stream per image, keyed by the image's content and `seed`."""

    def __init__(self, images: Tensor, seed: int) -> None:
        values = images.flatten(1)
        position_hashes = _mix_bits(torch.arange(1, values.shape[1] + 1, device=images.device))
        chunks = values.split(max(_MAX_HASHED_VALUES // values.shape[1], 1))
        content_hashes = torch.cat([(chunk.long() * position_hashes).sum(1) for chunk in chunks])
        self.keys = _mix_bits(content_hashes + seed)

    def draw_uniform(self, indices: Tensor, *shape: int) -> Tensor:
        """Return numbers in (0, 1) of shape (len(indices), *shape). `indices` must be distinct."""
        keys = self.keys[indices] = _mix_bits(self.keys[indices] + 1)
        counters = torch.arange(2, math.prod(shape) + 2, device=indices.device)
        bits = _mix_bits(keys[:, None] + counters)
        return (((bits & (2**23 - 1)) + 0.5) / 2**23).view((len(indices), *shape))

    def draw_normal(self, indices: Tensor, *shape: int) -> Tensor:
        """Like `draw_uniform`, from the standard normal distribution."""
        return (2 * self.draw_uniform(indices, *shape) - 1).erfinv() * math.sqrt(2)


@contextmanager
def seed_global_generators(*keys: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore their states on exit."""
    python_state, numpy_state, seed = random.getstate(), np.random.get_state(), hash(keys) % 2**32
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
