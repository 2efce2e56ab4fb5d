"""Attribute an exception to the user's model or to the engine."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparsegan.engine.fast_paths.operations import call_model_code
from sparsegan.engine.runtime.eager_execution import KeepActivationsMode
from sparsegan.models.errors import is_raised_by_wrapper
from sparsegan.utils.errors import ModelError, UserError, format_exception_summary, is_out_of_memory

_ENGINE_DIRECTORY = Path(__file__).parents[1]


def _is_raised_by_model(error: Exception) -> bool:
    """Return whether the innermost engine frame of the traceback is `call_model_code`."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    # This mode forwards the engine's operations too, so its frame does not identify the caller.
    codes = [code for code in codes if code is not KeepActivationsMode.__torch_function__.__code__]
    engine_codes = [x for x in codes if Path(x.co_filename).is_relative_to(_ENGINE_DIRECTORY)]
    return engine_codes[-1] is call_model_code.__code__ and not is_raised_by_wrapper(error)


@contextmanager
def convert_model_errors() -> Iterator[None]:
    """Re-raise the model's exceptions as `ModelError`. Engine and memory errors pass unchanged."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if is_out_of_memory(error) or not _is_raised_by_model(error):
            raise
        raise ModelError(f"The model raised {format_exception_summary(error)}.") from error


def format_error_cause(error: Exception) -> str:
    """Return the type, message and source line of `error`, or of the exception that it wraps."""
    cause = error.__cause__ if isinstance(error, ModelError) else None
    return format_exception_summary(cause or error)
