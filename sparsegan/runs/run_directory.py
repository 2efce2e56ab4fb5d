"""Create and lock a run directory, and read its manifest."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sparsegan.runs.migrations import upgrade_manifest
from sparsegan.runs.schema import Manifest
from sparsegan.utils.errors import RunDirectoryError
from sparsegan.utils.files import read_json, write_json

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
CONFIG_FILE = "config.yaml"
SUMMARY_FILE = "summary.json"  # written last, so it marks a finished run
LOCK_FILE = ".lock"


def generate_run_path(name: str) -> Path:
    return Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}-{name.lower()}-{secrets.token_hex(2)}"


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest of a run of any kind, upgraded to the current format."""
    if not (directory / MANIFEST_FILE).is_file():
        raise RunDirectoryError(f"{directory} is not a sparsegan run: it has no {MANIFEST_FILE}.")
    manifest = read_json(directory / MANIFEST_FILE)
    if (version := manifest["format_version"]) > FORMAT_VERSION:
        raise RunDirectoryError(f"{directory} needs a newer sparsegan: it has format {version}.")
    return upgrade_manifest(manifest)


def validate_output_directory(path: Path) -> None:
    """Raise unless `path` is absent, an empty directory, or an unfinished run."""
    if path.is_file():
        raise RunDirectoryError(f"{path} is a file. Pass another --out.")
    if (path / MANIFEST_FILE).exists():
        if (path / SUMMARY_FILE).exists():
            raise RunDirectoryError(f"{path} contains a finished run. Pass another --out.")
    elif any(entry.name != LOCK_FILE and not entry.match(".*.tmp") for entry in path.glob("*")):
        raise RunDirectoryError(f"{path} is not empty and is not a run. Pass another --out.")


def list_differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Return `KEY was OLD, now NEW` for each differing leaf of two nested dicts."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            line
            for key in {**old, **new}
            for line in list_differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
        ]
    return [] if old == new else [f"{name.replace('init_args.', '')} was {old}, now {new}"]


@contextmanager
def lock_run_directory(
    run_directory: Path,
    identity: Mapping[str, Any],
    metadata: Mapping[str, Any],
    min_format_version: int = 1,
) -> Iterator[Manifest]:
    """Lock `run_directory` and yield its manifest. A new run stores `identity` and `metadata`.

    An unfinished run resumes only with an equal `identity` and at least `min_format_version`.
    """
    validate_output_directory(run_directory)
    run_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run_directory / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise RunDirectoryError(f"Another run is writing to {run_directory}.") from None
    with lock:
        validate_output_directory(run_directory)
        if not (run_directory / MANIFEST_FILE).exists():
            header = {"format_version": FORMAT_VERSION, "id": secrets.token_hex(6)}
            write_json(run_directory / MANIFEST_FILE, {**header, "identity": identity, **metadata})
        manifest = read_manifest(run_directory)
        if (version := manifest["format_version"]) < min_format_version:
            raise RunDirectoryError(
                f"Cannot resume {run_directory}: expected format_version >= {min_format_version}, "
                f"got {version}. Finish it with the release that started it, or pass another --out."
            )
        if differences := list_differences(manifest["identity"], json.loads(json.dumps(identity))):
            raise RunDirectoryError(
                f"{run_directory} was started with other settings: {'; '.join(differences[:8])}. "
                "Pass another --out."
            )
        for temporary_path in run_directory.glob(".*.tmp"):
            temporary_path.unlink()
        yield manifest
