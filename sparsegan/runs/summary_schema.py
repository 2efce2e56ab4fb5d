"""The types of an attack run's summary.json. docs/runs.md defines the metrics.

A key that ends in `_at` or `_within` maps each perturbation size, as a string, to its value. A rate
over no images is None.
"""

from typing import Any, NotRequired, TypedDict

type RatesBySize = dict[str, float | None]
type IntervalsBySize = dict[str, list[float] | None]


class ConvergenceResult(TypedDict):
    converged: bool
    reason: str | None  # a value of `ConvergenceFailure`
    survivors: int
    median_passes: float | None
    projected_drop: float


class ReferenceCheck(TypedDict):
    images: int
    value: float | None
    holds: bool


class RequirementOutcome(TypedDict):
    requirement: str
    value: float | None
    holds: bool
    reason: str | None
    reference_check: NotRequired[ReferenceCheck | None]


class ClassMetrics(TypedDict):
    label: int
    images: int
    errors: int
    clean_accuracy: float | None
    robust_accuracy_at: NotRequired[RatesBySize]
    target_resistance_at: NotRequired[RatesBySize]


class ConfusionMatrix(TypedDict):
    counts: dict[str, dict[str, int]]  # by label, then by prediction
    omitted_images: int


class SizeMetrics(TypedDict):
    median_size: float | None
    success_within: RatesBySize


class RandomBaseline(SizeMetrics):
    images: int
    attack: SizeMetrics  # of the run's attack, on the same images


class PreflightReport(TypedDict):
    images: int
    input_shape: list[int]
    classes: int
    accuracy: float | None
    gradients: str
    inferred_settings: dict[str, Any]


class RecordMetrics(TypedDict):
    """The keys that `verify` recomputes from the records."""

    metrics_version: int
    unit: str
    tested_sizes: list[int | None] | None
    images: int
    attacked: int
    fooled: int
    misclassified: int
    errors: int
    seconds: float
    clean_accuracy: float | None
    accuracy_drop: float | None
    robust_accuracy: float | None
    robust_accuracy_at: RatesBySize
    robust_accuracy_interval_at: IntervalsBySize
    robust_accuracy_bounds_at: NotRequired[IntervalsBySize]
    target_resistance: NotRequired[float | None]
    target_resistance_at: NotRequired[RatesBySize]
    target_resistance_interval_at: NotRequired[IntervalsBySize]
    target_resistance_bounds_at: NotRequired[IntervalsBySize]
    success_rate: float | None
    success_interval: list[float] | None
    success_within: RatesBySize
    median_size: float | None
    median_interval: list[float | None] | None
    median_pixels: float | None
    median_visibility: float | None
    mean_size: float | None
    mean_pixels: float | None
    mean_values: float | None
    mean_l2: float | None
    mean_linf: float | None
    mean_psnr: float | None
    mean_ssim: float | None
    mean_visibility: float | None
    mean_forwards: float | None
    mean_backwards: float | None
    mean_passes: float | None
    precision_before: float | None
    recall_before: float | None
    f1_before: float | None
    precision_after: float | None
    recall_after: float | None
    f1_after: float | None
    converged: bool | None
    convergence: ConvergenceResult | None
    convergence_at: dict[str, ConvergenceResult]
    per_class: dict[str, ClassMetrics]
    confusion_matrix: dict[str, ConfusionMatrix]  # `clean` and `adversarial`
    clean_map: NotRequired[float | None]  # of a detector
    map_at: NotRequired[RatesBySize]
    clean_miou: NotRequired[float | None]  # of a segmenter
    miou_at: NotRequired[RatesBySize]


class RunMetrics(RecordMetrics):
    """Adds the metrics that need the model."""

    random_defects: RandomBaseline | None
    requirements: list[RequirementOutcome]


class RunSummary(RunMetrics):
    """All keys of summary.json."""

    format_version: int
    attack: str
    criterion: str
    model: str
    data: str
    labelled: bool
    warnings: list[str]
    records_digest: str
    preflight: PreflightReport
    preprocessing: dict[str, Any]
    device: str
    versions: dict[str, str]
    execution: NotRequired[dict[str, Any]]
