"""Keyword arguments of the API functions. The dataclasses in `sparsegan.config` document them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

type PathLike = str | Path
type Sizes = int | Sequence[int] | str


class ModelKeywords(TypedDict, total=False):
    """The fields of `sparsegan.config.ModelOptions`."""

    weights: PathLike | None
    weights_key: str | None
    num_classes: int | None
    transform_input: bool | None
    output: int | str | None
    assume_scores: bool
    max_queries: int | None
    request_size: int | None
    size: int | Sequence[int] | None
    crop: float | None
    channels: int | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    transform: Callable[..., Any] | str | None
    resize_inside: bool
    bgr: bool | None
    detector_layout: str | None
    zero_shot_classes: Sequence[str] | PathLike | None
    prompt: str | None


class TrainKeywords(TypedDict, total=False):
    """The fields of `sparsegan.config.TrainSettings`, which every job has."""

    root: PathLike | None
    split: str | None
    image_column: str | None
    label_column: str | None
    bits: int | None
    limit: int | None
    skip: int
    shuffle: bool | None
    seed: int
    out: PathLike | None
    batch_size: int
    workers: int
    wandb: Mapping[str, Any]


class _TaskKeywords(ModelKeywords, TrainKeywords, total=False):
    at: Sizes | None
    classes: PathLike | None
    label_offset: int | None
    check_accuracy: bool


class AttackKeywords(_TaskKeywords, total=False):
    """The fields of `sparsegan.config.AttackSettings`."""

    require: str | Sequence[str] | None
    annotations: PathLike | None
    annotation_orientation: Literal["stored", "displayed"] | None
    targets: int | str | None
    mask: PathLike | None
    save_images: bool


class HardenKeywords(_TaskKeywords, total=False):
    """The fields of `sparsegan.config.HardenSettings`."""

    pixels: int
    lr: float
    tradeoff: float
    attack_steps: int
    pixel_factor: int
    noise_pixels: int
    max_recall_drop: float
    check_budget: int
    shift: int | None
    flip: bool | None
    held_out: int | None
    test_data: PathLike | None
    test_limit: int | None
