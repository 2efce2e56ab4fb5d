"""One training run, from settings to exported weights."""

import logging
from typing import Any

import torch

from sparsegan.config import TrainSettings
from sparsegan.data import ImageSet, Preprocess, open_source, select_indices
from sparsegan.data.user_dataset import read_dataset
from sparsegan.jobs.fit import FitJob, publish_weights
from sparsegan.jobs.job import RunContext, RunPlan
from sparsegan.jobs.training_callbacks import HeldOutMonitor, TrainingProgress
from sparsegan.runs.identity import build_training_identity
from sparsegan.runs.run_directory import FORMAT_VERSION, SUMMARY_FILE
from sparsegan.training import TrainingModule
from sparsegan.training.datamodule import TrainingDataModule
from sparsegan.utils.files import write_json
from sparsegan.utils.progress import ProgressCallback
from sparsegan.utils.weights import hash_weights, save_weights

log = logging.getLogger("sparsegan")
_DEFAULT_STEPS = 2000
_DEFAULT_VALIDATION_COUNT = 20
_MIN_STEPS_BETWEEN_VALIDATIONS = 10


class TrainingJob(FitJob):
    """Fits a module, from its last checkpoint if there is one, and exports its weights.

    Args:
        command: Stored in the metadata of the weights.
        dataset: Replaces `settings.data`.
    """

    job_type, progress_title = "train", "Training"

    def __init__(
        self,
        module: TrainingModule,
        settings: TrainSettings,
        config: dict[str, Any],
        options: dict[str, Any],
        command: str,
        *,
        dataset: Any = None,
    ) -> None:
        super().__init__(settings, config, options)
        self.command = command
        if dataset is None:
            source = open_source(settings.data, settings, "train")
        else:
            source, _ = read_dataset(dataset, settings)
        for warning in source.warnings:
            log.warning(warning)
        images = ImageSet(source, select_indices(source, settings), Preprocess())
        torch.manual_seed(settings.seed)
        self.module, self.images = module.configure_for_dataset(images)
        crop_size = getattr(self.module, "sample_side", self.module.hparams.get("crop"))
        self.data = TrainingDataModule(
            self.images, crop_size, settings.batch_size, settings.seed, settings.workers
        )
        steps = self.get_requested_steps(len(self.images), settings.batch_size) or _DEFAULT_STEPS
        interval = options.get("val_check_interval")  # in batches
        if not isinstance(interval, int):
            interval = max(steps // _DEFAULT_VALIDATION_COUNT, _MIN_STEPS_BETWEEN_VALIDATIONS)
            interval *= self.trainer.accumulate_grad_batches
        self.set_schedule(steps, 1 if options.get("fast_dev_run") else interval)

    def create_plan(self) -> RunPlan:
        identity = build_training_identity(self.config, self.images, self.get_progress_total())
        return RunPlan(self.module.kind, identity, {})

    def run_trainer(self, run: RunContext, report: ProgressCallback) -> None:
        self.progress = TrainingProgress(report)
        self.monitor = HeldOutMonitor(self.module, self.data.held_out[0], run)
        self.fit_module(run, self.module, self.data, [self.progress, self.monitor])

    def write_results(self, run: RunContext) -> dict[str, Any]:
        module, steps = self.module.eval(), self.trainer.global_step
        with torch.no_grad():
            metrics = module.compute_metrics(
                [tensor.to(module.device) for tensor in self.data.held_out]
            )
        run.logger.log_metrics(
            {f"held_out/{name}": value for name, value in metrics.items()}, steps
        )
        self.monitor.save_visualization(steps)
        weights_path = run.directory / f"{module.kind}.safetensors"
        metadata = {"kind": module.kind, **module.description, "command": self.command, **metrics}
        save_weights(weights_path, module.network, {**metadata, "config": self.config})
        image_count, seconds = self.progress.image_count, self.progress.elapsed_seconds
        summary = {
            "format_version": FORMAT_VERSION,
            "steps": steps,
            "images_per_second": image_count / seconds if image_count else 0.0,
            **metrics,
            "fault": module.diagnose_failure(metrics),
            "weights": str(weights_path),
        }
        write_json(run.directory / SUMMARY_FILE, summary)
        publish_weights(run, weights_path, metadata, hash_weights(module.network))
        run.logger.close(summary)
        return summary
