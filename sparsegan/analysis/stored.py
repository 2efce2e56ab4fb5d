"""Restore the model and the images of a finished run."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from sparsegan.config import AttackSettings, ModelOptions
from sparsegan.criteria import Criterion
from sparsegan.data import ImageSet, Preprocess, select_indices
from sparsegan.data.builtin import BUILTIN_DATASETS
from sparsegan.data.user_dataset import Normalization, read_dataset
from sparsegan.evaluation.batches import load_batches
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.evaluation.task_loading import build_task, load_model_on_device, open_task_source
from sparsegan.models import Classifier, load_model
from sparsegan.runs.identity import (
    fingerprint_model,
    hash_model_weights,
    hash_value,
    have_same_logits,
)
from sparsegan.runs.migrations import upgrade_settings
from sparsegan.runs.records import compute_checksum, reconstruct_image
from sparsegan.runs.run import Run
from sparsegan.runs.schema import Record
from sparsegan.runs.settings import PYTHON_OBJECT, parse_settings
from sparsegan.utils.errors import (
    AmbiguousInputError,
    ConfigError,
    DataError,
    UserError,
    reraise_as_user_error,
)
from sparsegan.utils.usercode import import_object

_PATH_SETTINGS = ("model", "data", "root", "weights", "classes", "mask", "transform", "annotations")


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_device(device: str | torch.device | None = None) -> torch.device:
    """Return `device`, or the default for None. Raise ConfigError if it is not available."""
    if device is None:
        return get_default_device()
    hint = "Pass cpu, cuda, cuda:INDEX or mps."
    with reraise_as_user_error(f"Cannot use device={str(device)!r}", hint, ConfigError):
        resolved = torch.device(device)
        torch.zeros(1, device=resolved).cpu()
    if resolved.type == "cuda" and resolved.index is not None:
        torch.cuda.set_device(resolved)  # a `.cuda()` in the user's model means this device
    return resolved


def restore_settings(run: Run, **overrides: Any) -> AttackSettings:
    """Return the run's settings, with relative paths resolved against its working directory."""
    settings, working_directory = parse_settings(run.config), Path(run.manifest["directory"])
    changes: dict[str, Any] = {}
    for name in _PATH_SETTINGS:
        if spec := getattr(settings, name):
            path = spec.rpartition(":")[0] if ".py:" in spec else spec
            if (working_directory / path).exists():
                changes[name] = str(working_directory / spec)
            elif name == "data" and spec in BUILTIN_DATASETS:  # a local path must not shadow it
                changes[name] = f"{spec}:{settings.split or 'test'}"
    changes |= {name: value for name, value in overrides.items() if value is not None}
    return upgrade_settings(replace(settings, **changes), run.manifest)


def restore_criterion(run: Run, override: Criterion | str | None = None) -> Criterion:
    """Return the run's criterion. A spec `override` replaces its class, but not its options."""
    if isinstance(override, Criterion):
        return override
    spec = override or run.config["criterion"]["class_path"]
    working_directory = Path(run.manifest["directory"])
    if not override and (working_directory / spec.rpartition(":")[0]).is_file():
        spec = str(working_directory / spec)
    hint = "Pass it as --criterion file.py:Class, or as criterion= in Python."
    with reraise_as_user_error(f"Cannot create the run's criterion {spec}", hint, ConfigError):
        cls = import_object(spec) if ":" in spec else resolve_name(spec)
        if not (isinstance(cls, type) and issubclass(cls, Criterion)):
            raise ConfigError(f"criterion: expected a subclass of Criterion, got {spec}.")
        return cls(**run.config["criterion"].get("init_args", {}))


def _validate_specs(settings: AttackSettings, *names: str) -> None:
    for name in names:
        if getattr(settings, name) == PYTHON_OBJECT:
            raise ConfigError(f"This run's {name} was a Python object. Pass its spec as --{name}.")


def _load_unambiguously[T](
    load: Callable[[AttackSettings], T],
    settings: AttackSettings,
    matches_run: Callable[[T, str], bool] = lambda result, option: True,
) -> T:
    """Return `load(settings)`, with each ambiguous option set to a choice that `matches_run`."""
    try:
        return load(settings)
    except AmbiguousInputError as error:
        for choice in error.choices:
            changes: dict[str, Any] = {error.option: choice}
            with suppress(UserError):
                result = _load_unambiguously(load, replace(settings, **changes), matches_run)
                if matches_run(result, error.option):
                    return result
        raise


def restore_task(
    run: Run,
    device: str | torch.device | None = None,
    criterion: Criterion | str | None = None,
    **overrides: Any,
) -> EvaluationTask:
    """Load the run's model on `device`, and its images. `overrides` replace stored settings."""
    settings, device = restore_settings(run, **overrides), resolve_device(device)
    _validate_specs(settings, "model", "data", "transform")
    restored = restore_criterion(run, criterion)

    def load_task(settings: AttackSettings) -> EvaluationTask:
        model = load_model_on_device(settings.model, settings, device, restored.task)
        return build_task(settings, device, model, _open_images(run, settings, model), restored)

    def matches_run(task: EvaluationTask, option: str) -> bool:
        if option == "weights_key":
            return hash_model_weights(task.model) == run.manifest["identity"]["weights"]
        if option == "label_column":
            return hash_value(task.images.labels) == run.manifest["identity"]["labels"]
        fingerprint = fingerprint_model(task.model, task.first_image, task.compute_logits)
        return have_same_logits(run.manifest, fingerprint)

    return _load_unambiguously(load_task, settings, matches_run)


def restore_images(run: Run, data: str | None = None) -> ImageSet:
    """Open the run's images. The model is loaded only if they need its own transform."""
    settings, model = restore_settings(run, data=data), None
    _validate_specs(settings, "data")
    if settings.transform == PYTHON_OBJECT:
        raise ConfigError(
            "This run's transform was a Python object. Set it to file.py:name in config.yaml."
        )
    preprocessing = run.manifest["identity"]["preprocessing"]
    if settings.transform:
        options = ModelOptions(transform=settings.transform, channels=preprocessing["channels"])
        model = load_model(nn.Identity(), options)
    elif "transform" in preprocessing:
        model = load_model(settings.model, settings, task=run.task)
    # The choice of label column is irrelevant, since the callers take the labels from the records.
    images = _load_unambiguously(lambda resolved: _open_images(run, resolved, model), settings)
    if len(images) != len(run.results):
        raise DataError(
            f"Expected {len(run.results)} images in {settings.data}, got {len(images)}."
        )
    return images


def _open_images(run: Run, settings: AttackSettings, model: Classifier | None) -> ImageSet:
    """Open the images with the stored preprocessing, even if the model's has changed."""
    if isinstance(settings.data, str):
        source = open_task_source(settings, "test", run.task)
    else:  # a Dataset from the Python API
        normalization = Normalization(settings.mean or [0.0], settings.std or [1.0])
        source, _ = read_dataset(settings.data, settings, normalization, run.task)
    options = dict(run.manifest["identity"]["preprocessing"])
    options["size"] = options["size"] and tuple(options["size"])
    options["transform"] = model.preprocess.transform if model and "transform" in options else None
    indices = select_indices(source, settings)
    if exclusion := run.training_exclusion:  # stored, since the weights may be unavailable
        indices = [index for index in exclusion["positions"] if index < len(source.ids)]
    elif run.config["data"] == PYTHON_OBJECT:  # a Dataset's ids are its indices
        indices = [index for index in map(int, run.results["id"]) if index < len(source.ids)]
    if not indices:
        raise DataError(f"{settings.data} contains none of this run's images.")
    return ImageSet(source, indices, Preprocess(**options))


def iter_image_pairs(
    run: Run, images: ImageSet, indices: set[int] | None = None
) -> Iterator[tuple[list[Record], Tensor, Tensor]]:
    """Yield batches of fooled records, with their original and adversarial uint8 images."""
    fooled = (record for record in run.iter_records(indices) if record["status"] == "fooled")
    for group in batched(fooled, 64, strict=False):
        records_by_index = {record["index"]: record for record in group}
        for batch in load_batches(images, list(records_by_index)):
            records = [records_by_index[index] for index in batch.indices]
            if batch.error:
                raise DataError(f"Cannot read {records[0]['id']}: {batch.error}")
            for record, image in zip(records, batch.images, strict=True):
                if compute_checksum(image) != record["checksum"]:
                    raise DataError(f"The image {record['id']} has changed since the run.")
            adversarial = map(reconstruct_image, batch.images, records, strict=True)
            yield records, batch.images, torch.stack(list(adversarial))
