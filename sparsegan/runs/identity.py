"""Identities and fingerprints, which decide whether a run can resume or merge with another."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from sparsegan.attacks import Attack
from sparsegan.criteria import Criterion
from sparsegan.data import ImageSet
from sparsegan.data.masks import Masks
from sparsegan.models import Classifier
from sparsegan.models.onnx import OnnxModel
from sparsegan.runs.run import Run
from sparsegan.runs.schema import AttackIdentity, ModelFingerprint, TrainingIdentity
from sparsegan.runs.settings import serialize_criterion
from sparsegan.utils.code import hash_code, is_same_code
from sparsegan.utils.weights import hash_weights

STORED_LOGIT_COUNT = 16
IMPULSE_NOISE_FRACTIONS = (0.002, 0.01, 0.05, 0.25)  # of a probe's pixels, set to 0 or 255
DENSE_NOISE_AMPLITUDES = (2, 8, 32)  # in 8-bit intensity steps
MAX_PROBE_BATCH_VALUES = 2**22


def hash_value(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def hash_model_weights(model: Classifier) -> str | None:
    """An ONNX model is hashed by its file, since its torch weights depend on the converter."""
    return model.file_digest if isinstance(model.net, OnnxModel) else hash_weights(model.net)


def generate_probes(image: Tensor) -> Iterator[Tensor]:
    """Yield a uint8 image, then copies with sparse or dense noise, to which a defence reacts.

    Runs store the probes' logits, so the sequence of random numbers must not change.
    """
    rng, original = np.random.RandomState(0), image.numpy()
    yield image
    for fraction in IMPULSE_NOISE_FRACTIONS * 2:
        pixel_count, probe = original[0].size, original.copy()
        mask = rng.permutation(pixel_count).reshape(original.shape[1:]) <= fraction * pixel_count
        for plane in probe:
            plane[mask] = 255 * rng.randint(2, size=plane.shape)[mask]
        yield torch.from_numpy(probe)
    for amplitude in DENSE_NOISE_AMPLITUDES:
        probe, deltas = original.copy(), np.array([-amplitude, amplitude], np.int16)
        for plane in probe:
            plane[:] = (plane + rng.choice(deltas, plane.shape)).clip(0, 255)
        yield torch.from_numpy(probe)


def fingerprint_model(
    model: Classifier, image: Tensor, compute_logits: Callable[[Tensor], Tensor]
) -> ModelFingerprint:
    """Return the hash of the model's code, and its logits on the probes of `image`."""
    batch_size = max(MAX_PROBE_BATCH_VALUES // image.numel(), 1)
    batches = batched(generate_probes(image), batch_size, strict=False)
    logits = torch.cat([compute_logits(torch.stack(batch)) for batch in batches])
    clean, *perturbed = logits.nan_to_num(0, 0, 0)[:, :STORED_LOGIT_COUNT].tolist()
    code_hash = hash_model_code(model)
    return {"first_logits": clean, "perturbed_logits": perturbed, "model_code": code_hash}


def hash_model_code(model: Classifier) -> str | None:
    return model.file_digest or hash_code(model.net)


def hash_attack_code(attack: Attack) -> str | None:
    """Hash a user's attack class, and the functions among the attack's options."""
    functions = (x for x in vars(attack).values() if callable(x) and not isinstance(x, nn.Module))
    return hash_code((type(attack), *functions))


def _are_logits_close(first: list[float], second: list[float]) -> bool:
    """Compare with a tolerance that allows for different devices."""
    tolerance = 0.01 * np.abs(first).max() + 1e-6
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=tolerance)


def have_same_logits(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two fingerprints of the same image agree on the probes that both have."""
    rows = (filter(None, [x["first_logits"], *x["perturbed_logits"]]) for x in (first, second))
    return all(_are_logits_close(*pair) for pair in zip(*rows, strict=False))


def describe_fingerprint_mismatch(
    first: Mapping[str, Any], second: Mapping[str, Any]
) -> str | None:
    """Return the first difference between two fingerprints as a noun phrase, or None."""
    if not have_same_logits(first, second):
        return "a model that returns other logits"
    for component in ("model", "attack", "criterion"):
        if not is_same_code(first.get(f"{component}_code"), second.get(f"{component}_code")):
            return f"other {component} code"
    return None


def build_criterion_identity(criterion: Criterion) -> dict[str, Any]:
    """Return the `name` and options. A user's class is named without its file or module."""
    spec = serialize_criterion(criterion)
    is_builtin = spec["class_path"].startswith("sparsegan.")
    return {
        **spec["init_args"],
        "name": spec["class_path"] if is_builtin else type(criterion).__name__,
    }


def build_attack_identity(
    config: Mapping[str, Any],
    attack: Attack,
    model: Classifier,
    images: ImageSet,
    targets: Sequence[int] | None,
    masks: Masks | None,
    criterion: Criterion,
    annotation_digest: str | None,
) -> AttackIdentity:
    network = getattr(attack, "map", None)
    ignored = {"chunk", "compile", "static_shapes", "at"} | ({"distortion"} if network else set())
    options = {"name": config["attack"]["class_path"], **config["attack"]["init_args"]}
    # The config may leave these two for the attack to resolve.
    options |= {"eps": attack.eps, "hidden": getattr(attack, "hidden", None) or None}
    options = {name: _strip_file_path(x) for name, x in options.items() if name not in ignored}
    setting_names = ("limit", "skip", "shuffle", "seed", "targets", "mean", "std", "save_images",
                     "bits", "output", "resize_inside")  # fmt: skip
    identity = {
        "attack": options | ({"at": attack.at} if attack.at else {}),
        "criterion": build_criterion_identity(criterion),
        "annotations": annotation_digest,
        "map": network and hash_weights(network),
        "weights": hash_model_weights(model),
        "preprocessing": images.preprocess.to_dict(),
        **{name: config[name] for name in setting_names},
        "data": images.compute_digest(),
        "labels": hash_value(images.labels),
        "target column": hash_value(targets),
        "mask": masks and masks.compute_digest(),
    }
    return cast(AttackIdentity, identity)


def _strip_file_path(value: Any) -> Any:
    """Return `name` for `file.py:name`. The file may move, and its code is hashed instead."""
    return value.rpartition(".py:")[2] if isinstance(value, str) else value


def build_training_identity(
    config: Mapping[str, Any], images: ImageSet, steps: int
) -> TrainingIdentity:
    return {
        "model": config["model"],
        "seed": config["seed"],
        "batch_size": config["batch_size"],
        "steps": steps,
        "data": images.compute_digest(),
        "labels": hash(tuple(images.labels or ())),
    }


def _list_label_columns(first: Run, second: Run) -> list[str]:
    """In unlabelled runs, `label` is the model's own prediction, and is not compared."""
    return ["label"] if first.summary["labelled"] or second.summary["labelled"] else []


def list_run_differences(first: Run, second: Run) -> list[str]:
    """Return the names of the differences that prevent merging two runs' per-image results."""
    old, new = first.manifest, second.manifest
    columns = ["checksum", *_list_label_columns(first, second)]
    have_same_images = first.results[columns].equals(second.results[columns])
    is_equal = {
        "model": old["identity"]["weights"] == new["identity"]["weights"]
        and is_same_code(old["model_code"], new["model_code"])
        and (not have_same_images or have_same_logits(old, new)),
        "images": have_same_images,
        "criterion": first.criterion == second.criterion
        and is_same_code(old.get("criterion_code"), new.get("criterion_code")),
        "annotations": old["identity"]["annotations"] == new["identity"]["annotations"],
        "targets": not have_same_images or first.results["target"].equals(second.results["target"]),
        "mask": _have_same_masks(first, second),
        "unit": first.unit == second.unit,
        "eps": (first.eps, first.is_imperceptible) == (second.eps, second.is_imperceptible),
        "kappa": old["identity"]["attack"]["kappa"] == new["identity"]["attack"]["kappa"],
    }
    return [name for name in is_equal if not is_equal[name]]


def differ_by_exclusion(first: Run, second: Run) -> bool:
    """Return whether the runs selected the same images, but excluded different training images."""
    data_digests, selection_digests = set(), set()
    for run in (first, second):
        data_digest, exclusion = run.manifest["identity"]["data"], run.training_exclusion
        data_digests.add(data_digest)
        selection_digests.add(exclusion["selection_digest"] if exclusion else data_digest)
    return len(selection_digests) == 1 < len(data_digests)


def _have_same_masks(first: Run, second: Run) -> bool:
    """Return whether the mask digests match, as stored or before the exclusion of images."""
    stored_digests, selection_digests = set(), set()
    for run in (first, second):
        mask_digest, exclusion = run.manifest["identity"]["mask"], run.training_exclusion
        stored_digests.add(mask_digest)
        selection_digests.add((exclusion and exclusion["selection_mask_digest"]) or mask_digest)
    return len(stored_digests) == 1 or (
        len(selection_digests) == 1 and differ_by_exclusion(first, second)
    )


def find_shared_rows(first: Run, second: Run) -> tuple[np.ndarray, np.ndarray]:
    """Return the aligned row indices of the images in both runs, which have the same selection."""
    if not differ_by_exclusion(first, second):
        return np.arange(len(first.results)), np.arange(len(second.results))
    first_ids, second_ids = (pd.Index(run.results["id"]) for run in (first, second))
    return np.flatnonzero(first_ids.isin(second_ids)), np.flatnonzero(second_ids.isin(first_ids))


def _have_same_shared_rows(first: Run, second: Run) -> bool:
    """Return whether the runs share images, and those have the same labels and targets in both."""
    columns = ["id", "target", *_list_label_columns(first, second)]
    if first.manifest["identity"]["preprocessing"] == second.manifest["identity"]["preprocessing"]:
        columns.append("checksum")  # `limit` may have added images that no digest covers
    first_rows, second_rows = (
        run.results[columns].iloc[indices].reset_index(drop=True)
        for run, indices in zip((first, second), find_shared_rows(first, second), strict=True)
    )
    return not first_rows.empty and first_rows.equals(second_rows)


def are_runs_comparable(first: Run, second: Run) -> bool:
    """Return whether two runs, possibly of different models, have the same data and threat model.

    The models' preprocessing may differ, but not their input shape. Runs that
    `differ_by_exclusion` are compared on their shared images.
    """
    differences = set(list_run_differences(first, second)) - {"model"}
    if differences != {"images"}:
        return not differences
    if first.manifest["preflight"]["input_shape"] != second.manifest["preflight"]["input_shape"]:
        return False
    if differ_by_exclusion(first, second):
        return _have_same_shared_rows(first, second)
    old, new = first.manifest["identity"], second.manifest["identity"]
    have_same_source = (old["data"], old["labels"]) == (new["data"], new["labels"])
    return have_same_source and first.results["target"].equals(second.results["target"])
