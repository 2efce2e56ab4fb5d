"""The job of `sparsegan harden`: adversarial training, then evaluation before and after it."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sparsegan.attacks import Attack
from sparsegan.config import HardenSettings
from sparsegan.data.crops import select_subset
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.per_class import make_class_keys
from sparsegan.evaluation.preflight import run_preflight
from sparsegan.evaluation.task_loading import load_task
from sparsegan.evaluation.training_overlap import CHECKSUMS_KEY, encode_checksums
from sparsegan.jobs import harden_comparison, harden_data, harden_export, harden_setup
from sparsegan.jobs.fit import FitJob, publish_weights
from sparsegan.jobs.harden_callbacks import DistributedEvaluator, KeepBest, copy_state
from sparsegan.jobs.job import RunContext, RunPlan
from sparsegan.jobs.signals import raise_on_stop_signals
from sparsegan.jobs.training_callbacks import TrainingProgress
from sparsegan.models.modes import set_training_mode
from sparsegan.models.specs import Model
from sparsegan.runs.identity import describe_fingerprint_mismatch, fingerprint_model, hash_value
from sparsegan.runs.run_directory import FORMAT_VERSION, MANIFEST_FILE, SUMMARY_FILE, read_manifest
from sparsegan.runs.schema import Manifest
from sparsegan.training.datamodule import TrainingDataModule
from sparsegan.training.loader_defaults import BASE_BATCH_SIZE
from sparsegan.utils.errors import ConfigError, RunDirectoryError
from sparsegan.utils.files import write_json
from sparsegan.utils.progress import ProgressCallback
from sparsegan.utils.weights import hash_weights

log = logging.getLogger("sparsegan")
_DEFAULT_EPOCHS = 2
_MIN_DEFAULT_STEPS = 100
_DEFAULT_CHECK_COUNT = 3


class HardenJob(FitJob):
    """Fits `AdversarialTraining`, then attacks the original model and the selected checkpoint.

    Args:
        render: Writes the report from the run directory and the summary, before the run finishes.
        model: Replaces the model spec of `settings`.
        dataset: Replaces the data spec of `settings`.
    """

    job_type, progress_title = "harden", "Hardening"

    def __init__(
        self,
        settings: HardenSettings,
        attack: Attack,
        config: dict[str, Any],
        options: dict[str, Any],
        command: str,
        render: Callable[[Path, dict[str, Any]], None],
        *,
        model: Model | None = None,
        dataset: Any = None,
    ) -> None:
        precision = str(options.get("precision") or 32)
        if precision not in ("32", "32-true") and not precision.endswith("mixed"):
            raise ConfigError(f"Expected --trainer.precision 32 or bf16-mixed, got {precision}.")
        if not 0 <= settings.max_recall_drop <= 1:
            raise ConfigError(f"max_recall_drop must be in [0, 1], got {settings.max_recall_drop}.")
        if settings.batch_size is not None and settings.batch_size < 1:
            raise ConfigError(f"batch_size must be >= 1, got {settings.batch_size}.")
        super().__init__(settings, config, {**options, "limit_val_batches": 0})
        self.settings, self.command, self.render = settings, command, render
        self._check_interval = options.get("val_check_interval")
        saved_batch_size = self._read_saved_batch_size()
        device = self.trainer.strategy.root_device
        attack_settings = settings.build_attack_settings()
        self.task = task = load_task(attack_settings, device, model, dataset, purpose="train")
        self.class_names = make_class_keys(task.classes.get_names())
        self.split = harden_data.split_images(task, settings)
        self.attack = harden_setup.configure_evaluation_attack(attack, settings, task.shape)
        self.attacks = harden_comparison.list_comparison_attacks(self.attack, settings.check_budget)
        fast = "precision" not in options or precision.endswith("mixed")
        self.module = harden_setup.build_module(task, settings, self.attack, fast)
        image_count = len(self.split.training)
        self.batch_size = (
            settings.batch_size
            or saved_batch_size
            or harden_setup.choose_default_batch_size(
                task, settings.attack_steps, image_count // self.trainer.world_size
            )
        )
        # A GPU's larger default batch processes more images in the same number of steps.
        nominal_size = settings.batch_size or min(self.batch_size, BASE_BATCH_SIZE)
        default_steps = self.count_steps(_DEFAULT_EPOCHS * image_count, nominal_size)
        requested_steps = self.get_requested_steps(image_count, self.batch_size)
        self.set_schedule(requested_steps or max(default_steps, _MIN_DEFAULT_STEPS))

    def _read_saved_batch_size(self) -> int | None:
        """Return the batch size of the run that is being resumed, if any."""
        if not self.output_directory or not Path(self.output_directory, MANIFEST_FILE).is_file():
            return None
        identity = read_manifest(Path(self.output_directory))["identity"]
        if identity.get("stratified") is False:
            raise RunDirectoryError(
                f"{self.output_directory} cannot be resumed: an earlier sparsegan started it with "
                "an unstratified held-out split. Finish it with that version, or use another --out."
            )
        return identity.get("batch_size")

    def create_plan(self) -> RunPlan:
        task, split = self.task, self.split
        for warning in split.list_warnings():
            log.warning(warning)
        run_preflight(task, self.attack)
        self.checksums = harden_data.compute_training_checksums(split, self.settings)
        self.test_indices = harden_data.select_test_indices(split, self.checksums)
        images, (mean, std) = task.images, task.model.get_normalization()
        hyperparameters = self.module.hparams.items()
        identity = {
            **{name: x for name, x in hyperparameters if name not in ("fast", "balance_classes")},
            **{name: self.config[name] for name in ("seed", "resize_inside", "max_recall_drop")},
            "batch_size": self.batch_size,
            "weights": hash_weights(task.model.net),
            "preprocessing": {**images.preprocess.to_dict(), "mean": mean, "std": std},
            "steps": self.max_steps,
            "data": images.compute_digest(),
            "labels": hash_value(images.labels),
            "training images": len(split.training),
            "held_out": len(split.held_out),
            "stratified": True,
        }
        return RunPlan(
            "hardened",
            identity,
            fingerprint_model(task.model, task.first_image, task.compute_logits),
        )

    def restore_saved_settings(
        self, run_directory: Path, manifest: Manifest, plan: RunPlan
    ) -> dict[str, Any]:
        if difference := describe_fingerprint_mismatch(manifest, plan.metadata):
            raise RunDirectoryError(
                f"{run_directory} was started with {difference}. Use another --out."
            )
        resolved = {name: self.module.hparams[name] for name in ("shift", "flip")}
        resolved["batch_size"] = self.batch_size
        if self.settings.batch_size is None and self.batch_size > BASE_BATCH_SIZE:
            # Storing `batch_size` would otherwise change the default step count.
            resolved["trainer"] = {**(self.config["trainer"] or {}), "max_steps": self.max_steps}
        return super().restore_saved_settings(run_directory, manifest, plan) | resolved

    def run_trainer(self, run: RunContext, report: ProgressCallback) -> None:
        task, model, settings = self.task, self.task.model, self.settings
        # Use rank 0's values, since the default batch size depends on the device.
        self.batch_size = run.manifest["identity"]["batch_size"]
        self.set_schedule(run.manifest["identity"]["steps"])
        test_images = select_subset(
            self.split.test, run.ranks.run_on_rank_zero(lambda: self.test_indices)
        )
        data = TrainingDataModule(
            self.split.training,
            None,
            self.batch_size,
            settings.seed,
            settings.workers,
            held_out_count=0,
            balance_classes=True,
        )
        evaluator = DistributedEvaluator(run.ranks, task.shape, task.device)
        dtype, results = VictimModel(model, task.shape).dtype, []
        with set_training_mode(model):
            self.selector = selector = KeepBest(
                self.module,
                self.split,
                evaluator,
                original_weights=copy_state(model),
                interval=self._get_steps_between_checks(),
                max_recall_drop=settings.max_recall_drop,
                class_names=self.class_names,
            )
            if dtype != torch.float32:
                model.net.float()
            self.fit_module(run, self.module, data, [TrainingProgress(report), selector])
            raise_on_stop_signals(run.directory)
            if dtype != torch.float32:
                model.net.to(dtype)
            log.info("Attacking %d test images, before and after hardening.", len(test_images))
            attack_batch = partial(
                harden_comparison.attack_test_batch, self.attacks, model.to(task.device)
            )
            states = selector.original_weights, selector.weights
            for state in states if selector.best_check["step"] else states[:1]:
                model.load_state_dict(state)
                results.append(evaluator.map_images(test_images, attack_batch))
        self.test_passes = sum(int(columns["passes"].sum()) for columns in results)
        self.comparison = harden_comparison.compare_results(
            test_images,
            results[0],
            results[-1],
            at=self.attack.at or (),
            class_names=self.class_names,
            max_recall_drop=settings.max_recall_drop,
        )

    def _get_steps_between_checks(self) -> int:
        if isinstance(self._check_interval, int):
            return max(self._check_interval // self.trainer.accumulate_grad_batches, 1)
        return math.ceil(self.max_steps / _DEFAULT_CHECK_COUNT)

    def write_results(self, run: RunContext) -> dict[str, Any]:
        model, trainer = self.task.model, self.trainer
        checks, best_check = self.selector.checks, self.selector.best_check
        provenance = {"command": self.command, "config": run.config, "held_out": best_check}
        metadata = {**provenance, CHECKSUMS_KEY: encode_checksums(self.checksums)}
        path = harden_export.save_hardened_weights(run.directory, model, metadata)
        batch_count = trainer.global_step * trainer.accumulate_grad_batches * trainer.world_size
        counts = {
            "steps": trainer.global_step,
            "training_passes": batch_count * self.batch_size * self.module.count_passes_per_image(),
            "evaluation_passes": sum(check["passes"] for check in checks) + self.test_passes,
            "kept_step": best_check["step"],
        }
        summary = {
            "format_version": FORMAT_VERSION,
            **counts,
            "pixels": self.settings.pixels,
            "unit": self.attack.unit,
            "max_recall_drop": self.settings.max_recall_drop,
            "attacks": [type(attack).__name__ for attack in self.attacks],
            "checks": checks,
            **self.comparison.entries,
            "notes": [
                *self.selector.list_notes(),
                *self.split.list_notes(len(self.test_indices)),
                *self.comparison.notes,
                *self.split.list_warnings(),
            ],
            "weights": str(path),
        }
        self.render(run.directory, summary)
        write_json(run.directory / SUMMARY_FILE, summary)
        publish_weights(run, path, provenance, hash_weights(model.net))
        run.logger.close(counts | harden_export.flatten_metrics(summary))
        return summary
