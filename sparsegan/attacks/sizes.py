"""The perturbation sizes at which robust accuracy is measured, in an attack's unit."""

import math
from collections.abc import Sequence
from typing import Any

from sparsegan.engine import SIZE_NOT_FOUND

ANY_SIZE, NO_SIZE = range(1, SIZE_NOT_FOUND), range(0)
_CANDIDATE_SIZES = (1, 3, 5, *(step * 10**power for power in range(1, 5) for step in (1, 2, 5)))


def get_default_sizes(unit_count: int) -> tuple[int, ...]:
    """Return sizes up to the square root of `unit_count`, which for pixels is the image's side.

    >>> [get_default_sizes(count) for count in (32 * 32, 224 * 224, 32)]
    [(1, 3, 5, 10, 20), (1, 10, 20, 50, 100, 200), (1, 2, 3, 5)]
    """
    sizes = [size for size in _CANDIDATE_SIZES if size <= math.isqrt(unit_count)]
    small_sizes = range(1, min(3, unit_count) + 1) if len(sizes) < 4 else [1]
    return tuple(sorted({*small_sizes, *sizes[-5:]}))


def make_single_size_range(size: int, is_counted_unit: bool = True) -> range:
    """Return the range of only `size`, or an empty one if `size` is not in the counted unit."""
    return range(size, size + 1) if is_counted_unit else NO_SIZE


def serialize_size_range(tested: range) -> list[int | None] | None:
    """Return [minimum, maximum] for summary.json. The maximum is None if there is no limit."""
    return [tested[0], tested[-1] if tested.stop < SIZE_NOT_FOUND else None] if tested else None


def deserialize_size_range(bounds: Any) -> range:
    """Invert `serialize_size_range`.

    >>> deserialize_size_range(serialize_size_range(ANY_SIZE)) == ANY_SIZE
    True
    >>> deserialize_size_range([3, 3]), deserialize_size_range(None)
    (range(3, 4), range(0, 0))
    """
    return range(bounds[0], bounds[1] + 1 if bounds[1] else SIZE_NOT_FOUND) if bounds else NO_SIZE


def select_reported_sizes(requested: Sequence[int], tested: range) -> tuple[int, ...]:
    """Return the requested sizes that were tested, or else the smallest tested size.

    >>> [select_reported_sizes([1, 3, 5], tested) for tested in (ANY_SIZE, range(10, 11))]
    [(1, 3, 5), (10,)]
    """
    return tuple(size for size in requested if size in tested) or tuple(tested[:1])
