"""Distinguish the exceptions of the user's model from those of our wrappers around it."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MODELS_DIRECTORY = Path(__file__).parent
_WRAPPER_DIRECTORIES = _MODELS_DIRECTORY, _MODELS_DIRECTORY.with_name("data")


def call_wrapped_model(model: Callable[..., Any], /, *args: Any) -> Any:
    """Call the user's model. In a traceback, this frame is the boundary to their code."""
    return model(*args)


def is_raised_by_wrapper(error: BaseException) -> bool:
    """Return whether the innermost frame in `models/` or `data/` is other than a model call."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    for code in reversed(codes):
        path = Path(code.co_filename)
        # The networks in cifar.py are models, not wrappers.
        if any(map(path.is_relative_to, _WRAPPER_DIRECTORIES)) and path.name != "cifar.py":
            return code is not call_wrapped_model.__code__
    return False
