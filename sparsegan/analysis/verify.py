"""Verify the stored results of a finished run against the model, the data and the PNG files."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from sparsegan.analysis.verify_margins import MarginVerifier
from sparsegan.criteria.classification import compute_class_margin
from sparsegan.data import ImageDecodeError, Preprocess
from sparsegan.engine.problem.criterion import estimate_logit_noise
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.batches import DecodedBatch
from sparsegan.evaluation.inference import compute_exact_logits
from sparsegan.evaluation.isolation import QUERY_LIMIT_NOTE
from sparsegan.evaluation.stored_metrics import iter_expected_metrics
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.runs.identity import (
    build_criterion_identity,
    fingerprint_model,
    hash_model_code,
    hash_model_weights,
    have_same_logits,
)
from sparsegan.runs.records import compute_checksum, measure_rows, reconstruct_image
from sparsegan.runs.run import RECORDS_FILE, RESULTS_FILE, Run, find_orphaned_images
from sparsegan.runs.schema import Record
from sparsegan.runs.settings import PYTHON_OBJECT
from sparsegan.utils.code import hash_code, is_same_code
from sparsegan.utils.errors import UserError, is_out_of_memory
from sparsegan.utils.files import hash_file, read_text
from sparsegan.utils.formatting import format_count

PERTURBATION_COLUMNS = ("where", "to", "pixels", "values", "l2", "linf", "visibility", "file")


def _is_close(stored: Any, expected: Any, tolerance: float = 1e-6) -> bool:
    if isinstance(stored, dict) and isinstance(expected, dict):
        have_same_keys = stored.keys() == expected.keys()
        return have_same_keys and all(_is_close(stored[key], expected[key]) for key in expected)
    if isinstance(stored, list) and isinstance(expected, list):
        return len(stored) == len(expected) and all(map(_is_close, stored, expected, strict=True))
    if isinstance(stored, float) and isinstance(expected, float):
        return math.isclose(stored, expected, rel_tol=tolerance, abs_tol=tolerance)
    return bool(stored == expected)


def _compute_logits(task: EvaluationTask, images: Tensor) -> Tensor:
    """Return `task.compute_logits(images)`, but raise on out of memory, which is no mismatch."""
    logits = task.compute_logits(images)
    for index in logits.isnan().all(1).nonzero()[:, 0].tolist():
        try:
            image = images[index, None]
            logits[index] = compute_exact_logits(task.model, image, task.device, task.criterion)[0]
        except UserError as error:
            if is_out_of_memory(error):
                raise
    return logits


def iter_mismatches(run: Run, task: EvaluationTask) -> Iterator[str]:
    """Yield a message for each stored result that `task` or the records contradict."""
    yield from _check_files(run)
    if hash_model_weights(task.model) != run.manifest["identity"]["weights"]:
        yield "the model's weights have changed"
    is_same_criterion = build_criterion_identity(task.criterion) == run.criterion
    if not is_same_criterion or not is_same_code(
        run.manifest.get("criterion_code"), hash_code(type(task.criterion))
    ):
        yield "the criterion has changed"
        return
    if run.results["index"].tolist() != list(range(len(task.images))):
        yield f"the data has {len(task.images)} images, and the run {len(run.results)} records"
        return
    if task.compute_annotation_digest() != run.manifest["identity"]["annotations"]:
        yield "the annotations have changed"
    verifier = None if run.is_classification else MarginVerifier(run, task)
    fingerprint = fingerprint_model(task.model, task.first_image, partial(_compute_logits, task))
    if not have_same_logits(run.manifest, fingerprint):
        yield "the model's logits have changed, on the first image or a noisy copy of it"
    for group in batched(run.iter_records(), run.manifest["batch_size"], strict=False):
        records_by_index = {record["index"]: record for record in group}
        for batch in task.iter_batches(list(records_by_index)):
            records = [records_by_index[index] for index in batch.indices]
            for record, message in _check_batch(run, task, batch, records, verifier):
                yield f"{record['id']}: {message}"
    if verifier:
        yield from verifier.check_task_metrics()


def list_unverified_claims(run: Run, task: EvaluationTask) -> list[str]:
    """Return descriptions of the stored results that `iter_mismatches` cannot check."""
    statuses = run.results["status"]
    resisted_count = (statuses == "resisted").sum()
    error_count = ((statuses == "error") & run.results["checksum"].notna()).sum()
    resisted = format_count(resisted_count, "resisted images")
    errors = format_count(error_count, "readable error images")
    has_code_changed = not is_same_code(run.manifest["model_code"], hash_model_code(task.model))
    is_applicable = {
        f"that the attack fails on the {resisted}, which requires rerunning it": resisted_count,
        f"why the {errors} could not be evaluated": error_count,
        "that the attack has the same results on the changed model code": has_code_changed,
        "the images' ids, since the data was a Python object": run.config["data"] == PYTHON_OBJECT,
        "that the weights were hardened on the excluded images": run.training_exclusion,
        "the results of `transfer`": run.read_analysis_results("transfer"),
        "the results of `detect`": run.read_analysis_results("detect"),
        "the baseline of random defects": run.summary.get("random_defects"),
        "passes and seconds": True,
        "the warnings, the preflight results and the report": True,
    }
    return [claim for claim in is_applicable if is_applicable[claim]]


def _check_files(run: Run) -> Iterator[str]:
    """Compare the other files of the run with its records."""
    for name, expected in iter_expected_metrics(run):
        if not _is_close(stored := run.summary.get(name), expected):
            yield f"summary.json: {name} is {stored!s:.200}, but the records give {expected!s:.200}"
    if read_text(run.directory / RESULTS_FILE).splitlines() != run.format_csv().splitlines():
        yield f"{RESULTS_FILE} differs from the records"
    if run.summary.get("records_digest", "") not in (None, hash_file(run.directory / RECORDS_FILE)):
        yield f"{RECORDS_FILE} has changed since the run"
    for path in find_orphaned_images(run.directory, run.results):
        yield f"{path.relative_to(run.directory)} is an adversarial image of no fooled row"


def _check_batch(
    run: Run,
    task: EvaluationTask,
    batch: DecodedBatch,
    records: list[Record],
    verifier: MarginVerifier | None,
) -> Iterator[tuple[Record, str]]:
    if batch.error:
        if records[0]["status"] != "error" or records[0]["checksum"]:
            yield records[0], f"cannot be read: {batch.error}"
        return
    logits = _compute_logits(task, batch.images)
    has_ids = run.config["data"] != PYTHON_OBJECT  # a Dataset's ids are only indices
    fooled_indices, valid_indices = [], []
    for index, (record, image) in enumerate(zip(records, batch.images, strict=True)):
        is_renamed = has_ids and record["id"] != task.images.get_id(record["index"])
        if record["checksum"] is None:
            yield record, "is recorded as unreadable, but can be read"
        elif is_renamed or record["checksum"] != compute_checksum(image):
            yield record, "the original image has changed"
        else:
            is_valid = bool(logits[index].max().isfinite())
            yield from ((record, message) for message in _check_status(record, is_valid))
            if is_valid:
                valid_indices.append(index)
            if record["status"] == "fooled" and record["where"] is not None:
                fooled_indices.append(index)
    if not verifier:
        yield from _check_clean_predictions(task, batch, records, logits, valid_indices)
    elif valid_indices:
        valid = [records[index] for index in valid_indices]
        yield from verifier.check_records(valid, batch.images[valid_indices])
    if fooled_indices:
        fooled, originals = [records[i] for i in fooled_indices], batch.images[fooled_indices]
        images = torch.stack(list(map(reconstruct_image, originals, fooled, strict=True)))
        masks = None if batch.masks is None else batch.masks[fooled_indices]
        if not verifier:
            yield from _check_adversarial_predictions(run, task, fooled, images)
        yield from _check_perturbations(run, task, fooled, originals, images, masks)


def _check_status(record: Record, has_valid_logits: bool) -> Iterator[str]:
    status = record["status"]
    is_perturbed = any(record.get(name) is not None for name in PERTURBATION_COLUMNS)
    if is_perturbed != (status == "fooled") or (is_perturbed and record["where"] is None):
        yield f"is {status}, but records {'a' if is_perturbed else 'no'} perturbation"
    if not has_valid_logits and status != "error":
        yield f"is {status}, but its logits are not finite"


def _check_clean_predictions(
    task: EvaluationTask,
    batch: DecodedBatch,
    records: list[Record],
    logits: Tensor,
    indices: list[int],
) -> Iterator[tuple[Record, str]]:
    """Check the images at `indices` in the batch."""
    labels, targets = task.get_labels_and_targets(batch, logits)
    noise = estimate_logit_noise(logits, VictimModel(task.model, task.shape).dtype).tolist()
    for index in indices:
        label, target = int(labels[index]), None if targets is None else int(targets[index])
        for message in _check_class(records[index], label, target, logits[index], noise[index]):
            yield records[index], message


def _check_class(
    record: Record, label: int, target: int | None, logits: Tensor, noise: float
) -> Iterator[str]:
    """Compare a record's status and classes with the clean image's `logits`."""
    status, prediction = record["status"], record["clean_prediction"]
    if status == "error":
        if logits.max() - logits[label] > noise and record["note"] != QUERY_LIMIT_NOTE:
            yield "is an error, but the model misclassifies it"
        return
    if (label, target) != (record["label"], record["target"]):
        yield f"its label and target are {label, target}"
    if prediction not in range(len(logits)) or logits.max() - logits[prediction] > noise:
        yield f"the clean image is classified as {int(logits.argmax())}"
    confidence = logits.softmax(0).max()
    if not abs(confidence - (record["clean_confidence"] or 0)) <= 1e-3 + noise:
        yield f"its clean confidence is {confidence:.3f}"
    statuses_if_correct = ("skipped",) if label == target else ("fooled", "resisted")
    if status not in (statuses_if_correct if prediction == label else ("misclassified",)):
        yield f"its status cannot be {status}"
    elif status != "fooled" and record["prediction"] != prediction:
        yield f"is {status}, but its prediction has changed"


def _check_adversarial_predictions(
    run: Run, task: EvaluationTask, records: list[Record], images: Tensor
) -> Iterator[tuple[Record, str]]:
    batch_logits = _compute_logits(task, images)
    is_targeted = records[0]["target"] is not None
    classes = torch.tensor([record["target" if is_targeted else "label"] for record in records])
    margins = compute_class_margin(batch_logits, classes) * (1 if is_targeted else -1)
    noise = estimate_logit_noise(batch_logits, VictimModel(task.model, task.shape).dtype)
    for index, (record, logits) in enumerate(zip(records, batch_logits, strict=True)):
        if not margins[index] > run.config["attack"]["init_args"]["kappa"]:
            yield record, "does not fool the model"
        if logits.max() - logits[record["prediction"]] > noise[index]:
            yield record, f"is classified as {int(logits.argmax())}, not {record['prediction']}"
        if abs(logits.softmax(0).max() - record["confidence"]) > 1e-3 + noise[index]:
            yield record, f"its confidence is not {record['confidence']:.3f}"


def _check_perturbations(
    run: Run,
    task: EvaluationTask,
    records: list[Record],
    originals: Tensor,
    images: Tensor,
    masks: Tensor | None,
) -> Iterator[tuple[Record, str]]:
    measurements = measure_rows(originals.to(task.device), images.to(task.device), run.unit)
    for index, record in enumerate(records):
        for name, value in measurements[index].items():
            if name in record and not _is_close(record[name], value, 1e-3):
                yield record, f"{name} is {value}, not {record[name]}"
        if measurements[index]["linf"] > run.eps:
            yield record, f"perturbs a value by more than eps={run.eps}"
        if masks is not None and ((images[index] != originals[index]) & ~masks[index]).any():
            yield record, "perturbs a pixel outside its mask"
        if file := record["file"]:
            try:
                if not Preprocess()(run.directory / file).equal(images[index]):
                    yield record, f"{file} is not the recorded image"
            except ImageDecodeError as error:
                yield record, f"cannot read {file}: {error}"
