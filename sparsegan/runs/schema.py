"""The schemas of a run's records.parquet, manifest.json and config.yaml."""

from enum import IntEnum
from typing import Any, NotRequired, TypedDict

import pyarrow as pa

Record = dict[str, Any]  # a row of `SCHEMA`
_STRING, _INTEGER, _FLOAT = pa.string(), pa.int64(), pa.float64()
# The columns of results.csv, in order.
COLUMNS = {
    "id": _STRING, "label": _INTEGER, "status": _STRING, "prediction": _INTEGER,
    "pixels": _INTEGER, "values": _INTEGER, "forwards": _INTEGER, "backwards": _INTEGER,
    "file": _STRING, "target": _INTEGER, "clean_prediction": _INTEGER, "clean_confidence": _FLOAT,
    "confidence": _FLOAT, "l2": _FLOAT, "linf": _INTEGER, "psnr": _FLOAT, "ssim": _FLOAT,
    "seconds": _FLOAT, "note": _STRING, "index": _INTEGER, "checksum": _STRING, "size": _INTEGER,
    "visibility": _FLOAT,
}  # fmt: skip
SCHEMA = pa.schema(
    {
        **COLUMNS,
        "flags": pa.list_(_STRING),  # the codes of the flags that `note` describes
        "where": pa.large_binary(),  # little-endian uint32 offsets into the (C, H, W) image
        "to": pa.large_binary(),  # the new uint8 values at those offsets
        "improved_at": pa.list_(_INTEGER),  # the pass count at each decrease of the best size
        "improved_to": pa.list_(_INTEGER),  # the best size after each decrease
    }
)
# A run with another criterion than `Misclassification` adds these columns, and its labels,
# predictions and confidences are null.
MARGIN_COLUMNS = ["clean_margin", "margin"]  # negative where the criterion is met
METRIC_STATE_COLUMNS = {
    "metric_sizes": pa.list_(_INTEGER),  # ascending perturbation sizes, from 0
    "metric_states": pa.list_(
        pa.large_binary()
    ),  # the input of mAP or mIoU at each, as safetensors
}
CRITERION_SCHEMA = pa.schema(
    [
        *SCHEMA,
        *(pa.field(name, _FLOAT) for name in MARGIN_COLUMNS),
        *pa.schema(METRIC_STATE_COLUMNS),
    ]
)
MISCLASSIFICATION = "sparsegan.criteria.Misclassification"  # the class path of the default


class Status(IntEnum):
    """The outcome for one image. Tensors store the value, and records the name."""

    fooled = 0
    resisted = 1
    misclassified = 2  # the clean image already meets the criterion
    error = 3  # the image is unreadable, or the attack could not evaluate it
    skipped = 4  # the target equals the label


class DataIdentity(TypedDict):
    seed: int
    data: str  # `ImageSet.compute_digest()`
    labels: str | int  # a hash


class TrainingIdentity(DataIdentity):
    """The settings and inputs that determine a training run's weights."""

    model: dict[str, Any]
    batch_size: int
    steps: int


_TargetIdentity = TypedDict("_TargetIdentity", {"target column": str})  # a hash


class AttackIdentity(DataIdentity, _TargetIdentity):
    """The settings and inputs that determine an attack run's results. It contains no path."""

    attack: dict[str, Any]  # its `name` and options
    criterion: dict[str, Any]  # the same
    map: str | None  # a hash, as are `weights`, `annotations` and `mask`
    annotations: str | None
    weights: str | None
    mask: str | None
    preprocessing: dict[str, Any]
    limit: int | None
    skip: int
    shuffle: bool | None
    targets: int | str | None
    mean: list[float] | None
    std: list[float] | None
    save_images: bool
    bits: int | None
    output: str | None
    resize_inside: bool


class ModelFingerprint(TypedDict):
    """Distinguishes models that have the same weights. Empty values mean unknown."""

    first_logits: list[float]  # of the first image
    perturbed_logits: list[list[float]]  # of noisy copies of that image
    model_code: str | None  # a hash


class TrainingExclusion(TypedDict):
    """The images of a run that excluded the training images of its weights."""

    selection_digest: str  # of the selected images before the exclusion
    selection_mask_digest: str | None  # of that selection's masks, if it has them all
    positions: list[int]  # of the run's images in their source


class Manifest[Identity = Any](ModelFingerprint):
    """The contents of manifest.json, which a run writes once, when it first starts."""

    format_version: int
    id: str
    identity: Identity  # must be equal for the run to resume
    # Only attack runs have the following keys.
    batch_size: NotRequired[int]
    class_names: NotRequired[list[str]]
    attack_code: NotRequired[str | None]  # a hash
    criterion_code: NotRequired[str | None]  # a hash
    task: NotRequired[str]  # a value of `Task`
    preflight: NotRequired[dict[str, Any]]
    directory: NotRequired[str]  # the working directory, for relative paths in config.yaml
    training_exclusion: NotRequired[TrainingExclusion]


class ClassConfig(TypedDict):
    class_path: str
    init_args: dict[str, Any]


class StoredConfig(TypedDict):
    """An attack run's config.yaml. `parse_settings` reads the other `AttackSettings` in it."""

    model: str
    weights: str | None
    weights_key: str | None
    resize_inside: bool
    data: str
    limit: int | None
    targets: int | str | None
    require: list[str] | str | None
    attack: ClassConfig
    criterion: ClassConfig
    wandb: dict[str, Any]
    trainer: dict[str, Any]
