"""A finished attack run, read from its directory."""

import os
import shlex
from collections.abc import Iterator
from functools import cached_property
from glob import glob
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq
import yaml

from sparsegan.config import Task
from sparsegan.runs import migrations
from sparsegan.runs.run_directory import CONFIG_FILE, SUMMARY_FILE, read_manifest
from sparsegan.runs.schema import MISCLASSIFICATION, AttackIdentity, Manifest, Record
from sparsegan.runs.tables import HISTORY_COLUMNS, read_columns, read_table, to_csv
from sparsegan.utils.errors import RunDirectoryError, reraise_as_user_error
from sparsegan.utils.files import read_json, read_text

RECORDS_FILE, RESULTS_FILE = "records.parquet", "results.csv"
CONTROL_SUFFIX = " (clean against clean)"  # of the detector's name in a control experiment
EXCLUSION_KEY = "training_exclusion"  # in the manifest


def find_orphaned_images(directory: Path, table: pd.DataFrame) -> list[Path]:
    """Return the files that are named like adversarial images, but belong to no record."""
    # `Path.glob` takes seconds for many thousand images.
    names = glob(f"images/*/{'[0-9]' * 6}*.png", root_dir=directory)  # noqa: PTH207
    orphans = {name.replace(os.sep, "/") for name in names} - set(table["file"].dropna().tolist())
    return sorted(directory / name for name in orphans)


def _read_config(path: Path) -> dict[str, Any]:
    with reraise_as_user_error(f"Cannot read {path}", error_type=RunDirectoryError):
        config = yaml.safe_load(read_text(path))
    config = config if isinstance(config, dict) else {}
    attack = config.get("attack")
    # `trainer` is written last, so a file without it is truncated.
    is_valid = {
        **{key: isinstance(config.get(key), str) for key in ("model", "data")},
        **{key: isinstance(config.get(key), dict) for key in ("wandb", "trainer")},
        "attack": isinstance(attack, dict) and isinstance(attack.get("init_args"), dict),
    }
    if invalid_keys := ", ".join(key for key in is_valid if not is_valid[key]):
        raise RunDirectoryError(f"Cannot read {path}: missing or invalid keys: {invalid_keys}.")
    return config


class Run:
    """A finished attack run of any format version, upgraded to the current one.

    Args:
        directory: The run's output directory.
        summary: Replaces summary.json, for a job that has not written that file yet.
    """

    def __init__(self, directory: str | Path, summary: dict[str, Any] | None = None) -> None:
        self.directory = Path(directory)
        self.manifest: Manifest[AttackIdentity] = read_manifest(self.directory)
        if "attack" not in self.manifest["identity"]:
            raise RunDirectoryError(f"{directory} is not an attack run.")
        summary_path = self.directory / SUMMARY_FILE
        if not summary and not summary_path.exists():
            option = f"--out {shlex.quote(str(directory))}"
            raise RunDirectoryError(f"{directory} is unfinished. Rerun its command with {option}.")
        self.version = self.manifest["format_version"]
        with reraise_as_user_error(f"Cannot read {summary_path}", error_type=RunDirectoryError):
            summary = summary or read_json(summary_path)
            self.summary = migrations.upgrade_summary(summary, self.version)
        config = _read_config(self.directory / CONFIG_FILE)
        self.config = migrations.upgrade_config(config, self.version)
        self.has_sizes = "tested_sizes" in self.summary
        attack_options = self.manifest["identity"]["attack"]
        self.eps: int = attack_options["eps"]
        self.unit: str = attack_options["unit"]
        self.is_imperceptible = bool(attack_options.get("hidden"))  # a map sets the amplitudes
        self.class_names = self.manifest["class_names"]
        self.task = Task(self.manifest["task"])
        self.criterion = self.manifest["identity"]["criterion"]  # its `name` and options
        self.is_classification = self.criterion["name"] == MISCLASSIFICATION
        self.training_exclusion = self.manifest.get("training_exclusion")

    @property
    def distortion(self) -> str | None:
        """The spec of the attack's distortion map, if it had one."""
        return self.config["attack"]["init_args"].get("distortion")

    @cached_property
    def results(self) -> pd.DataFrame:
        """One row per image, with the columns of results.csv."""
        return migrations.upgrade_table(read_table(self.directory / RECORDS_FILE), self.version)

    @property
    def tested_sizes(self) -> range:
        """The perturbation sizes at which the attack measures robustness."""
        return migrations.get_tested_sizes(self.summary, self.config["attack"]["init_args"])

    @property
    def reported_sizes(self) -> tuple[int, ...]:
        """The perturbation sizes at which the run reports robust accuracy."""
        return migrations.get_reported_sizes(self.summary, self.tested_sizes)

    @property
    def strongest_detection(self) -> dict[str, Any] | None:
        """The result of `detect` with the highest accuracy, excluding control experiments."""
        results = self.read_analysis_results("detect")
        detections = (x for x in results if not x["detector"].endswith(CONTROL_SUFFIX))
        return max(detections, key=lambda result: result["accuracy"], default=None)

    def list_passes_to_size(self, size: int) -> list[int]:
        """Return, for each image fooled within `size`, the pass count at which that first held."""
        pass_counts = []
        for row in read_columns(self.directory / RECORDS_FILE, HISTORY_COLUMNS).to_pylist():
            history = zip(row["improved_at"] or (), row["improved_to"] or (), strict=True)
            pass_counts += [count for count, best_size in history if best_size <= size][:1]
        return pass_counts

    def format_csv(self) -> str:
        """Return the contents of results.csv that follow from the records."""
        return to_csv(read_table(self.directory / RECORDS_FILE))

    def iter_records(self, indices: set[int] | None = None) -> Iterator[Record]:
        """Yield all records, or those at `indices`, with one row group in memory at a time."""
        with pq.ParquetFile(self.directory / RECORDS_FILE) as file:
            for group_index in range(file.num_row_groups):
                table = file.read_row_group(group_index, use_threads=False)
                if indices is not None:
                    table = table.filter([i in indices for i in table["index"].to_pylist()])
                yield from (migrations.upgrade_record(x, self.version) for x in table.to_pylist())

    def get_class_name(self, label: int) -> str:
        """Return a class's name, without the synonyms that ImageNet lists."""
        return self.class_names[label].partition(",")[0]

    def read_analysis_results(self, command: str) -> list[dict[str, Any]]:
        """Return the results that `command`, "transfer" or "detect", has stored in the run."""
        return [read_json(path) for path in sorted((self.directory / command).glob("*.json"))]
