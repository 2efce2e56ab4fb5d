"""Detect incorrect labels or normalisation from the clean accuracy on a sample."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom
from torch import Tensor

from sparsegan.data import ImageSet
from sparsegan.data.names import parse_integer
from sparsegan.evaluation.batches import sample_batches
from sparsegan.evaluation.inference import compute_exact_logits
from sparsegan.evaluation.task import SMALL_BATCH_SIZE, EvaluationTask
from sparsegan.models.specs import as_classifier
from sparsegan.runs.settings import PYTHON_OBJECT
from sparsegan.utils.errors import ConfigError, ModelSetupError, UserError
from sparsegan.utils.formatting import format_count

NormalizationStatistics = tuple[list[float], list[float]]
IDENTITY_NORMALIZATION: NormalizationStatistics = ([0], [1])
CHANNEL_AGNOSTIC_NORMALIZATIONS: list[NormalizationStatistics] = [
    IDENTITY_NORMALIZATION,
    ([0.5], [0.5]),
    ([0], [0.00392157]),
]
# By channel count, the most common first.
COMMON_NORMALIZATIONS: dict[int, list[NormalizationStatistics]] = {
    1: [*CHANNEL_AGNOSTIC_NORMALIZATIONS, ([0.1307], [0.3081]), ([0.449], [0.226])],
    3: [
        ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        *CHANNEL_AGNOSTIC_NORMALIZATIONS,
        ([0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2616]),
        ([0.485, 0.458, 0.408], [0.00392157]),
    ],
}
MIN_ACCURACY_GAIN = 0.05  # of a hypothesis over the current settings
# Sign-test thresholds: to raise, to name a cause of chance accuracy, and to enlarge the sample.
ABORT_P_VALUE, DIAGNOSIS_P_VALUE, RETEST_P_VALUE = 0.001, 0.1, 0.25
RETEST_SIZE_FACTOR = 8
ACCURACY_TIE_TOLERANCE = 0.02  # within it, the first (most common) hypothesis is reported
COLLAPSED_FRACTION = 0.95  # of the predictions in one class
MIN_COLLAPSE_SAMPLE = 8


@dataclass
class ClassifiedSample:
    """Images whose logits are finite, in batches of one shape each."""

    batches: list[Tensor]
    logits: Tensor
    labels: Tensor
    raw_labels: list[str]  # before they are mapped to class indices
    output_name: str | None = None  # of the scores, if the model has several outputs

    @property
    def is_correct(self) -> Tensor:
        return self.logits.argmax(1) == self.labels

    @property
    def accuracy(self) -> float:
        return self.is_correct.float().mean().item()


class MisconfigurationHypothesis(NamedTuple):
    """A change of settings, and the images that are classified correctly after it."""

    message: str
    is_correct: Tensor

    @property
    def accuracy(self) -> float:
        return self.is_correct.float().mean().item()


def classify_sample(task: EvaluationTask, images: ImageSet, count: int) -> ClassifiedSample:
    """Classify up to `count` images.

    Raises:
        ModelError: If the model raises on over a quarter of them, or on all those of one shape.
    """
    batches, logits, indices, failed_images = [], [], [], []
    for batch in sample_batches(images, count):
        chunks = batch.images.split(task.sample_size)
        batch_logits = torch.cat([task.compute_logits(chunk) for chunk in chunks])
        is_valid = batch_logits.amax(1).isfinite()
        failed_images += list(batch.images[~is_valid])
        if is_valid.any():
            batches.append(batch.images[is_valid])
            logits.append(batch_logits[is_valid])
            indices += torch.tensor(batch.indices)[is_valid].tolist()
    valid_shapes = {batch.shape[1:] for batch in batches}
    for image in failed_images:
        if image.shape not in valid_shapes or len(failed_images) > max(len(indices) // 3, 1):
            compute_exact_logits(task.model, image[None], task.device)
    if not indices:
        raise ModelSetupError("The model's output is NaN or infinite on every image.")
    column = images.source.columns.get("label")
    raw_labels = [column[images.positions[index]] for index in indices] if column else []
    labels = torch.tensor([images.get_label(index) for index in indices])
    return ClassifiedSample(batches, torch.cat(logits), labels, raw_labels)


def check_accuracy(
    task: EvaluationTask, sample: ClassifiedSample, has_configurable_labels: bool
) -> None:
    """Raise if the accuracy is near chance, or significantly higher under other settings."""
    retest_messages: set[str] | None = None
    for count in (task.sample_size, RETEST_SIZE_FACTOR * task.sample_size):
        images = task.sample_full_dataset(count)
        if images is not task.images or count > task.sample_size:
            sample = classify_sample(task, images, count)
        hypotheses = [
            *(_iter_label_hypotheses(task, sample) if has_configurable_labels else ()),
            *_iter_normalization_hypotheses(task, sample, retest_messages),
            _fit_class_permutation(sample, has_configurable_labels),
        ]
        hypotheses = [x for x in hypotheses if _is_recall_above_chance(x.is_correct, sample.labels)]
        min_accuracy = max((x.accuracy for x in hypotheses), default=0) - ACCURACY_TIE_TOLERANCE
        best = next((x for x in hypotheses if x.accuracy >= min_accuracy), None)
        p_value = _compute_gain_p_value(best, sample) if best else 1
        if p_value < ABORT_P_VALUE or _is_near_chance(sample):
            best = best if p_value < DIAGNOSIS_P_VALUE else None
            raise ConfigError(_format_accuracy_error(task, sample, best, has_configurable_labels))
        retest_messages = {
            x.message for x in hypotheses if _compute_gain_p_value(x, sample) < RETEST_P_VALUE
        }
        if not retest_messages or len(images) < count:
            return


def _is_recall_above_chance(is_correct: Tensor, labels: Tensor) -> bool:
    """Return whether the mean recall over classes is significantly above chance.

    A model that ignores its input gains accuracy by predicting a more frequent class, but its mean
    recall stays at 1 / classes. With one class among `labels`, this cannot be tested.
    """
    _, class_indices, counts = labels.unique(return_inverse=True, return_counts=True)
    chance = 1 / len(counts)
    recall = (class_indices.bincount(is_correct.double()) / counts).mean()
    standard_error = chance * (chance * (1 - chance) / counts).sum().sqrt()
    return len(counts) == 1 or bool(recall > chance + min(2.5 * standard_error, (1 - chance) / 2))


def describe_collapse(task: EvaluationTask, sample: ClassifiedSample) -> str | None:
    """Return a message if the model predicts one class for images that may be of several."""
    predictions, image_count = sample.logits.argmax(1), len(sample.logits)
    predicted_class = int(predictions.mode().values)
    count = int((predictions == predicted_class).sum())
    if image_count < MIN_COLLAPSE_SAMPLE or count < COLLAPSED_FRACTION * image_count:
        return None
    is_other_class = sample.labels != predicted_class
    if task.images.labels and (not is_other_class.any() or sample.is_correct[is_other_class].any()):
        return None
    name = task.classes.get_names()[predicted_class]
    message = (
        f"The model predicts the same class, {name}, for {count} of {image_count} sampled images"
    )
    causes = (
        "the classifier has collapsed, or it expects another input range (--mean, --std; "
        "--std [0.00392157] for [0, 255])."
    )
    if sample.logits.shape[1] > 2 and (sample.logits.diff(dim=1) < 0).all():
        causes += " The scores are in descending order, so the output may also be a top-k list."
    if task.images.labels:
        return f"{message}, and no image of another class correctly. Either {causes}"
    return f"{message}. Unless the images are all of that class, {causes}"


def _compute_gain_p_value(
    hypothesis: MisconfigurationHypothesis, sample: ClassifiedSample
) -> float:
    """Return the one-sided sign test's p-value, or 1 for a gain below `MIN_ACCURACY_GAIN`."""
    gained_count = int((hypothesis.is_correct & ~sample.is_correct).sum())
    lost_count = int((sample.is_correct & ~hypothesis.is_correct).sum())
    if gained_count - lost_count < MIN_ACCURACY_GAIN * len(sample.labels):
        return 1
    return float(binom.sf(gained_count - 1, gained_count + lost_count, 0.5))


def _is_near_chance(sample: ClassifiedSample) -> bool:
    """Return whether the accuracy is near chance, and significantly below `(1 + chance) / 2`."""
    image_count, class_count = sample.logits.shape
    chance, correct_count = 1 / class_count, int(sample.is_correct.sum())
    is_near = (
        correct_count / image_count <= 1.2 * chance + 0.05
        or binom.sf(correct_count - 1, image_count, chance) > 0.05
    )
    return bool(is_near and binom.cdf(correct_count, image_count, 0.5 + chance / 2) < 0.01)


def _format_accuracy_error(
    task: EvaluationTask,
    sample: ClassifiedSample,
    hypothesis: MisconfigurationHypothesis | None,
    has_configurable_labels: bool,
) -> str:
    has_weights = task.model.file_digest or task.settings.weights
    if hypothesis:
        diagnosis = f"{hypothesis.message} The accuracy is then {hypothesis.accuracy:.0%}."
    elif collapse := describe_collapse(task, sample):
        diagnosis = f"That is near chance. {collapse}"
        diagnosis += "" if has_weights else " An untrained network needs --weights."
    else:
        diagnosis = "That is near chance. Check the normalisation (--mean, --std), the class order"
        diagnosis += " (--classes)" if has_configurable_labels else ""
        diagnosis += "." if has_weights else ", and that the weights are loaded (--weights)."
    images = format_count(len(sample.labels), "images")
    if len(sample.labels) > len(task.images):
        images += f" from the full dataset, of which {len(task.images):,} are selected"
    return (
        f"Clean accuracy is {sample.accuracy:.0%} on {images}. {diagnosis} "
        "To skip this check, pass --check_accuracy false."
    )


def _iter_label_hypotheses(
    task: EvaluationTask, sample: ClassifiedSample
) -> Iterator[MisconfigurationHypothesis]:
    """Yield the label mappings that `--label_offset` and `--classes sorted` select."""
    predictions, source = sample.logits.argmax(1), task.images.source
    integer_labels = [parse_integer(label) for label in sample.raw_labels]
    if None not in integer_labels:
        for offset, cause in (
            (0, "The labels appear to be the model's class indices"),
            (-1, "The labels appear to start at 1"),
            (1, "The model appears to have a background class 0"),
        ):
            is_correct = predictions == torch.tensor(integer_labels) + offset
            yield MisconfigurationHypothesis(f"{cause}: pass --label_offset {offset}.", is_correct)
    names = source.class_names or set(source.sample_labels()[1])
    if len(names) == task.classes.count and task.settings.classes != "sorted":
        mapping = replace(task.classes, label_names=source.class_names or ())
        indices = {name: index for index, name in enumerate(sorted(names))}
        labels = torch.tensor(
            [indices.get(mapping.get_label_name(x), -1) for x in sample.raw_labels]
        )
        cause = "The model's classes appear to be in lexicographic order, as in ImageFolder"
        yield MisconfigurationHypothesis(f"{cause}: pass --classes sorted.", predictions == labels)


def _fit_class_permutation(
    sample: ClassifiedSample, has_configurable_labels: bool
) -> MisconfigurationHypothesis:
    """Fit a permutation of the classes, and evaluate it by two-fold cross-validation."""
    pairs = torch.stack([sample.labels, sample.logits.argmax(1)]).numpy()
    classes, inverse = np.unique(pairs, return_inverse=True)
    labels, predictions = inverse.reshape(2, -1)
    is_first_fold = np.random.default_rng(0).permutation(len(labels)) % 2 == 0
    is_correct = np.zeros(len(labels), bool)
    for is_training in (is_first_fold, ~is_first_fold):
        counts = np.eye(len(classes)) / 2  # a prior for the identity permutation
        np.add.at(counts, (labels[is_training], predictions[is_training]), 1)
        permutation = linear_sum_assignment(counts, maximize=True)[1]
        is_correct[~is_training] = (permutation[labels] == predictions)[~is_training]
    hint = ": pass --classes a file in the model's order" if has_configurable_labels else ""
    message = f"The model's classes appear to be in another order{hint}."
    return MisconfigurationHypothesis(message, torch.from_numpy(is_correct))


def _iter_normalization_hypotheses(
    task: EvaluationTask, sample: ClassifiedSample, messages: set[str] | None
) -> Iterator[MisconfigurationHypothesis]:
    """Yield the normalisations and channel orders that correct enough misclassified images.

    Args:
        messages: If not None, only the hypotheses with these messages are tested.
    """
    is_misclassified = ~sample.is_correct
    min_corrected_count = MIN_ACCURACY_GAIN * len(is_misclassified)
    if is_misclassified.sum() < min_corrected_count:
        return
    channels = task.model.prepare_inputs(task.first_image[None].to(task.device) / 255).shape[1]
    candidate_task = replace(task, model=as_classifier(task.model))
    mean, std = task.model.get_normalization()
    current = mean or [0.0], std or [1.0]
    candidates = [(statistics, False) for statistics in COMMON_NORMALIZATIONS[channels]]
    if channels == 3:
        candidates += [(current, True), (COMMON_NORMALIZATIONS[3][-1], True)]
    for statistics, reverse_channels in candidates:
        replacement = None if statistics is current else statistics
        message = _describe_normalization_error(task, replacement, reverse_channels)
        if messages is not None and message not in messages:
            continue
        candidate_task.model.set_normalization(*statistics)
        candidate_task.model.bgr = task.model.bgr != reverse_channels
        try:
            is_correct = _evaluate_subset(candidate_task, sample, is_misclassified)
            if is_correct.sum() < min_corrected_count:
                continue
            is_correct |= _evaluate_subset(candidate_task, sample, ~is_misclassified)
        except UserError:  # the model rejects this input range
            continue
        yield MisconfigurationHypothesis(message, is_correct)


def _evaluate_subset(task: EvaluationTask, sample: ClassifiedSample, is_selected: Tensor) -> Tensor:
    """Return a bool tensor `(N,)`: true for the selected images that are classified correctly."""
    masks = is_selected.split([len(batch) for batch in sample.batches])
    pairs = zip(sample.batches, masks, strict=True)
    with warnings.catch_warnings(action="ignore"):  # about inputs that the user did not configure
        predictions = [_predict_subset(task, batch, mask) for batch, mask in pairs if mask.any()]
    is_correct = torch.zeros_like(is_selected)
    if predictions:
        is_correct[is_selected] = torch.cat(predictions) == sample.labels[is_selected]
    return is_correct


def _predict_subset(task: EvaluationTask, images: Tensor, is_selected: Tensor) -> Tensor:
    """Return the predictions for `images[is_selected]`, without using a new batch size."""
    selected = images[is_selected]
    size = min(len(images), task.sample_size)
    if 2 * len(selected) < size:
        size = min(SMALL_BATCH_SIZE, size)
    padding = selected[:1].expand(-len(selected) % size, -1, -1, -1)
    logits = [task.compute_logits(batch) for batch in torch.cat([selected, padding]).split(size)]
    return torch.cat(logits)[: len(selected)].argmax(1)


def _describe_normalization_error(
    task: EvaluationTask, replacement: NormalizationStatistics | None, reverse_channels: bool
) -> str:
    settings, current = task.settings, task.model.get_normalization()
    mean, std = (str(values).replace(" ", "") for values in replacement or IDENTITY_NORMALIZATION)
    has_transform = settings.transform is not None or settings.data == PYTHON_OBJECT
    hint = f"pass --mean {mean} --std {std}"
    if has_transform and current not in ((None, None), ([0] * 3, [1] * 3)):
        hint = f"normalise with mean={mean} and std={std} instead"
    if reverse_channels:
        cause = "The model appears to expect BGR: reverse the channels in it or in a --transform"
        return f"{cause}, and {hint}." if replacement else f"{cause}."
    if replacement is IDENTITY_NORMALIZATION and (
        settings.mean or settings.std or settings.transform
    ):
        removed = "it from the transform" if has_transform else "--mean and --std"
        return f"Normalisation is applied twice, since the model includes it: remove {removed}."
    state = "is missing" if current == (None, None) else "appears incorrect"
    return f"Normalisation {state}: {hint}, or the values that the model was trained with."
