"""Build the per-image records of a run, with a sparse encoding of each perturbation."""

import hashlib
import re
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparsegan.attacks import Result
from sparsegan.distortion.ssim import MIN_SIDE, compute_ssim
from sparsegan.distortion.visibility import compute_visibility
from sparsegan.engine.problem.flags import describe_flag
from sparsegan.engine.problem.units import Units
from sparsegan.runs.schema import CRITERION_SCHEMA, SCHEMA, Record, Status

MAX_CHUNK_VALUES = 2**24  # of the images that are converted to floats at once


def compute_checksum(image: Tensor | np.ndarray) -> str:
    array = image if isinstance(image, np.ndarray) else image.numpy()
    return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()[:16]


def get_image_path(index: int, image_id: str, label: int | None) -> str:
    """Return a unique, portable path in the directory of the class `label`, or else in `all`."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PurePosixPath(image_id).stem)[:60]
    return f"images/{'all' if label is None else label}/{index:06d}-{stem}.png"


def reconstruct_image(original: Tensor, record: Record) -> Tensor:
    """Return the adversarial image: `original` with the record's perturbation applied."""
    values = original.numpy().flatten()
    values[np.frombuffer(record["where"], "<u4")] = np.frombuffer(record["to"], np.uint8)
    return torch.from_numpy(values).view(original.shape)


def measure_rows(originals: Tensor, images: Tensor, unit: str = "pixels") -> list[Record]:
    """Return the result of `measure_perturbations` as one dict per image."""
    columns = measure_perturbations(originals, images, unit)
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def measure_successes(result: Result, unit: str) -> dict[str, Tensor]:
    """Return `measure_perturbations` of the fooled images of a result on uint8 images."""
    originals, images = result.originals[result.success], result.images[result.success]
    return measure_perturbations(originals, images, unit)


def measure_perturbations(originals: Tensor, images: Tensor, unit: str) -> dict[str, Tensor]:
    """Compute norms, PSNR, SSIM and visibility on the device of two uint8 `(N, C, H, W)` batches.

    Returns:
        A CPU tensor `(N,)` for each column of the run's schema that applies. Empty if `N` is 0.
    """
    if not len(images):
        return {}
    chunks = [_measure_chunk(*pair, unit) for pair in _split_pairs(originals, images)]
    return {name: torch.cat([chunk[name] for chunk in chunks]).cpu() for name in chunks[0]}


def _split_pairs(originals: Tensor, images: Tensor) -> list[tuple[Tensor, Tensor]]:
    chunk_size = max(MAX_CHUNK_VALUES // images.shape[1:].numel(), 1)
    return list(zip(originals.split(chunk_size), images.split(chunk_size), strict=True))


def _measure_chunk(originals: Tensor, images: Tensor, unit: str) -> dict[str, Tensor]:
    magnitude = (images.float() - originals).abs_()
    l2 = magnitude.square().sum((1, 2, 3)).sqrt() / 255
    columns = {
        "pixels": magnitude.amax(1).count_nonzero((1, 2)),
        "values": magnitude.count_nonzero((1, 2, 3)),
        "size": Units(unit, images.shape[1:]).count_changed(magnitude),
        "l2": l2,
        "linf": magnitude.amax((1, 2, 3)).long(),
        "psnr": 10 * (images.shape[1:].numel() / l2**2).log10(),
        "visibility": compute_visibility(originals, images),
    }
    if min(images.shape[2:]) >= MIN_SIDE:
        columns["ssim"] = compute_ssim(originals, images)
    return columns


def has_valid_logits(result: Result) -> Tensor:
    """Return a bool tensor `(N,)`: true where the clean outputs and their margin are valid."""
    return result.clean_logits.amax(1).isfinite() & ~result.clean_margin.isnan()


def compute_statuses(result: Result, labels: Tensor | None, targets: Tensor | None) -> Tensor:
    """Return each image's `Status` value, shape `(N,)`."""
    status = torch.where(result.error, Status.error.value, Status.resisted.value)
    if targets is not None:
        status[(targets == labels) & has_valid_logits(result)] = Status.skipped
    status[result.misclassified] = Status.misclassified
    status[result.success] = Status.fooled
    return status


def build_error_record(
    index: int, image_id: str, label: int | None, image: Tensor | None, reason: str
) -> Record:
    """Return the record of an unreadable image, or of one on which the model raised."""
    checksum = None if image is None else compute_checksum(image)
    identifiers = {"index": index, "id": image_id, "checksum": checksum}
    return {**identifiers, "label": label, "status": "error", "flags": [reason], "note": reason}


def build_table(
    result: Result,
    labels: Tensor | None,
    targets: Tensor | None,
    measurements: dict[str, Tensor],
    other_columns: dict[str, list[Any]],
) -> pa.Table:
    """Return a row in the run's schema for each image of a CPU result on uint8 images.

    The table is built column by column, since Python work for each image holds the GIL.

    Args:
        labels: Class indices `(N,)`. If None, the table has margins instead of predictions.
        measurements: From `measure_successes`.
        other_columns: Those that the result does not determine, such as `index` and `id`.
    """
    row_count, statuses = len(result.success), compute_statuses(result, labels, targets).tolist()
    status_names = {status.value: status.name for status in Status}
    columns: dict[str, Any] = {
        **other_columns,
        "label": labels,
        "target": targets,
        "forwards": result.forwards,
        "backwards": result.backwards,
        "status": [status_names[code] for code in statuses],
        "checksum": list(map(compute_checksum, result.originals.numpy())),
        "flags": [[] for _ in range(row_count)],
    }
    for flag, is_flagged in result.flags.items():
        for row_index in is_flagged.nonzero()[:, 0].tolist():
            columns["flags"][row_index].append(str(flag))
    columns["note"] = ["; ".join(map(describe_flag, flags)) or None for flags in columns["flags"]]

    has_prediction = has_valid_logits(result)
    for prefix in ("clean_", ""):
        logits, margin = (getattr(result, prefix + x)[has_prediction] for x in ("logits", "margin"))
        values = {"margin": margin}
        if labels is not None:
            values = {"prediction": logits.argmax(1), "confidence": logits.softmax(1).amax(1)}
        columns |= _scatter_rows({prefix + name: x for name, x in values.items()}, has_prediction)

    success = result.success
    improvements = [result.improvements[index] for index in success.nonzero()[:, 0].tolist()]
    fooled_columns = {
        **measurements,
        **_encode_perturbations(result.originals[success], result.images[success]),
        "improved_at": [[passes for passes, _ in steps] for steps in improvements],
        "improved_to": [[size for _, size in steps] for steps in improvements],
    }
    columns |= _scatter_rows(fooled_columns, success)
    schema = CRITERION_SCHEMA if labels is None else SCHEMA
    arrays = [_convert_column(name, columns.get(name), row_count) for name in schema.names]
    return pa.Table.from_arrays(arrays, schema=schema)


def _convert_column(name: str, values: Any, row_count: int = 0) -> pa.Array:
    """Return `values` with the schema's type for `name`, or `row_count` nulls if it is None."""
    dtype = CRITERION_SCHEMA.field(name).type
    if values is None:
        return pa.nulls(row_count, dtype)
    if torch.is_tensor(values):
        return pa.array(values.numpy()).cast(dtype)
    return values if isinstance(values, pa.Array) else pa.array(values, dtype)


def _scatter_rows(columns: dict[str, Any], mask: Tensor) -> dict[str, pa.Array]:
    """Put each column's values in the rows where `mask` is true, and nulls in the others."""
    indices = pa.array((mask.cumsum(0) - 1).numpy(), mask=~mask.numpy())
    return {name: _convert_column(name, values).take(indices) for name, values in columns.items()}


def _encode_perturbations(originals: Tensor, images: Tensor) -> dict[str, list[bytes]]:
    """Return the columns `where` and `to`, from which `reconstruct_image` restores each image."""
    columns: dict[str, list[bytes]] = {"where": [], "to": []}
    value_count = images.shape[1:].numel()
    for original_chunk, image_chunk in _split_pairs(originals, images):
        values = image_chunk.numpy().ravel()
        indices = np.flatnonzero(values != original_chunk.numpy().ravel())
        offsets, new_values = (indices % value_count).astype("<u4"), values[indices]
        bounds = indices.searchsorted(np.arange(len(image_chunk) + 1) * value_count)
        for start, stop in pairwise(bounds.tolist()):
            columns["where"].append(offsets[start:stop].tobytes())
            columns["to"].append(new_values[start:stop].tobytes())
    return columns
