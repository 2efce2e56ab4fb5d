"""`sparsegan.verify`, `sparsegan.transfer` and `sparsegan.detect`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

import torch
from torch.utils.data import Dataset, Subset

from sparsegan.analysis import detect as detection
from sparsegan.analysis import transfer as transferability
from sparsegan.analysis.detector import NETWORKS
from sparsegan.analysis.stored import restore_task
from sparsegan.analysis.verify import iter_mismatches, list_unverified_claims
from sparsegan.api.inputs import DataLike, ModelLike, convert_to_dataset, get_model_object
from sparsegan.api.options import ModelKeywords, PathLike
from sparsegan.api.results import Result, RunLike, open_attack_run, to_list
from sparsegan.config import ModelOptions
from sparsegan.config.parser import build_settings
from sparsegan.criteria import Criterion
from sparsegan.reporting import text
from sparsegan.reporting.dashboard import publish_analysis_results
from sparsegan.reporting.pages import write_report
from sparsegan.runs.run import Run
from sparsegan.runs.settings import parse_settings
from sparsegan.utils.errors import ConfigError, UserError, is_out_of_memory
from sparsegan.utils.formatting import format_count
from sparsegan.utils.progress import suppress_lightning_messages

log = logging.getLogger("sparsegan")
MAX_DISPLAYED_MISMATCHES = 20


@dataclass(repr=False)
class Verification(Result):
    """The outcome of `verify`. It is true if there is no mismatch.

    Attributes:
        mismatches: Each stored result that could not be reproduced.
        unverified_claims: What verification cannot check.
    """

    run: Run
    mismatches: list[str]
    unverified_claims: list[str]

    def __bool__(self) -> bool:
        return not self.mismatches

    @property
    def verdict(self) -> str:
        if self.mismatches:
            return f"Verification failed. Mismatches: {len(self.mismatches):,}."
        summary = self.run.summary
        return (
            f"Verified: {format_count(summary['images'], 'images')}, {summary['fooled']:,} fooled."
        )

    def _repr_html_(self) -> str:
        notes = [f"Not checked: {claim}." for claim in self.unverified_claims]
        return self._render_html(notes=self.mismatches[:MAX_DISPLAYED_MISMATCHES] or notes)


@dataclass(repr=False)
class Analysis(Result):
    """The outcome of `transfer` or `detect`.

    Attributes:
        results: The metrics of each model and transform, or of each detector.
        table: The header and the rows of their formatted table.
    """

    results: list[dict[str, Any]]
    table: text.Table
    _verdict: str

    @property
    def verdict(self) -> str:
        return self._verdict

    def _repr_html_(self) -> str:
        return self._render_html({"": self.table})


def _validate_spec(name: str, value: Any) -> str | None:
    if not isinstance(value, str | Path | None):
        raise ConfigError(f"{name}: expected a spec or a path, got {type(value).__name__}.")
    return None if value is None else str(value)


def _convert_model(model: ModelLike | None) -> Any:
    model_object = get_model_object(model)
    return _validate_spec("model", model) if model_object is None else model_object


def _convert_run_data(data: DataLike | None, run: Run) -> Any:
    """Return a spec or a dataset. Subset gives arrays and lists a short `repr` for messages."""
    if isinstance(data, str | Path | None):
        return _validate_spec("data", data)
    dataset = convert_to_dataset(data, parse_settings(run.config))
    return dataset if isinstance(dataset, Dataset) else Subset(dataset, range(len(dataset)))


def verify(
    run: RunLike,
    *,
    model: ModelLike | None = None,
    data: DataLike | None = None,
    weights: PathLike | None = None,
    classes: PathLike | None = None,
    transform: Any = None,
    annotations: PathLike | None = None,
    criterion: Criterion | str | None = None,
    device: str | torch.device | None = None,
) -> Verification:
    """Reload a run's model, data and saved images, and recompute its stored results.

    Args:
        run: A result of `evaluate`, or its run directory.
        model: The run's model, if it has moved or was a Python object.
        data: The run's data, if it has moved or was a Python object.
        weights: The run's state dict, if it has moved.
        classes: Maps the labels of `data` to classes, as in `evaluate`.
        transform: The run's transform, if it has moved or was a Python object.
        annotations: The run's annotations, if they have moved.
        criterion: The run's own criterion, if its class has moved or cannot be imported.
        device: Where the model runs. The default is CUDA if it is available.

    Returns:
        The mismatches. `assert verify(run)` fails if there is one.
    """
    run = open_attack_run(run)
    overrides = {
        "model": _convert_model(model),
        "data": _convert_run_data(data, run),
        "weights": _validate_spec("weights", weights),
        "classes": _validate_spec("classes", classes),
        "transform": transform,
        "annotations": _validate_spec("annotations", annotations),
    }
    try:
        task = restore_task(run, device, criterion, **overrides)
        mismatches = list(iter_mismatches(run, task))
    except (MemoryError, RuntimeError, UserError) as error:
        if not (isinstance(error, MemoryError) or is_out_of_memory(error)):
            raise
        # An uncaught exception would end the command with status 1, which means a mismatch.
        raise UserError(
            f"Out of memory: {run.directory} was not verified. Free memory or set another --device."
        ) from error
    return Verification(run, mismatches, [] if mismatches else list_unverified_claims(run, task))


def transfer(
    run: RunLike,
    model: ModelLike | Sequence[ModelLike] | None = None,
    *,
    through: str | Sequence[str] | None = None,
    data: DataLike | None = None,
    device: str | torch.device | None = None,
    check_accuracy: bool = True,
    **options: Unpack[ModelKeywords],
) -> Analysis:
    """Measure the fooling rate of a run's adversarial images on other models or after transforms.

    The results are added to the run's directory, report and W&B run.

    Args:
        run: A result of `evaluate`, or its run directory.
        model: One or more modules, functions or specs. The default is the run's model.
        through: One or more of "jpeg:QUALITY", "resize:FACTOR", or "file.py:function" for a
            function on float images `(N, C, H, W)` in [0, 1].
        data: The run's data, if it has moved or was a Python object.
        device: Where the models run. The default is CUDA if it is available.
        check_accuracy: Raise if the clean accuracy suggests incorrect preprocessing.
        **options: The fields of `sparsegan.config.ModelOptions`, for each model.

    Returns:
        One result for each model and transform.
    """
    models = [_convert_model(target) for target in to_list(model)]
    transforms = [str(_validate_spec("through", spec)) for spec in to_list(through)]
    if not models and not transforms:
        raise ConfigError("transfer expects --model, --through or both, got neither.")
    run = open_attack_run(run)
    run_data = _convert_run_data(data, run)
    _validate_spec("transform", options.get("transform"))
    model_options = build_settings(ModelOptions, options)
    results = [
        result
        for target in models or [None]
        for result in transferability.transfer(
            run, target, model_options, run_data, check_accuracy, transforms, device
        )
    ]
    write_report(run)
    publish_analysis_results(run)
    rates = ", ".join(text.format_percent(result["fooling_rate"]) for result in results)
    return Analysis(results, text.build_transfer_table(results), f"Fooling rate: {rates}.")


def detect(
    run: RunLike,
    detector: str | Sequence[str] | None = None,
    *,
    limit: int = 5000,
    steps: int | None = None,
    control: bool = False,
    seed: int = 0,
    data: DataLike | None = None,
    device: str | torch.device | None = None,
) -> Analysis:
    """Train detectors to distinguish a run's adversarial images from their originals.

    The results are added to the run's directory, report and W&B run.

    Args:
        run: A result of `evaluate`, or its run directory, with at least 100 fooled images.
        detector: One or more of "cnn", "deep", "srm", "srmq1" and "spam". The default is cnn,
            deep and, if sealwatch is installed, srmq1.
        limit: The maximum number of image pairs.
        steps: The maximum number of training steps of a network, which may stop early.
        control: Pair clean images with clean images. The expected accuracy is 0.5.
        seed: Seeds the split and the training.
        data: The run's data, if it has moved or was a Python object.
        device: Where the networks train. The default is CUDA if it is available.

    Returns:
        The accuracy of each detector on held-out pairs. Chance is 0.5.
    """
    names = [str(name).lower() for name in to_list(detector)]
    if unknown := [name for name in names if name not in detection.DETECTORS]:
        expected = ", ".join(detection.DETECTORS)
        raise ConfigError(f"detector: expected any of {expected}, got {unknown[0]!r}.")
    run = open_attack_run(run)
    run_data = _convert_run_data(data, run)
    if not names and not find_spec("sealwatch"):
        log.warning("Skipping srmq1, which needs: pip install sealwatch")
        names = [*NETWORKS]
    results = []
    for name in names or [*NETWORKS, "srmq1"]:
        with suppress_lightning_messages():
            results.append(
                detection.detect(run, name, limit, steps, control, seed, run_data, device)
            )
        log.info("%s: %s", name, text.format_percent(results[-1]["accuracy"]))
        write_report(run)
    publish_analysis_results(run)
    table = text.build_detection_table(run.read_analysis_results("detect"))
    return Analysis(results, table, text.format_detectability(run))
