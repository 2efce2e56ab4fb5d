"""The batch sizes of model calls."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_STATIC_SIZE_DIVISORS = (256, 64, 16, 8, 4, 2, 1)  # of the chunk size


@dataclass
class Batching:
    """Splits images into model calls, and pads those to a few sizes if `static_shapes` is set.

    Attributes:
        chunk_size: The most images in a call.
        incremental_chunk_size: The most images in a call that shares activations between them.
        static_shapes: cuDNN plans every convolution for each new size, and a CUDA graph has one.
        granularity: Calls are split at multiples of this size.
    """

    chunk_size: int
    incremental_chunk_size: int
    static_shapes: bool
    granularity: int

    @classmethod
    def for_device(
        cls, device: torch.device, pixel_count: int, chunk_size: int | None, static_shapes: bool
    ) -> Self:
        """Return the batching of images with `pixel_count` pixels. None is the default size."""
        is_cpu = device.type == "cpu"
        if is_cpu:  # fastest while the activations of a call stay in the cache
            default_size = min(max(2**19 // pixel_count, 2), 128)
        else:
            default_size = round_down_to_power_of_two(2**24 // max(pixel_count, 2**12))
        # oneDNN compiles kernels for each size, and many sizes overflow its cache. With AVX2 that
        # costs less than a second call for the remainder.
        compiles_slowly = is_cpu and torch.backends.cpu.get_cpu_capability() != "AVX2"
        is_granular = compiles_slowly and not static_shapes and (chunk_size or default_size) >= 32
        return cls(
            chunk_size or default_size,
            chunk_size or min(4 * default_size, 64),
            static_shapes,
            8 if is_granular else 1,
        )

    def get_call_size(self, remaining_count: int) -> int:
        """Return how many of `remaining_count` images go into the next call."""
        size = min(self.chunk_size, remaining_count)
        return size - size % self.granularity or size

    def get_padded_size(self, image_count: int) -> int:
        """Return the size of a call on `image_count` images.

        >>> [Batching(256, 64, True, 1).get_padded_size(n) for n in (1, 3, 5, 100, 200)]
        [1, 4, 16, 128, 256]
        """
        if not self.static_shapes:
            return image_count
        sizes = (self.chunk_size // divisor for divisor in _STATIC_SIZE_DIVISORS)
        return next((size for size in sizes if size >= image_count), image_count)

    def pad_batch(self, batch: Tensor) -> Tensor:
        """Append detached copies of the first entry, which the model accepts unlike zeros."""
        padding_count = self.get_padded_size(len(batch)) - len(batch)
        if not padding_count:
            return batch
        return torch.cat([batch, batch[:1].detach().expand(padding_count, *batch.shape[1:])])


def round_down_to_power_of_two(value: float) -> int:
    """Return the largest power of two up to `value`, and at least 1."""
    return 1 << (max(int(value), 1).bit_length() - 1)
