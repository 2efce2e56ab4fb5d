"""Read a checkpoint without executing any code that it references.

torch's weights-only loader rejects a file that has any object of an unknown class, such as a
scheduler or a config. Each such class is replaced by a placeholder, and is never imported.
"""

import argparse
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from sparsegan.utils.errors import ModelSetupError, reraise_as_user_error


class ObjectPlaceholder(list[Any]):
    """Replaces an object of an unknown class, and discards its arguments and state."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _create_dict(*_: Any) -> OrderedDict[Any, Any]:
    return OrderedDict()


class _DictPlaceholder:
    """Replaces a subclass of dict, whose entries the loader then fills in."""

    __new__ = staticmethod(_create_dict)  # type: ignore[assignment]


class _ListPlaceholder:
    """Replaces a deque. Older versions of the loader append only to an exact `list`."""

    __new__ = staticmethod(lambda *_: [])  # type: ignore[assignment]


def _decode_numpy_scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0].item()


def _list_safe_globals() -> list[Any]:
    """Return the data-only types that are common among hyperparameters."""
    paths = [
        (path_type, f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")
        for name, path_type in (("PosixPath", PurePosixPath), ("WindowsPath", PureWindowsPath))
    ]
    scalars = [
        (_decode_numpy_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    return [argparse.Namespace, np.dtype, *dtypes, *paths, *scalars]


def _create_placeholder(name: str) -> tuple[Any, str]:
    if name == "collections.deque":
        return _ListPlaceholder, name
    class_name = name.rpartition(".")[2]
    is_dict = class_name.lower().endswith("dict") or class_name == "CfgNode"
    return _DictPlaceholder if is_dict else type(class_name, (ObjectPlaceholder,), {}), name


def read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise ModelSetupError(f"There is no file {path}.")
    hint = "It is corrupt, or is not a checkpoint."
    with reraise_as_user_error(f"Cannot read {path}", hint, ModelSetupError):
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        try:
            with safe_globals(_list_safe_globals()):
                unsafe = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
                with safe_globals([_create_placeholder(name) for name in unsafe]):
                    return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # torch's message recommends unsafe loading
            raise ModelSetupError(
                f"Cannot read {path} without running code: it is corrupt, or contains pickled "
                "code. Save the model's state_dict() with torch.save's defaults."
            ) from error
