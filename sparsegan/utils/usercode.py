"""Load an object from a user's `file.py:name` or `package.module:name`."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from sparsegan.utils.errors import ConfigError, reraise_as_user_error

_import_directories: set[Path] = set()


def _prepend_import_directory(directory: Path) -> None:
    """Put `directory` first in `sys.path`, and unload the user's modules that it shadows."""
    names = {path.stem for path in directory.iterdir() if path.suffix in ("", ".py")}
    for module_name, module in list(sys.modules.items()):
        package = module_name.partition(".")[0]
        if package in names and package != "sparsegan" and getattr(module, "__file__", None):
            others = _import_directories - {directory}
            roots = [other / name for other in others for name in (package, f"{package}.py")]
            if any(map(Path(str(module.__file__)).is_relative_to, roots)):
                del sys.modules[module_name]
    _import_directories.add(directory)
    sys.path[:] = [str(directory), *(entry for entry in sys.path if entry != str(directory))]


def import_object(spec: str) -> Any:
    location, _, name = spec.rpartition(":")
    if not (location and name):
        raise ConfigError(f"Expected file.py:name or package.module:name, got {spec!r}.")
    path, is_file = Path(location), location.endswith(".py")
    if is_file and not path.is_file():
        raise ConfigError(f"There is no file {location}.")
    # As under `python file.py`, the user's code can import modules from its own directory.
    _prepend_import_directory(path.resolve().parent if is_file else Path.cwd())
    with reraise_as_user_error(f"Cannot import {location}"):
        if is_file:
            module_spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", location)
            assert module_spec
            module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
            # Cached bytecode would miss an edit that keeps the file's size and mtime in seconds.
            exec(compile(path.read_bytes(), module_spec.origin or location, "exec"), vars(module))
        else:
            module = importlib.import_module(location)
    if not hasattr(module, name):
        raise ConfigError(f"{location} defines no {name!r}.")
    return getattr(module, name)
