"""`sparsegan.grid`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from sparsegan.api.analysis import Verification, detect, transfer, verify
from sparsegan.api.components import build_attack, build_trainer_options, exit_unless_rank_zero
from sparsegan.api.options import PathLike
from sparsegan.api.results import Evaluation, Result, raise_on_failures, to_list
from sparsegan.config import AttackSettings
from sparsegan.config.commands import parse_command
from sparsegan.config.parser import build_settings, find_config, merge_requirements, to_plain_value
from sparsegan.evaluation.gates import list_failures
from sparsegan.evaluation.stored_metrics import evaluate_stored_requirements
from sparsegan.jobs.grid import GridCell, GridJob, prefix_errors
from sparsegan.jobs.grid_file import GridFile, Options, flatten_options, parse_grid, read_grid
from sparsegan.reporting import text
from sparsegan.reporting.dashboard import publish_run
from sparsegan.reporting.grid import GridResults
from sparsegan.reporting.grid_exports import export_grid
from sparsegan.reporting.pages import write_report
from sparsegan.runs.run import Run
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.formatting import format_count
from sparsegan.utils.progress import suppress_lightning_messages

log = logging.getLogger("sparsegan")
_FOLLOW_UP_FUNCTIONS: dict[str, Any] = {"verify": verify, "transfer": transfer, "detect": detect}


class VerificationError(AssertionError):
    """`verify` in a grid's `then` found a mismatch."""


class GridEvaluation(Result):
    """A finished grid.

    Attributes:
        runs: The evaluation of each run, by its path within `directory`.
        table: One row of metrics per run, as in runs.csv.
        tables: The formatted tables, by model and title.
        notes: Their footnotes, and the warnings of the runs.
        directory: The grid directory.
    """

    def __init__(self, cells: list[GridCell], runs: list[Run], directory: Path) -> None:
        results, pairs = GridResults(cells, runs), list(zip(cells, runs, strict=True))
        self.directory = directory
        self.runs = {cell.name: Evaluation(run) for cell, run in pairs}
        self.table = pd.DataFrame(results.list_run_metrics())
        tables = results.build_tables()
        self.tables: dict[str, text.Table] = {
            f"{model}: {table.title}": model_table
            for table in tables
            for model, model_table in table.split_by_model().items()
        }
        footnotes = dict.fromkeys(footnote for table in tables for footnote in table.footnotes)
        self.notes = [*footnotes, *results.list_notes()]
        self._failures = [
            f"{cell.name}: {failure}"
            for cell, run in pairs
            for failure in list_failures(evaluate_stored_requirements(run, cell.settings.require))
        ]

    @property
    def verdict(self) -> str:
        return f"{format_count(len(self.runs), 'runs')}. See {self.directory / 'grid.html'}."

    @property
    def failures(self) -> list[str]:
        return self._failures

    def _repr_html_(self) -> str:
        return self._render_html(self.tables, self.directory / "accuracy.png", self.notes)


def grid(
    config: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    redo_stale: bool = False,
    distributed: bool = False,
    use_wandb: bool = False,
) -> GridEvaluation:
    """Run models x attacks x seeds, and export tables and plots. Finished runs are reused.

    Args:
        config: A YAML file, or its contents: `models`, `attacks`, and optionally `seeds`, `then`
            and options of `evaluate` for all runs.
        out: The grid directory. The default is the environment variable SPARSEGAN_OUT.
        overrides: Options that override `config` in all runs, such as
            `{"limit": 1000, "attack.eps": 16, "trainer.devices": 4}`.
        redo_stale: Repeat the runs whose settings, weights, code or images have changed. The old
            runs are moved to `out`/.stale, and never deleted.
        distributed: As in `evaluate`.
        use_wandb: Log to W&B even if no `wandb` option is set.

    Returns:
        The evaluation of each run, and the tables.

    Raises:
        UserError: If runs are stale and `redo_stale` is false. The message lists all of them.
        AssertionError: If a run fails a condition in `require`, or `verify` in `then`.
    """
    if not (out := out or os.environ.get("SPARSEGAN_OUT")):
        raise ConfigError("grid expects an output directory. Set --out.")
    if isinstance(config, str | Path):
        grid_file = read_grid(find_config(config))
    else:
        grid_file = parse_grid(to_plain_value(config))
    for command in grid_file.then:
        with prefix_errors("then"):
            _parse_follow_up(command, "RUN")
    cells = build_cells(grid_file, overrides, distributed=distributed, use_wandb=use_wandb)
    job = GridJob(Path(out), cells, write_report, publish_run, redo_stale)
    with suppress_lightning_messages():
        runs = exit_unless_rank_zero(job.run())
    export_grid(GridResults(cells, runs), job.directory)
    if grid_file.then:
        job.run_follow_ups(runs, grid_file.then, _run_follow_up)
        export_grid(GridResults(cells, runs), job.directory)
    return raise_on_failures(GridEvaluation(cells, runs, job.directory))


def _parse_follow_up(command: list[str], run_directory: PathLike) -> dict[str, Any]:
    if not command or command[0] not in _FOLLOW_UP_FUNCTIONS:
        expected = ", ".join(_FOLLOW_UP_FUNCTIONS)
        raise ConfigError(f"expected one of {expected}, got {' '.join(command)!r}.")
    return parse_command(command[0], [str(run_directory), *command[1:]])


def _run_follow_up(command: list[str], run: Run) -> None:
    result = _FOLLOW_UP_FUNCTIONS[command[0]](**_parse_follow_up(command, run.directory))
    if isinstance(result, Verification) and result.mismatches:
        raise VerificationError(f"{run.directory}: {result.verdict} First: {result.mismatches[0]}")
    log.info("%s: %s: %s", run.directory, " ".join(command), result.verdict)


def _select_group(options: Options, group: str) -> Options:
    """Return the options `group.X` under the names X."""
    prefix = f"{group}."
    return {key.removeprefix(prefix): x for key, x in options.items() if key.startswith(prefix)}


def build_cells(
    grid_file: GridFile,
    overrides: Mapping[str, Any] | None = None,
    *,
    distributed: bool = False,
    use_wandb: bool = False,
) -> list[GridCell]:
    """Validate the options of all models and attacks, so that an error precedes any work."""
    overrides = flatten_options(to_plain_value(overrides or {}))
    if reserved := sorted(overrides.keys() & {"model", "attack", "config"}):
        raise ConfigError(f"grid does not accept --{reserved[0]}. Set it in the grid's config.")
    shared, attacks = grid_file.shared, {}
    trainer, stored_trainer = build_trainer_options(
        _select_group(shared | overrides, "trainer"), distributed
    )
    for name, variants in grid_file.attacks.items():
        with prefix_errors(name):
            attacks[name] = [
                build_attack(
                    {
                        "class_path": options["attack"],
                        "init_args": _select_group(shared | options | overrides, "attack"),
                    }
                )
                for options in variants
            ]
    cells = []
    for model_name, model_options in grid_file.models.items():
        merged = shared | model_options | overrides
        options = {k: v for k, v in merged.items() if not k.startswith(("attack.", "trainer."))}
        options["require"] = merge_requirements(
            [
                shared.get("require"),
                model_options.get("require"),
                *to_list(overrides.get("require")),
            ]
        )
        if not use_wandb and not _select_group(options, "wandb"):
            options["wandb.mode"] = "disabled"
        with prefix_errors(model_name):
            settings = build_settings(AttackSettings, options)
        cells += [
            GridCell(model_name, attack_name, seed, settings, attack, trainer, stored_trainer)
            for attack_name, variants in attacks.items()
            if attack_name not in grid_file.excluded_attacks[model_name]
            for attack in variants
            for seed in grid_file.seeds
        ]
    return cells
