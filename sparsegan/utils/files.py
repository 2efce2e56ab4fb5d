"""Package resources, text and JSON files, and atomic writes."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparsegan.utils.errors import PACKAGE_DIRECTORY, ConfigError, reraise_as_user_error

# configs/ and checkpoints/ are inside the package in a wheel, and next to it in a checkout.
_IS_WHEEL = (PACKAGE_DIRECTORY / "configs").is_dir()
RESOURCE_DIRECTORY = PACKAGE_DIRECTORY if _IS_WHEEL else PACKAGE_DIRECTORY.parent
MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ConfigError(f"{path} has {size:,} bytes, which exceeds the limit of 256 MiB.")
    with reraise_as_user_error(f"Cannot read {path}", "Save it as UTF-8."):
        return path.read_text(encoding="utf-8-sig")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    with reraise_as_user_error(f"Cannot read {path}"):
        return json.loads(read_text(path))
