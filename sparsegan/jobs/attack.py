"""One attack run, from settings to a finished run directory."""

import copy
import logging
import math
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sparsegan import __version__
from sparsegan.attacks import Attack
from sparsegan.config import AttackSettings, parse_sizes
from sparsegan.criteria import Criterion
from sparsegan.data import ImageSet
from sparsegan.data.masks import Masks
from sparsegan.data.names import escape_file_name
from sparsegan.engine.problem.flags import InconclusiveAttackWarning
from sparsegan.engine.problem.search_history import SearchHistory, register_progress_hook
from sparsegan.engine.runtime.report import collect_report
from sparsegan.evaluation.datamodule import AttackDataModule
from sparsegan.evaluation.isolation import IsolatingAttackModule
from sparsegan.evaluation.predictions import annotate_example
from sparsegan.evaluation.preflight import run_preflight
from sparsegan.evaluation.requirements import parse_requirements
from sparsegan.evaluation.run_metrics import compute_run_metrics, get_reported_sizes
from sparsegan.evaluation.summary import collect_warnings
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.evaluation.task_loading import load_task
from sparsegan.evaluation.writer import RunWriter
from sparsegan.jobs.attack_callbacks import LiveMetrics, StopOnSignal
from sparsegan.jobs.batch_size import choose_batch_size
from sparsegan.jobs.execution_log import ExecutionLog
from sparsegan.jobs.job import Job, RunContext, RunPlan
from sparsegan.models.specs import Model
from sparsegan.runs.gallery import save_gallery
from sparsegan.runs.identity import (
    build_attack_identity,
    describe_fingerprint_mismatch,
    fingerprint_model,
    hash_attack_code,
)
from sparsegan.runs.migrations import upgrade_flag_counts
from sparsegan.runs.run import (
    EXCLUSION_KEY,
    RECORDS_FILE,
    RESULTS_FILE,
    Run,
    find_orphaned_images,
)
from sparsegan.runs.run_directory import FORMAT_VERSION, SUMMARY_FILE
from sparsegan.runs.schema import AttackIdentity, Manifest, TrainingExclusion
from sparsegan.runs.shards import ResultShards
from sparsegan.runs.tables import count_flags, read_table, to_csv
from sparsegan.runs.tracking import SafeWandbLogger
from sparsegan.utils.code import hash_code
from sparsegan.utils.errors import ConfigError, RunDirectoryError, UserError
from sparsegan.utils.files import hash_file, write_json, write_text
from sparsegan.utils.formatting import format_sample_size
from sparsegan.utils.progress import ProgressCallback

log = logging.getLogger("sparsegan")
_REPORTED_PACKAGES = ("torch", "pytorch-lightning", "torchmetrics", "timm", "pillow", "wandb")
_INFERRED_OPTIONS = ("mean", "std", "output")


def configure_attack(attack: Attack, settings: AttackSettings, task: EvaluationTask) -> Attack:
    """Return a copy of `attack` with the run's seed, and its reported and required sizes."""
    attack = copy.copy(attack)
    attack.seed += settings.seed
    attack.at = parse_sizes(settings.at) if settings.at else attack.at
    if required_sizes := [
        requirement.size for requirement in parse_requirements(settings.require) if requirement.size
    ]:
        sizes = attack.at or get_reported_sizes(task, attack) or required_sizes
        attack.at = parse_sizes([*sizes, *required_sizes])
    return attack


def resolve_config(
    config: dict[str, Any], settings: AttackSettings, task: EvaluationTask
) -> dict[str, Any]:
    """Return `config` with the options inferred from the model and data, for reproducibility."""
    inferred = {name: getattr(task.settings, name) for name in _INFERRED_OPTIONS}
    return config | {
        name: value for name, value in inferred.items() if value != getattr(settings, name)
    }


def compute_run_identity(
    config: dict[str, Any], task: EvaluationTask, attack: Attack
) -> AttackIdentity:
    digest = task.compute_annotation_digest()
    return build_attack_identity(
        config, attack, task.model, task.images, task.targets, task.masks, task.criterion, digest
    )


def describe_behavior(task: EvaluationTask, attack: Attack) -> dict[str, Any]:
    """Return the manifest entries that `describe_fingerprint_mismatch` compares."""
    fingerprint = fingerprint_model(task.model, task.first_image, task.compute_logits)
    return {
        **fingerprint,
        "attack_code": hash_attack_code(attack),
        "criterion_code": hash_code(type(task.criterion)),
    }


def _describe_exclusion(task: EvaluationTask, selected_images: ImageSet) -> TrainingExclusion:
    """Return the manifest entry of a task that keeps only the unseen images of `selected`."""
    mask_digest = None
    if task.settings.mask:
        with suppress(UserError):  # an excluded image need not have a mask
            mask_digest = Masks(Path(task.settings.mask), selected_images).compute_digest()
    return TrainingExclusion(
        selection_digest=selected_images.compute_digest(),
        selection_mask_digest=mask_digest,
        positions=list(task.images.positions),
    )


class AttackJob(Job[Run]):
    """Runs the preflight, then AttackModule on the shards that the run directory lacks.

    Args:
        render: Writes the report, before the run counts as finished.
        publish: Logs the finished run to W&B.
        model: Replaces `settings.model`.
        dataset: Replaces `settings.data`.
        criterion: If None, `Misclassification`.
        task: The model and data of `settings`, if they are already loaded.
    """

    job_type, progress_title = "attack", "Attacking"
    min_format_version = 2  # the attacks of format 1 used other search algorithms

    def __init__(
        self,
        settings: AttackSettings,
        attack: Attack,
        config: dict[str, Any],
        options: dict[str, Any],
        *,
        render: Callable[[Run], None],
        publish: Callable[[Run, SafeWandbLogger], None],
        model: Model | None = None,
        dataset: Any = None,
        criterion: Criterion | None = None,
        task: EvaluationTask | None = None,
    ) -> None:
        if settings.batch_size is not None and settings.batch_size < 1:
            raise ConfigError(f"batch_size must be >= 1, got {settings.batch_size}.")
        if (precision := str(options.get("precision") or 32)) not in ("32", "32-true"):
            raise ConfigError(
                f"trainer.precision must be 32, got {precision}: results are verified in float32. "
                "Set --attack.precision for the search."
            )
        for name in ("limit_predict_batches", "fast_dev_run"):
            if name in options:
                raise ConfigError(f"trainer.{name} is not supported. Use --limit.")
        super().__init__(settings, config, {**options, "inference_mode": False})
        self.settings, self.render, self.publish = settings, render, publish
        device = self.trainer.strategy.root_device
        if settings.max_queries:  # each rank counts its own queries
            settings = replace(
                settings, max_queries=settings.max_queries // self.trainer.world_size
            )
        with collect_report() as self._loading_report:
            self.task = task or load_task(settings, device, model, dataset, criterion=criterion)
        self.attack = configure_attack(attack, settings, self.task)
        self.config = resolve_config(self.config, settings, self.task)
        self.is_labelled = self.task.is_labelled

    def run(self) -> Run | None:
        with collect_report() as self._execution_report:
            self._execution_report.update(self._loading_report)
            return super().run()

    def create_plan(self) -> RunPlan:
        task = self.task
        for warning in task.images.source.warnings:
            log.warning(warning)
        preflight = run_preflight(task, self.attack)
        if preflight["accuracy"] is None:
            log.info("The data has no labels, so the model's predictions are used as labels.")
        else:
            accuracy = 100 * preflight["accuracy"]
            images = format_sample_size(preflight["images"], self.get_progress_total())
            log.info("Clean accuracy: %.1f%% on %s.", accuracy, images)
        batch_size = self.settings.batch_size or choose_batch_size(
            task, self.attack, self.trainer.world_size
        )
        if task.settings.max_queries and not self.settings.batch_size:
            # The batch in progress at the limit is lost, so one takes at most about a quarter.
            passes = min(self.attack.get_max_passes(), 5 * self.attack.estimate_passes())
            batch_size = min(batch_size, max(task.settings.max_queries // (4 * passes), 1))
        metadata = {
            "batch_size": batch_size,
            "class_names": task.class_names,
            "task": task.criterion.task.value,
            **describe_behavior(task, self.attack),
            "preflight": preflight,
            "directory": str(Path.cwd()),
        }
        if selected_images := task.images_before_exclusion:
            metadata[EXCLUSION_KEY] = _describe_exclusion(task, selected_images)
        return RunPlan(
            type(self.attack).__name__,
            compute_run_identity(self.config, task, self.attack),
            metadata,
        )

    def restore_saved_settings(
        self, run_directory: Path, manifest: Manifest, plan: RunPlan
    ) -> dict[str, Any]:
        batch_size = manifest["batch_size"]
        if self.settings.batch_size not in (None, batch_size):
            raise RunDirectoryError(
                f"{run_directory} was started with batch_size={batch_size}, "
                f"got {self.settings.batch_size}."
            )
        if mismatch := describe_fingerprint_mismatch(manifest, plan.metadata):
            raise RunDirectoryError(
                f"{run_directory} was started with {mismatch}. Set another --out."
            )
        return {"batch_size": batch_size}

    def get_progress_total(self) -> int:
        return len(self.task.images)

    def _count_shards(self, run: RunContext) -> int:
        return math.ceil(self.get_progress_total() / run.manifest["batch_size"])

    def run_trainer(self, run: RunContext, report: ProgressCallback) -> None:
        shards = ResultShards(run.directory)
        batch_size = run.manifest["batch_size"]
        completed = run.ranks.run_on_rank_zero(
            lambda: shards.remove_corrupt(batch_size, self.get_progress_total())
        )
        if run.ranks.is_rank_zero:
            batches = "1 batch" if len(completed) == 1 else f"{len(completed):,} batches"
            action = f"Resuming after {batches} in" if completed else "Writing to"
            log.info("%s %s", action, run.directory)
        run.logger.log_hyperparams({"generator": run.manifest["identity"]["map"]})
        pending = [index for index in range(self._count_shards(run)) if index not in completed]
        loggers = [run.logger, *self.trainer.loggers]
        sizes = get_reported_sizes(self.task, self.attack)
        live_metrics = LiveMetrics(
            run.ranks, shards, self.is_labelled, loggers, report, self.attack, sizes
        )
        writer = RunWriter(
            run.directory,
            self.attack.unit,
            self.is_labelled,
            self.settings.save_images,
            live_metrics.add_shard,
            self.task.is_classification,
        )
        self._execution_log = ExecutionLog(run.directory, self._execution_report)
        trainer = self.build_trainer(
            [self._execution_log, writer, live_metrics, StopOnSignal(run.directory)]
        )
        module = IsolatingAttackModule(self.task, self.attack, sizes)
        data = AttackDataModule(self.task, batch_size, pending, run.ranks.is_stop_requested)

        def report_progress(history: SearchHistory) -> None:
            writer.poll()
            live_metrics.report_batch_progress(history)

        with closing(writer), warnings.catch_warnings(), register_progress_hook(report_progress):
            warnings.simplefilter("ignore", InconclusiveAttackWarning)  # reported in the summary
            trainer.predict(module, datamodule=data, return_predictions=False)

    def write_results(self, run: RunContext) -> Run:
        shards, records_path, task = (
            ResultShards(run.directory),
            run.directory / RECORDS_FILE,
            self.task,
        )
        shards.merge(self._count_shards(run), records_path)
        table = read_table(records_path)
        for orphan in find_orphaned_images(run.directory, table):  # of an interrupted shard
            orphan.unlink()
        write_text(run.directory / RESULTS_FILE, to_csv(table))
        execution = self._execution_log.merge_reports()
        search_inputs = self._execution_report.model_inputs
        search_queries = self._execution_report.queries
        summary = {
            "format_version": FORMAT_VERSION,
            "attack": type(self.attack).__name__,
            "criterion": type(task.criterion).__name__,
            "model": escape_file_name(self.config["model"]),
            "data": escape_file_name(self.config["data"]),
            "labelled": self.is_labelled,
            **compute_run_metrics(task, self.attack, table),
            "warnings": [
                *collect_warnings(
                    table,
                    upgrade_flag_counts(count_flags(records_path)),
                    self.attack,
                    self.is_labelled,
                ),
                *task.images.source.warnings,
            ],
            "records_digest": hash_file(records_path),
            "preflight": run.manifest["preflight"],
            "preprocessing": run.manifest["identity"]["preprocessing"],
            "device": str(task.device),
            "versions": {"sparsegan": __version__}
            | {name: version(name) for name in _REPORTED_PACKAGES},
        }
        finished_run = Run(run.directory, summary)
        annotate = None if task.is_classification else partial(annotate_example, task)
        save_gallery(finished_run, task.images, task.model, self.attack, task.device, annotate)
        # The baselines and the gallery add model inputs, but their settings are not the search's.
        execution.model_inputs += self._execution_report.model_inputs - search_inputs
        execution.queries += self._execution_report.queries - search_queries
        summary["execution"] = execution.to_dict()
        for component, cause in sorted(execution.fallbacks):
            log.info("Fallback from %s: %s.", component, escape_file_name(cause))
        self.render(finished_run)
        write_json(run.directory / SUMMARY_FILE, summary)
        shards.remove()
        self.publish(finished_run, run.logger)
        return finished_run
