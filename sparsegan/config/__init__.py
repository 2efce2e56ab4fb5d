"""The settings that commands parse. Nothing here imports torch, so `--help` is fast."""

from sparsegan.config.attack import AttackSettings
from sparsegan.config.data import Layout, Selection
from sparsegan.config.harden import CHECK_BUDGET, HardenSettings
from sparsegan.config.model import ModelOptions
from sparsegan.config.sizes import parse_sizes
from sparsegan.config.task import Task
from sparsegan.config.train import TrainSettings
from sparsegan.config.wandb import TrainingWandbConfig, WandbConfig

__all__ = [
    "CHECK_BUDGET",
    "AttackSettings",
    "HardenSettings",
    "Layout",
    "ModelOptions",
    "Selection",
    "Task",
    "TrainSettings",
    "TrainingWandbConfig",
    "WandbConfig",
    "parse_sizes",
]
