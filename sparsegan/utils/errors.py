"""Exceptions for invalid user input, and the formatting of exceptions from user code."""

import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from types import ModuleType

PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_DIRECTORIES = (str(PACKAGE_DIRECTORY), *map(sysconfig.get_path, ("stdlib", "purelib")))
# Only CUDA's allocator has an exception class for this. MPS, cuBLAS and the CPU raise a plain
# RuntimeError, and cuDNN 9 finds no engine if no workspace fits.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "OutOfMemoryError|out of memory|ALLOC(ATION)?_FAILED|can't allocate memory"
    "|unable to find an engine"
)


class UserError(ValueError):
    """Invalid input or settings. The commands print its message without a traceback."""


class ConfigError(UserError):
    """An option or argument has an invalid value."""


class DataError(UserError):
    """The images, labels or masks cannot be used."""


class ModelSetupError(UserError):
    """The model or its weights cannot be loaded, or its outputs cannot be used."""


class RunDirectoryError(UserError):
    """A run directory is missing, corrupt, locked, or incompatible with the request."""


class ModelError(UserError):
    """The user's model raised an exception, which is the `__cause__` of this one."""


class ServerError(UserError):
    """The server of a model is unreachable, rejects a request, or violates the protocol."""


class QueryLimitError(UserError):
    """The next request to a served model would exceed `max_queries`."""


class AmbiguousInputError(UserError):
    """The input is ambiguous until `option` is set to one of `choices`."""

    def __init__(self, message: str, option: str = "", choices: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.option, self.choices = option, choices


def format_exception_message(error: BaseException) -> str:
    """Return the message of `error` on one line, truncated and without terminal escapes."""
    text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b", "", str(error))
    # TorchScript puts the cause after its own traceback.
    text = text.strip().splitlines()[-1] if "Traceback of TorchScript" in text else text
    return " ".join(text.split())[:300].rstrip(".")


@cache
def is_library_file(file: str) -> bool:
    """Return whether `file` belongs to sparsegan, the standard library or an installed package."""
    path = Path(file)
    if file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))


def _is_user_file(file: Path) -> bool:
    return file.is_file() and not is_library_file(str(file))


def _list_frames(error: BaseException) -> list[tuple[Path, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(Path(frame.f_code.co_filename), line) for frame, line in frames]


def is_raised_by_user_code(error: BaseException) -> bool:
    """Return whether the traceback has a user's frame after sparsegan's innermost frame."""
    files = (file for file, _ in reversed(_list_frames(error)))
    inner_files = takewhile(lambda file: not file.is_relative_to(PACKAGE_DIRECTORY), files)
    return any(map(_is_user_file, inner_files))


def format_exception_summary(error: BaseException) -> str:
    """Return the type and message of `error`, and the user's innermost line in its traceback."""
    locations = [f", at {x.name}:{line}" for x, line in _list_frames(error) if _is_user_file(x)]
    return f"{type(error).__name__}: {format_exception_message(error)}{''.join(locations[-1:])}"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or one of its causes, is a failure to allocate memory."""
    if isinstance(error, RuntimeError) and _OUT_OF_MEMORY_PATTERN.search(f"{type(error)} {error}"):
        return True
    return error is not None and is_out_of_memory(error.__cause__)


@contextmanager
def reraise_as_user_error(
    description: str, hint: str = "", error_type: type[UserError] = UserError
) -> Iterator[None]:
    """Convert any exception from a user's file, code or download into a short `error_type`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        message = f"{description} ({format_exception_summary(error)}). {hint}"
        raise error_type(message.strip()) from error


def import_optional_dependency(module: str, extra: str) -> ModuleType:
    """Import a module that the package's optional dependency group `extra` installs."""
    with reraise_as_user_error(f"This needs the `{extra}` extra", f"Run: pip install {module}"):
        return import_module(module)
