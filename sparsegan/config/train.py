"""Settings of `sparsegan train`."""

from dataclasses import dataclass, field

from sparsegan.config.data import Selection
from sparsegan.config.wandb import TrainingWandbConfig


@dataclass(kw_only=True)
class TrainSettings(Selection):
    """The options of `sparsegan train` and `sparsegan.train`.

    Args:
        out: The run directory. An interrupted run in it resumes.
        batch_size: Images per step on each device.
        workers: Loader processes per device. By default 0 on a CPU, and up to 12 on a GPU.
    """

    out: str | None = None
    batch_size: int = 32
    workers: int | None = None
    wandb: TrainingWandbConfig = field(default_factory=TrainingWandbConfig)
