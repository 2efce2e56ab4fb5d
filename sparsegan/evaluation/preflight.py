"""Validate the model, the data and the attack on a sample, before the run starts."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from sparsegan.attacks import Attack
from sparsegan.data.names import format_truncated_list
from sparsegan.engine.problem.criterion import estimate_logit_noise
from sparsegan.engine.problem.gradient_diagnostics import diagnose_gradients
from sparsegan.engine.problem.verification import create_nondeterminism_error
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.accuracy_checks import (
    MIN_COLLAPSE_SAMPLE,
    ClassifiedSample,
    check_accuracy,
    classify_sample,
    describe_collapse,
)
from sparsegan.evaluation.criterion_checks import measure_clean_accuracy, sample_valid_batches
from sparsegan.evaluation.inferred_settings import list_inferred_settings
from sparsegan.evaluation.output_checks import check_output_kind, record_outputs
from sparsegan.evaluation.run_metrics import check_requirements
from sparsegan.evaluation.targets import MASKED_LOGIT
from sparsegan.evaluation.task import SMALL_BATCH_SIZE, EvaluationTask
from sparsegan.evaluation.transform_checks import check_model_transform
from sparsegan.runs.summary_schema import PreflightReport
from sparsegan.utils.errors import ConfigError, ModelSetupError, UserError

GRADIENT_ERRORS = {
    "not finite": "The model's gradients are NaN",
    "unavailable": "The model has no gradients",
}


class _CheckedSample(NamedTuple):
    image_count: int
    accuracy: float
    images: Tensor  # a few of the sample, on which the gradient is checked
    labels: Any  # their class indices or annotations
    output_name: str | None = None


def run_preflight(task: EvaluationTask, attack: Attack) -> PreflightReport:
    """Return the summary's `preflight` entry. Raise UserError if the results would be invalid."""
    attack_name = type(attack).__name__
    if task.settings.targets is not None and not attack.can_target:
        raise ConfigError(f"{attack_name} has no targeted mode. Run without --targets.")
    check_requirements(task, attack)
    sample = _check_classifier(task) if task.is_classification else _check_criterion(task)
    status, cause = diagnose_gradients(
        task.model, sample.images.to(task.device), sample.labels, task.criterion
    )
    if attack.needs_gradients() and status in GRADIENT_ERRORS:
        detail = f" ({cause})" if cause else ""
        raise ModelSetupError(
            f"{GRADIENT_ERRORS[status]}{detail}, and {attack_name} needs gradients. Use --attack "
            "GreedySwap, Audit or SparseRS."
        )
    return PreflightReport(
        images=sample.image_count,
        input_shape=list(task.shape),
        classes=task.classes.count,
        accuracy=sample.accuracy if task.is_labelled else None,
        gradients=status,
        inferred_settings=list_inferred_settings(task, sample.output_name),
    )


def _check_classifier(task: EvaluationTask) -> _CheckedSample:
    sample = check_model(task)
    _check_targets(task)
    images = sample.batches[0][:SMALL_BATCH_SIZE]
    labels = sample.logits[: len(images)].argmax(1)
    return _CheckedSample(len(sample.logits), sample.accuracy, images, labels, sample.output_name)


def _check_criterion(task: EvaluationTask) -> _CheckedSample:
    _check_preprocessing(task)
    batches = sample_valid_batches(task)
    images, indices = batches[0].images[:SMALL_BATCH_SIZE], batches[0].indices[:SMALL_BATCH_SIZE]
    _check_determinism(task, images, task.compute_logits(images))
    accuracy = measure_clean_accuracy(task, batches)
    count = min(VictimModel(task.model, images.shape[1:]).chunk_size, len(indices))
    annotations = task.read_annotations(indices[:count])
    return _CheckedSample(
        sum(len(x.indices) for x in batches), accuracy, images[:count], annotations
    )


def _check_preprocessing(task: EvaluationTask) -> None:
    if task.model.unresolved_setting:
        raise ModelSetupError(task.model.unresolved_setting)
    for warning in check_model_transform(task.model):
        task.add_warning(warning)


def check_model(task: EvaluationTask, has_configurable_labels: bool = True) -> ClassifiedSample:
    """Validate the model's outputs on a sample of the task's images, and return that sample.

    Args:
        has_configurable_labels: False if the labels are a finished run's, which no option changes.
    """
    _check_preprocessing(task)
    with record_outputs(task.model) as outputs:
        sample = classify_sample(task, task.images, task.sample_size)
    sample.output_name = outputs.name if outputs.output_count > 1 else None
    check_output_kind(task, sample, outputs)
    logits, settings = sample.logits, task.settings
    has_single_output = logits.shape[1] == 2 and not logits[:, 0].any() and len(logits) >= 8
    is_probability = has_single_output and 0 <= logits.min() <= logits.max() <= 1
    if is_probability and settings.check_accuracy and not settings.assume_scores:
        raise ModelSetupError(
            "The model's single output looks like a probability. Return its logit."
        )
    images = sample.batches[0][:SMALL_BATCH_SIZE]
    _check_determinism(task, images, logits[: len(images)])
    if not task.images.source.preprocessed:  # a run's saved images are adversarial
        if task.images.labels and settings.check_accuracy:
            check_accuracy(task, sample, has_configurable_labels)
        _warn_on_collapse(task, sample)
    return sample


def _warn_on_collapse(task: EvaluationTask, sample: ClassifiedSample) -> None:
    """Add a warning if the model predicts one class, also on images beyond a small `limit`."""
    predictions = sample.logits.argmax(1)
    if not task.images.labels and len(predictions) < MIN_COLLAPSE_SAMPLE:
        images = task.sample_full_dataset(task.sample_size)
        if len(images) >= MIN_COLLAPSE_SAMPLE and (predictions == predictions[0]).all():
            with suppress(UserError):  # the model need not accept unselected images
                sample = classify_sample(task, images, task.sample_size)
    if warning := describe_collapse(task, sample):
        task.add_warning(warning)


def _check_targets(task: EvaluationTask) -> None:
    """Raise if an explicit target is a class that no perturbation can make the model predict."""
    masked_targets = [x for x in sorted(set(task.targets or ())) if task.masked_classes[x]]
    if masked_targets:
        raise ConfigError(
            f"--targets {task.settings.targets} has masked classes, whose logit is -inf or below "
            f"{MASKED_LOGIT:g} for every image: {format_truncated_list(masked_targets)}."
        )


def _check_determinism(task: EvaluationTask, images: Tensor, logits: Tensor) -> None:
    """Raise if `logits` are not reproduced for `images`, or for the first image in a batch of 1."""
    tolerance = 4 * estimate_logit_noise(logits, VictimModel(task.model, task.shape).dtype).max()

    def is_close(actual: Tensor, expected: Tensor) -> bool:
        return bool(((actual - expected).nan_to_num(0, 0, 0).abs() <= tolerance).all())

    single_logits = task.compute_logits(images[:1])
    if is_close(single_logits, logits[:1]) and is_close(task.compute_logits(images), logits):
        return
    repeated_logits = task.compute_logits(images[:1])
    if not is_close(repeated_logits, single_logits):
        raise create_nondeterminism_error(single_logits, repeated_logits, tolerance)
    raise ModelSetupError(
        "The model's logits for an image depend on the other images in its batch, as with batch "
        "norm without running statistics, so no result would be reproducible."
    )
