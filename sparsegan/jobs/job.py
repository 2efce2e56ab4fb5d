"""The base class of long-running commands."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import yaml
from pytorch_lightning import Callback, Trainer

from sparsegan.config import WandbConfig
from sparsegan.jobs.ranks import Ranks
from sparsegan.jobs.signals import preserve_signal_handlers, raise_on_stop_signals
from sparsegan.jobs.trainer import get_list_option, launch_ranks, make_trainer
from sparsegan.runs.run_directory import (
    CONFIG_FILE,
    generate_run_path,
    lock_run_directory,
    validate_output_directory,
)
from sparsegan.runs.schema import Manifest
from sparsegan.runs.tracking import SafeWandbLogger
from sparsegan.utils.backends import use_deterministic_cudnn
from sparsegan.utils.files import write_text
from sparsegan.utils.progress import ProgressCallback, track_progress


class JobSettings(Protocol):
    @property
    def out(self) -> str | None: ...
    @property
    def wandb(self) -> WandbConfig: ...


@dataclass
class RunPlan:
    name: str  # part of the default directory name
    identity: Mapping[str, Any]  # every input that determines the results
    metadata: Mapping[str, Any]  # stored in the manifest when the run is created


@dataclass
class RunContext:
    """The locked run directory and the resources of a running job, on every rank."""

    directory: Path
    manifest: Manifest
    config: dict[str, Any]
    logger: SafeWandbLogger
    ranks: Ranks


class Job[ResultT](ABC):
    """Launches the ranks, locks a run directory, starts or resumes the run, and writes the results.

    A subclass loads its inputs in `__init__`, so that invalid input fails before the ranks launch.

    Args:
        settings: The output directory and the W&B options.
        config: The complete configuration, which is stored in the run directory.
        options: Keyword arguments of the Trainer.
    """

    job_type: ClassVar[str]  # in W&B
    progress_title: ClassVar[str]
    min_format_version: ClassVar[int] = 1  # of a run that can be resumed

    def __init__(
        self, settings: JobSettings, config: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self.output_directory = settings.out or os.environ.get("SPARSEGAN_OUT")
        if self.output_directory:
            validate_output_directory(Path(self.output_directory))
        self.config = config
        self._wandb_config, self._trainer_options = settings.wandb, options
        # This Trainer selects the device and launches the ranks. `build_trainer` replaces it.
        self.trainer = make_trainer(options)
        # A subclass then builds the user's model, in which `.cuda()` uses the current device.
        self.trainer.accelerator.setup_device(self.trainer.strategy.root_device)
        if not self.trainer.is_global_zero:
            logging.getLogger("sparsegan").setLevel(logging.WARNING)

    def run(self) -> ResultT | None:
        """Run the job. Return its result on rank 0, and None on the other ranks."""
        launch_ranks(self.trainer)
        options = self._trainer_options
        with (
            preserve_signal_handlers(),
            ExitStack() as resources,
            Ranks.from_trainer(self.trainer) as ranks,
        ):
            directory, manifest, config = ranks.run_on_rank_zero(
                lambda: self._open_run_directory(resources)
            )
            ranks.run_directory = directory
            raise_on_stop_signals(directory)
            wandb_config = (
                self._wandb_config if ranks.is_rank_zero else WandbConfig(mode="disabled")
            )
            logger = SafeWandbLogger(wandb_config, directory, manifest["id"], self.job_type)
            resources.enter_context(closing(logger)).log_hyperparams(config)
            run = RunContext(directory, manifest, config, logger, ranks)
            resources.enter_context(use_deterministic_cudnn(bool(options.get("benchmark"))))
            is_visible = ranks.is_rank_zero and options.get("enable_progress_bar") is not False
            with track_progress(
                self.progress_title, self.get_progress_total(), is_visible
            ) as report:
                self.run_trainer(run, report)
            result = self.write_results(run) if ranks.is_rank_zero else None
            ranks.run_on_rank_zero(lambda: None)  # launchers expect the ranks to exit together
            return result

    def build_trainer(self, callbacks: Sequence[Callback], **options: Any) -> Trainer:
        """Construct `self.trainer` with `callbacks` and `options` in addition to the user's."""
        options["callbacks"] = [*get_list_option(self._trainer_options, "callbacks"), *callbacks]
        self.trainer = make_trainer(self._trainer_options | options)
        return self.trainer

    def _open_run_directory(self, resources: ExitStack) -> tuple[Path, Manifest, dict[str, Any]]:
        plan = self.create_plan()
        directory = Path(self.output_directory or generate_run_path(plan.name))
        manifest = resources.enter_context(
            lock_run_directory(directory, plan.identity, plan.metadata, self.min_format_version)
        )
        saved_settings = self.restore_saved_settings(directory, manifest, plan)
        config = {**self.config, "out": None, **saved_settings}
        write_text(directory / CONFIG_FILE, yaml.safe_dump(config, sort_keys=False))
        return directory, manifest, config

    @abstractmethod
    def create_plan(self) -> RunPlan:
        """On rank 0: validate the inputs before any file is written."""

    @abstractmethod
    def restore_saved_settings(
        self, run_directory: Path, manifest: Manifest, plan: RunPlan
    ) -> dict[str, Any]:
        """On rank 0: return the settings that were fixed when the run was created."""

    @abstractmethod
    def get_progress_total(self) -> int:
        """Return the total of the progress bar."""

    @abstractmethod
    def run_trainer(self, run: RunContext, report: ProgressCallback) -> None:
        """On every rank: run the Trainer on the remaining batches."""

    @abstractmethod
    def write_results(self, run: RunContext) -> ResultT:
        """On rank 0: write the results, summary.json last, and log them to W&B."""
