"""The `at` option: perturbation sizes at which robust accuracy is measured."""

from numbers import Integral
from typing import Any

from sparsegan.utils.errors import ConfigError

_SIZE_LIMIT = 2**40  # exclusive; equals engine.SIZE_NOT_FOUND


def parse_sizes(at: Any) -> tuple[int, ...]:
    """Return sorted, unique sizes from an integer, a sequence, or a string such as "1,3,5"."""
    if isinstance(at, str):
        tokens = at.strip("[]() ").replace(",", " ").split()
        sizes = [int(token) if token.isdecimal() else token for token in tokens]
    else:
        sizes = list(at) if hasattr(at, "__iter__") else [at]
    are_valid = all(isinstance(size, Integral) and 1 <= int(size) < _SIZE_LIMIT for size in sizes)
    if not (sizes and are_valid):
        raise ConfigError(f"at: expected integers >= 1, such as [1,3,5], got {at}.")
    return tuple(sorted(set(map(int, sizes))))
