"""Load a run's model and data, and build its `EvaluationTask`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import AttackSettings, ModelOptions, Task
from sparsegan.criteria import Criterion, Misclassification
from sparsegan.data import ImageSet, Source, open_source, select_indices
from sparsegan.data.annotations import load_annotations
from sparsegan.data.classes import ClassMapping, build_class_mapping
from sparsegan.data.columns import NO_LABELS
from sparsegan.data.masks import Masks
from sparsegan.data.names import find_column, normalize_column_name
from sparsegan.data.user_dataset import Normalization, read_dataset
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.batches import sample_batches
from sparsegan.evaluation.inference import compute_exact_logits, find_first_valid_sample
from sparsegan.evaluation.label_outputs import are_encoded_labels, configure_label_encoder
from sparsegan.evaluation.task import SMALL_BATCH_SIZE, TARGET_RULES, EvaluationTask
from sparsegan.evaluation.training_overlap import exclude_training_images, find_weights_file
from sparsegan.evaluation.transform_checks import describe_dataset_filters
from sparsegan.evaluation.views import get_view_class
from sparsegan.models import Classifier, load_model
from sparsegan.models.specs import Model, as_classifier
from sparsegan.utils.errors import AmbiguousInputError, ConfigError, UserError

DEVICE_ERROR_PATTERN = re.compile(
    r"same device|backend|on (the )?cpu|should be the same|to numpy", re.I
)


def load_task(
    settings: AttackSettings,
    device: torch.device,
    model: Model | None = None,
    dataset: Any = None,
    purpose: str = "test",
    criterion: Criterion | None = None,
) -> EvaluationTask:
    """Load the model onto `device`, and select the images.

    Args:
        model: If not None, replaces `settings.model`.
        dataset: If not None, replaces `settings.data`.
        purpose: The default split. For "test", the images that the weights were hardened on are
            excluded.
        criterion: Determines the task. None is `Misclassification`.
    """
    original_settings, criterion = settings, criterion or Misclassification()
    _validate_criterion_settings(settings, criterion)
    if dataset is None:
        source = open_task_source(settings, purpose, criterion.task)
    else:
        source, settings = _open_dataset(dataset, settings, criterion.task)
    positions = select_indices(source, settings)
    model_or_spec = settings.model if model is None else model
    classifier = load_model_on_device(model_or_spec, settings, device, criterion.task)
    images = ImageSet(source, positions, classifier.preprocess)
    images = selected = _resolve_preprocessing(images, classifier, settings, criterion)
    if purpose == "test" and not source.preprocessed:
        weights_path = find_weights_file(model_or_spec, settings.weights)
        images = exclude_training_images(weights_path, selected, settings)
    try:
        task = build_task(settings, device, classifier, images, criterion)
    except AmbiguousInputError as error:
        if criterion.task != Task.CLASSIFICATION or not _are_outputs_equivalent(
            classifier, error.choices, images, device
        ):
            raise
        classifier.output = error.choices[0]
        task = build_task(
            replace(settings, output=classifier.output), device, classifier, images, criterion
        )
    inferred_options = [
        name
        for name in ("mean", "std", "output")
        if getattr(original_settings, name) is None and getattr(task.settings, name) is not None
    ]
    return replace(
        task,
        inferred_options=tuple(inferred_options),
        images_before_exclusion=None if images is selected else selected,
    )


def _validate_criterion_settings(settings: AttackSettings, criterion: Criterion) -> None:
    name = type(criterion).__name__
    if settings.annotations and criterion.task == Task.CLASSIFICATION:
        raise ConfigError(
            f"{name} takes its labels from --data, not from --annotations. For another task, pass "
            "--criterion ObjectVanishing, SegmentationError or EmbeddingDistance."
        )
    if settings.targets is not None and type(criterion) is not Misclassification:
        raise ConfigError(f"--targets are classes, which {name} cannot use.")


def load_model_on_device(
    model: str | Model,
    options: ModelOptions,
    device: torch.device,
    task: Task = Task.CLASSIFICATION,
) -> Classifier:
    with torch.inference_mode(False):
        return load_model(model, options, task=task).to(device)


def open_task_source(
    settings: AttackSettings, purpose: str, task: Task = Task.CLASSIFICATION
) -> Source:
    """Open the settings' data. The column that `targets` names is not a candidate for labels."""
    if task != Task.CLASSIFICATION:
        return open_source(settings.data, settings, purpose, task, settings.annotations)
    targets_name = normalize_column_name(str(settings.targets))
    try:
        source = open_source(settings.data, settings, purpose)
    except AmbiguousInputError as error:
        if [normalize_column_name(name) for name in error.choices] != [targets_name]:
            raise
        return open_source(settings.data, replace(settings, label_column=NO_LABELS), purpose)
    are_targets = normalize_column_name(source.label_name or "label") == targets_name != "label"
    if are_targets and not settings.label_column:
        source.columns = {key: cells for key, cells in source.columns.items() if key != "label"}
        source.label_name = None
    return source


def _open_dataset(
    dataset: Any, settings: AttackSettings, task: Task
) -> tuple[Source, AttackSettings]:
    """Return the source, and `settings` with the Dataset's `mean` and `std`."""
    requested = None
    if settings.mean or settings.std:
        requested = Normalization(list(settings.mean or [0]), list(settings.std or [1]))
    source, detected = read_dataset(dataset, settings, requested, task)
    source.warnings += describe_dataset_filters(dataset)
    if detected is None:
        return source, settings
    pairs = zip(detected, requested or detected, strict=True)
    if not all(torch.tensor(a).float().allclose(torch.tensor(b).float()) for a, b in pairs):
        raise ConfigError(
            f"The dataset normalises with mean={detected.mean}, std={detected.std}. Remove the "
            "arguments mean= and std=."
        )
    return source, replace(settings, mean=detected.mean, std=detected.std)


def _resolve_preprocessing(
    images: ImageSet, model: Classifier, settings: AttackSettings, criterion: Criterion
) -> ImageSet:
    """Infer the resizing and the channel count, where the model does not specify them."""
    preprocess = images.preprocess
    if images.source.preprocessed and not preprocess.size:
        preprocess = preprocess.without_resizing()
    if preprocess.channels != 3 and not settings.channels and not preprocess.transform:
        unconverted = replace(images, preprocess=replace(preprocess, channels=None))
        sample = max(sample_batches(unconverted, 8), key=lambda batch: batch.images.shape[1]).images
        # Use RGB if any sampled image is RGB. A greyscale network gets RGB only if it accepts it,
        # in which case it applies its own conversion.
        with suppress(UserError):
            if preprocess.channels and sample.shape[1] == 3:
                compute_exact_logits(model, sample[:1], torch.device("cpu"), criterion)
            preprocess = replace(preprocess, channels=sample.shape[1])
    return replace(images, preprocess=preprocess)


def build_task(
    settings: AttackSettings,
    device: torch.device,
    model: Classifier,
    images: ImageSet,
    criterion: Criterion | None = None,
) -> EvaluationTask:
    """Count the model's classes, and map the labels, annotations and targets to them."""
    criterion = criterion or Misclassification()
    image, logits = _classify_first_image(model, images, device, criterion)
    if criterion.task == Task.CLASSIFICATION and are_encoded_labels(logits):
        model.class_names = configure_label_encoder(model, images.source, settings)
        image, logits = _classify_first_image(model, images, device, criterion)
    options, annotations = (model.class_names, settings.classes, settings.label_offset), None
    if criterion.task == Task.CLASSIFICATION:
        classes = build_class_mapping(images.source, len(logits), *options)
        column = images.get_column("label")
        images = replace(images, labels=classes.map_labels(column) if column else None)
    else:
        victim = VictimModel(model, image.shape, criterion=criterion)
        outputs = victim.compute_outputs(image[None].to(device))
        count = get_view_class(criterion.task).count_classes(outputs)
        classes = build_class_mapping(images.source, count, *options) if count else ClassMapping(0)
        annotations = load_annotations(
            criterion.task,
            images,
            settings.annotations,
            classes,
            orientation=settings.annotation_orientation,
            ignore_index=getattr(criterion, "ignore_index", None),
        )
    masks = Masks(Path(settings.mask), images) if settings.mask else None
    targets = _resolve_explicit_targets(settings.targets, images, classes)
    return EvaluationTask(
        settings,
        device,
        model,
        images,
        classes,
        image,
        logits,
        masks,
        targets,
        criterion=criterion,
        annotations=annotations,
    )


def _classify_first_image(
    model: Classifier, images: ImageSet, device: torch.device, criterion: Criterion
) -> tuple[Tensor, Tensor]:
    """Return an image and its logits. A model that fails only on `device` is pinned to the CPU."""
    try:
        return find_first_valid_sample(model, images, device, criterion)
    except UserError as error:
        if device.type == "cpu" or model.runs_on_cpu or not DEVICE_ERROR_PATTERN.search(str(error)):
            raise
        with torch.inference_mode(False):
            model.pin_to_cpu()
        images.source.warnings.append(f"The model runs on the CPU, not on {device}. {error}")
        try:
            return find_first_valid_sample(model, images, device, criterion)
        except AmbiguousInputError:
            raise
        except UserError:
            raise error from error.__cause__


def _resolve_explicit_targets(
    rule: int | str | None, images: ImageSet, classes: ClassMapping
) -> list[int] | None:
    """Map a target column as the labels are mapped. A single class gets no `label_offset`."""
    if rule in TARGET_RULES:
        return None
    try:
        if find_column(images.source.columns, [str(rule)]):
            return classes.map_labels(images.get_column(str(rule)) or [])
        return replace(classes, offset=0, label_names=()).map_labels([str(rule)]) * len(images)
    except UserError as error:
        raise ConfigError(f"--targets must be a column or a class, got {rule}: {error}") from None


def _are_outputs_equivalent(
    model: Classifier, names: Sequence[str], images: ImageSet, device: torch.device
) -> bool:
    """Return whether all outputs `names` are the same scores, such as logits and their softmax."""
    batch, log_probabilities = sample_batches(images, SMALL_BATCH_SIZE)[0], []
    for name in names:
        selected = as_classifier(model)
        selected.output = name
        logits = compute_exact_logits(selected, batch.images, device)
        log_probabilities.append(logits.log_softmax(1).clamp_min(-80))  # float32's exp underflows
    first, *others = log_probabilities
    return all(x.shape == first.shape and x.allclose(first, atol=1e-3, rtol=1e-3) for x in others)
