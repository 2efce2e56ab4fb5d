"""Weights & Biases settings."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class WandbConfig:
    """Weights & Biases. Unset options default to W&B's variables, such as WANDB_PROJECT.

    Args:
        mode: auto is online if you are logged in and the server responds, else offline.
        project: The W&B project; by default sparsegan.
        entity: The W&B user or team.
        name: The run's name; by default that of its directory.
        group: The group that the run belongs to.
        tags: Such as [baseline,eps10].
        images: Also upload images of the data.
    """

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] | None = None
    images: bool = False


@dataclass
class TrainingWandbConfig(WandbConfig):
    """Weights & Biases. Unset options default to W&B's variables, such as WANDB_PROJECT.

    Args:
        weights: Upload the weights; by default only those of a distortion map.
    """

    weights: bool | None = None
