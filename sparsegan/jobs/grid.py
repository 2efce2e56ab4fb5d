"""Run models x attacks x seeds as attack runs in one directory."""

import copy
import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer

from sparsegan.attacks import Attack
from sparsegan.config import AttackSettings
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.evaluation.task_loading import load_task
from sparsegan.jobs.attack import (
    AttackJob,
    compute_run_identity,
    configure_attack,
    describe_behavior,
    resolve_config,
)
from sparsegan.jobs.grid_file import make_directory_name
from sparsegan.jobs.signals import Interrupted, set_stop_signal_handler
from sparsegan.jobs.trainer import launch_ranks, make_trainer
from sparsegan.runs.identity import describe_fingerprint_mismatch
from sparsegan.runs.run import Run
from sparsegan.runs.run_directory import (
    MANIFEST_FILE,
    SUMMARY_FILE,
    list_differences,
    read_manifest,
)
from sparsegan.runs.settings import build_config
from sparsegan.runs.tracking import SafeWandbLogger
from sparsegan.utils.errors import RunDirectoryError, UserError
from sparsegan.utils.files import read_json, write_json

log = logging.getLogger("sparsegan")
_STATE_FILE = "grid.json"
_STALE_DIRECTORY = ".stale"  # `make_directory_name` never returns a dot
_MAX_LISTED_DIFFERENCES = 8


@dataclass
class GridCell:
    """One run of a grid. The cells of a model are consecutive, and share its data."""

    model_name: str
    attack_name: str
    seed: int
    settings: AttackSettings
    attack: Attack
    trainer: dict[str, Any]  # the Trainer's keyword arguments
    stored_trainer: dict[str, Any]  # their form in config.yaml

    def __post_init__(self) -> None:
        if len(self.attack.get_tested_sizes()) <= 1:  # `at` cannot select among sizes
            self.settings = replace(self.settings, at=None)

    @property
    def name(self) -> str:
        """The path of the run, relative to the grid directory."""
        size = getattr(self.attack, "pixels", None)
        run_name = f"pixels-{size}-seed-{self.seed}" if size else f"seed-{self.seed}"
        return "/".join([*map(make_directory_name, (self.model_name, self.attack_name)), run_name])

    def create_seeded_attack(self) -> Attack:
        """`settings.seed`, which selects the images and targets, is the same in all cells."""
        attack = copy.copy(self.attack)
        attack.seed += self.seed
        return attack


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prepend `name` to the message of a UserError, and keep its type."""
    try:
        yield
    except UserError as error:
        error.args = (f"{name}: {error}",)
        raise


@dataclass
class GridJob:
    """Runs the unfinished cells, and checks that the stored runs match their cells.

    Args:
        render: As in AttackJob.
        publish: As in AttackJob.
        redo_stale: Archive and repeat the stored runs that do not match, instead of raising.
    """

    directory: Path
    cells: Sequence[GridCell]
    render: Callable[[Run], None]
    publish: Callable[[Run, SafeWandbLogger], None]
    redo_stale: bool = False

    def run(self) -> list[Run] | None:
        """Return the run of each cell on rank 0, and None on other ranks."""
        self._validate_directory()
        # Read before the ranks first synchronize, so that all ranks see the same state.
        started, finished = map(self._list_cells_with, (MANIFEST_FILE, SUMMARY_FILE))
        stale: dict[str, str] = {}
        for model_name, group in groupby(self.cells, lambda cell: cell.model_name):
            cells = list(group)
            if stale and not any(cell.name in started for cell in cells):
                continue
            with prefix_errors(model_name):
                trainer = make_trainer(cells[0].trainer)
                trainer.accelerator.setup_device(trainer.strategy.root_device)
                task = load_task(cells[0].settings, trainer.strategy.root_device)
            for cell in cells:
                if cell.name in started and (change := self._describe_change(cell, task)):
                    stale[cell.name] = change
            if stale and self.redo_stale:
                self._archive_runs(list(stale), trainer)
                finished, stale = finished - stale.keys(), {}
            for cell in cells:  # after a stale run, the remaining models are only checked
                if not stale and cell.name not in finished:
                    self._run_cell(cell, task, trainer.is_global_zero)
            del task  # keeps one model in memory at a time
        if stale:
            lines = "".join(f"\n  {name}: {change}" for name, change in stale.items())
            raise RunDirectoryError(
                f"{len(stale)} of {len(self.cells)} runs in {self.directory} are stale:{lines}\n"
                "Pass --redo_stale to archive and repeat them, or set another --out."
            )
        if not trainer.is_global_zero:
            return None
        return [Run(self.directory / cell.name) for cell in self.cells]

    def run_follow_ups(
        self, runs: list[Run], commands: list[list[str]], execute: Callable[[list[str], Run], None]
    ) -> None:
        """Execute each command on each run, unless an earlier invocation has completed it."""
        state = read_json(self.directory / _STATE_FILE)
        for run in runs:
            completed = state["then"].setdefault(run.manifest["id"], [])
            for command in commands:
                if command not in completed:
                    execute(command, run)
                    completed.append(command)
                    write_json(self.directory / _STATE_FILE, state)

    def _validate_directory(self) -> None:
        is_empty = all(path.match(".*.tmp") for path in self.directory.glob("*"))
        if self.directory.is_file() or not (is_empty or (self.directory / _STATE_FILE).exists()):
            raise RunDirectoryError(
                f"{self.directory} is neither an empty directory nor a grid. Set another --out."
            )

    def _list_cells_with(self, filename: str) -> set[str]:
        return {
            cell.name for cell in self.cells if (self.directory / cell.name / filename).exists()
        }

    def _describe_change(self, cell: GridCell, task: EvaluationTask) -> str | None:
        """Return how the settings, weights, code or images of the stored run differ from `cell`."""
        with prefix_errors(cell.name):
            manifest = read_manifest(self.directory / cell.name)
            attack, settings = cell.create_seeded_attack(), cell.settings
            config = resolve_config(build_config(settings, attack, {}), settings, task)
            attack = configure_attack(attack, settings, task)
            identity = json.loads(json.dumps(compute_run_identity(config, task, attack)))
            if differences := list_differences(manifest["identity"], identity):
                return "; ".join(differences[:_MAX_LISTED_DIFFERENCES])
            mismatch = describe_fingerprint_mismatch(manifest, describe_behavior(task, attack))
            return f"it was started with {mismatch}" if mismatch else None

    def _archive_runs(self, names: list[str], trainer: Trainer) -> None:
        launch_ranks(trainer)
        trainer.strategy.barrier()  # all ranks have read the manifests
        for name in names if trainer.is_global_zero else ():
            destination = self.directory / _STALE_DIRECTORY / f"{name}-{secrets.token_hex(4)}"
            destination.parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).rename(destination)
            log.info("Moved the stale run %s to %s", name, destination)
        trainer.strategy.barrier()

    def _get_wandb_group(self) -> str:
        """Return the group name, which is stored on first use."""
        path = self.directory / _STATE_FILE
        if not path.exists():
            name = f"{self.directory.resolve().name}-{secrets.token_hex(3)}"
            write_json(path, {"group": name, "then": {}})
        return os.environ.get("WANDB_RUN_GROUP") or read_json(path)["group"]

    def _run_cell(self, cell: GridCell, task: EvaluationTask, is_rank_zero: bool) -> None:
        wandb, group = cell.settings.wandb, None
        if is_rank_zero:
            index = [other.name for other in self.cells].index(cell.name)
            log.info("Run %d of %d: %s", index + 1, len(self.cells), cell.name)
            group = self._get_wandb_group()
        name = f"{wandb.name}/{cell.name}" if wandb.name else cell.name
        wandb = replace(wandb, name=name, group=wandb.group or group)
        settings = replace(cell.settings, out=str(self.directory / cell.name), wandb=wandb)
        attack, signals = cell.create_seeded_attack(), list[int]()

        def publish(run: Run, logger: SafeWandbLogger) -> None:
            # A finished run ignores stop signals, but the grid must not start the next run.
            set_stop_signal_handler(signals.append)
            self.publish(run, logger)

        config = build_config(settings, attack, cell.stored_trainer)
        try:
            with prefix_errors(cell.name):
                AttackJob(
                    settings,
                    attack,
                    config,
                    cell.trainer,
                    render=self.render,
                    publish=publish,
                    task=task,
                ).run()
        except Interrupted as interruption:  # resuming needs the grid directory
            raise Interrupted(interruption.signal_number, self.directory) from None
        if signals:
            raise Interrupted(signals[0], self.directory)
