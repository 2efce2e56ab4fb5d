"""Measure how adversarial images transfer to another model, or survive an image transform."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from sparsegan.analysis.processing import ImageTransform, parse_transform
from sparsegan.analysis.stored import (
    iter_image_pairs,
    resolve_device,
    restore_images,
    restore_settings,
    restore_task,
)
from sparsegan.config import AttackSettings, ModelOptions
from sparsegan.criteria.classification import compute_class_margin
from sparsegan.data import ImageSet, Preprocess
from sparsegan.data.classes import build_class_mapping
from sparsegan.data.images import to_pil_image
from sparsegan.engine.problem.criterion import estimate_logit_noise
from sparsegan.evaluation.inference import find_first_valid_sample
from sparsegan.evaluation.preflight import check_model
from sparsegan.evaluation.statistics import compute_rate, compute_wilson_interval
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.evaluation.task_loading import load_model_on_device
from sparsegan.models import Classifier
from sparsegan.models.specs import Model
from sparsegan.runs.identity import hash_model_weights, hash_value
from sparsegan.runs.run import Run
from sparsegan.utils.errors import ConfigError, ModelSetupError, RunDirectoryError, UserError
from sparsegan.utils.files import write_json

# A model with the run's spec inherits each key, unless the user sets it or a conflicting option.
_INHERITED_OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("transform_input", "assume_scores"), ()),
    **dict.fromkeys(("size", "crop"), ("transform",)),
    **dict.fromkeys(("mean", "std"), ("mean", "std", "transform")),
    "transform": ("size", "crop", "mean", "std"),
    **dict.fromkeys(("channels", "output", "num_classes", "resize_inside"), ()),
}


def transfer(
    run: Run,
    spec: str | Model | None = None,
    options: ModelOptions | None = None,
    data: str | None = None,
    check_accuracy: bool = True,
    through: Sequence[str] = (),
    device: str | torch.device | None = None,
) -> list[dict[str, Any]]:
    """Store and return the rate at which the run's adversarial images fool a model.

    The rate is over the images whose originals the model classifies correctly.

    Args:
        run: The attack run.
        spec: The model. If None, the run's own.
        options: Of the model `spec`.
        data: The run's data, if it has moved.
        check_accuracy: Raise if the clean accuracy indicates wrong preprocessing.
        through: Transforms for `parse_transform`. Each one gives a result, for which it is applied
            to both images of a pair.
        device: Of the model. If None, CUDA where it is available.
    """
    if not run.is_classification:
        raise ConfigError(
            f"transfer supports only classifiers, but {run.directory} has the criterion "
            f"{run.summary['criterion']}."
        )
    if not run.summary["fooled"]:
        raise RunDirectoryError(f"{run.directory} has no adversarial images to transfer.")
    transforms = {name: parse_transform(name) for name in through} or {"": lambda images: images}
    options, device = options or ModelOptions(), resolve_device(device)
    if spec is None:
        if options != ModelOptions():
            raise ConfigError("Model options, such as --weights, require --model.")
        task = restore_task(run, device, data=data)
        if hash_model_weights(task.model) != run.manifest["identity"]["weights"]:
            raise ModelSetupError("The run's weights have changed. To use them, pass --model.")
        images, adapter = task.images, _build_adapter(run, task.model, task.settings)
        spec, options = run.config["model"], replace(options, weights=run.config["weights"])
    else:
        target_model, spec = spec, spec if isinstance(spec, str) else type(spec).__name__
        options, images = _inherit_options(run, spec, options), restore_images(run, data)
        model = load_model_on_device(target_model, options, device)
        adapter = _build_adapter(run, model, options)
        settings = replace(restore_settings(run), **vars(options), check_accuracy=check_accuracy)
        try:
            task = _build_target_task(run, model, settings, images, adapter, device)
            check_model(task, has_configurable_labels=False)
        except UserError as error:
            raise ModelSetupError(f"{spec}: {error}") from error
    set_options = {k: v for k, v in asdict(options).items() if v is not None and v is not False}
    weights_hash, results = hash_model_weights(task.model), []
    for name, transform in transforms.items():
        metrics = _measure_fooling_rate(run, task, images, transform, adapter)
        results.append({"model": spec, "options": set_options, "through": name or None, **metrics})
        key = hash_value((spec, set_options, weights_hash, *([name] if name else ())))
        write_json(run.directory / "transfer" / f"{key}.json", results[-1])
    return results


def _measure_fooling_rate(
    run: Run, task: EvaluationTask, images: ImageSet, transform: ImageTransform, adapter: Preprocess
) -> dict[str, Any]:
    counts, is_resized = torch.zeros(4, dtype=torch.long), False
    for records, *pair in iter_image_pairs(run, images):
        labels = torch.tensor([record["label"] for record in records])
        targets = torch.tensor([-1 if x["target"] is None else x["target"] for x in records])
        inputs = [torch.stack([adapter(to_pil_image(x)) for x in transform(y)]) for y in pair]
        clean_logits, logits = map(task.compute_logits, inputs)
        is_correct = (clean_logits.argmax(1) == labels) & (clean_logits + logits).amax(1).isfinite()
        tolerance = estimate_logit_noise(logits, torch.float32)
        is_fooled = is_correct & (compute_class_margin(logits, labels) < -tolerance)
        is_on_target = is_fooled & (logits.argmax(1) == targets)
        counts += torch.stack([torch.ones_like(labels), is_correct, is_fooled, is_on_target]).sum(1)
        is_resized |= inputs[0].shape[2:] != pair[0].shape[2:]
    image_count, correct_count, fooled_count, target_count = counts.tolist()
    is_targeted = run.config["targets"] is not None
    return {
        "images": image_count,
        "correct": correct_count,
        "fooled": fooled_count,
        "fooling_rate": compute_rate(fooled_count, correct_count),
        "interval": compute_wilson_interval(fooled_count, correct_count),
        "target_rate": compute_rate(target_count, correct_count) if is_targeted else None,
        "resized": is_resized,
    }


def _inherit_options(run: Run, spec: str, options: ModelOptions) -> ModelOptions:
    """Add the run's preprocessing to `options` if `spec` is the run's model."""
    settings = restore_settings(run)
    if Path(spec).resolve() != Path(settings.model).resolve() and spec != run.config["model"]:
        return options
    defaults = vars(ModelOptions())
    set_names = {name for name, value in vars(options).items() if value != defaults[name]}
    names = [x for x, conflicts in _INHERITED_OPTIONS.items() if not set_names & {x, *conflicts}]
    return replace(options, **{name: getattr(settings, name) for name in names})


def _build_adapter(run: Run, model: Classifier, options: ModelOptions) -> Preprocess:
    """Return the preprocessing from the run's images to the model's input.

    The images are already cropped, so it only resizes them, unless the run had `resize_inside`.
    """
    preprocess, size = model.preprocess, model.preprocess.size
    if run.config["resize_inside"]:
        return preprocess
    if preprocess.transform and not size and options.transform != restore_settings(run).transform:
        shape = preprocess(Image.new("RGB", run.manifest["preflight"]["input_shape"][:0:-1])).shape
        size = shape[1], shape[2]
    return replace(preprocess, size=size, crop=None, transform=None)


def _build_target_task(
    run: Run,
    model: Classifier,
    settings: AttackSettings,
    run_images: ImageSet,
    adapter: Preprocess,
    device: torch.device,
) -> EvaluationTask:
    """Return the target model with the run's images and labels, for the preflight checks."""
    labels = run.results["label"].dropna()
    images = ImageSet(
        run_images.source,
        [run_images.positions[index] for index in labels.index],
        Preprocess(transform=lambda image: adapter(to_pil_image(run_images.preprocess(image)))),
        labels.tolist(),
    )
    image, logits = find_first_valid_sample(model, images, device)
    if len(logits) != len(run.class_names):
        raise ModelSetupError(f"expected {len(run.class_names)} classes, got {len(logits)}.")
    classes = build_class_mapping(
        images.source, len(logits), run.class_names, settings.classes, settings.label_offset
    )
    return EvaluationTask(settings, device, model, images, classes, image, logits)
