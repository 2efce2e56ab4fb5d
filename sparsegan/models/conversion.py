"""Models that run outside torch, and whose torch conversion the search uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

_CONVERSION_ONLY: ContextVar[bool] = ContextVar("conversion_only", default=False)


class ConvertedModel(nn.Module):
    """Base class of a model whose reference outputs come from another runtime.

    Attributes:
        converted: The torch conversion, or None if the model could not be converted. While
            `is_conversion_only()` is true, `forward` runs this module and not the other runtime.
    """

    converted: nn.Module | None


def has_conversion(model: object) -> bool:
    """Return whether `model` contains a `ConvertedModel` with a usable conversion."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(isinstance(x, ConvertedModel) and x.converted is not None for x in modules)


def is_conversion_only() -> bool:
    """Return whether the caller is inside `use_conversion_only`."""
    return _CONVERSION_ONLY.get()


@contextmanager
def use_conversion_only() -> Iterator[None]:
    """Make every `ConvertedModel` return the outputs of its conversion, which are approximate."""
    token = _CONVERSION_ONLY.set(True)
    try:
        yield
    finally:
        _CONVERSION_ONLY.reset(token)
