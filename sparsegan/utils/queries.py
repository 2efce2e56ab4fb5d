"""Report the images that are sent to a server, from the model's layer to the engine's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_QUERY_HOOK: ContextVar[Callable[[int], None] | None] = ContextVar("query_hook", default=None)


def record_queries(count: int) -> None:
    if hook := _QUERY_HOOK.get():
        hook(count)


@contextmanager
def register_query_hook(hook: Callable[[int], None]) -> Iterator[None]:
    """Call `hook` with the image count of each request, instead of any enclosing hook."""
    token = _QUERY_HOOK.set(hook)
    try:
        yield
    finally:
        _QUERY_HOOK.reset(token)
