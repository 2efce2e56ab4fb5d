"""Upgrade stored runs to the current format when they are read. The files are never modified.

Format 1 measured sizes in pixels only, and stored an image's flags only in its note. It and the
earliest runs of format 2 lack visibility, robust accuracy by size, and the improvement history.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from sparsegan import attacks
from sparsegan.attacks import sizes
from sparsegan.config import AttackSettings, Task
from sparsegan.data.builtin import BUILTIN_DATASETS
from sparsegan.data.columns import NO_LABELS
from sparsegan.data.splits import ALL_SPLITS
from sparsegan.engine import Flag
from sparsegan.engine.problem.units import Units
from sparsegan.runs.schema import MISCLASSIFICATION, Manifest, Record, StoredConfig
from sparsegan.runs.tables import drop_history
from sparsegan.utils.errors import reraise_as_user_error

_LABELLED_METRICS = ("clean_accuracy", "precision_before", "recall_before", "f1_before",
                     "precision_after", "recall_after", "f1_after")  # fmt: skip
# The values that `harden` used before these keys were part of its identity.
_HARDEN_IDENTITY_DEFAULTS = {"pixel_factor": 3, "noise_pixels": 0, "check_budget": 500,
                             "max_recall_drop": 0.1, "stratified": False}  # fmt: skip
# Formats 1 and 2 stored these sentences instead of codes. A resumed run may
# have both.
_LEGACY_FLAGS = {
    "the model's output or gradient is not finite": Flag.NOT_FINITE,
    "gradient vanished": Flag.GRADIENT_VANISHED,
    "a step in the model hides part of the image from its gradient": Flag.GRADIENT_MASKED,
    "no change moved the model's answer": Flag.CONSTANT_OUTPUT,
    "the budget is too small for a single try": Flag.BUDGET_TOO_SMALL,
    "a success did not hold when it was checked again": Flag.NOT_REPRODUCIBLE,
    "the mask lets no pixel change": Flag.EMPTY_MASK,
    "its target is its label": Flag.TARGET_IS_LABEL,
    "the budget of passes ran out": Flag.BUDGET_EXHAUSTED,
    "the steps ran out": Flag.STEPS_EXHAUSTED,
    "the steps, or the pixels with a gradient, ran out": Flag.STEPS_OR_PIXELS_EXHAUSTED,
    "the pixels and corner colours ran out": Flag.CANDIDATES_EXHAUSTED,
    "the random draws ran out": Flag.DRAWS_EXHAUSTED,
    "the attack function returned no success": Flag.FUNCTION_FAILED,
    "searched without gradients": Flag.GRADIENT_FREE,
    "needed more than the map's amplitudes": Flag.AMPLITUDE_RAISED,
    "black-box search won": Flag.IMPROVED_BY_QUERIES,
    "black-box search won by half or more": Flag.IMPROVED_BY_QUERIES,
    "the last half of the passes lowered the count by up to 10%": Flag.LATE_DECREASE_SMALL,
    "the last half of the passes lowered the count by 10% to 25%": Flag.LATE_DECREASE_MEDIUM,
    "the last half of the passes lowered the count by over 25%": Flag.LATE_DECREASE_LARGE,
}


def upgrade_manifest(stored: dict[str, Any]) -> Manifest:
    """Add the keys that older manifests lack. `format_version` remains the stored one."""
    manifest = {"first_logits": [], "perturbed_logits": [], "model_code": None, **stored}
    identity = stored["identity"]
    if "attack" in identity:
        identity["attack"].setdefault("unit", "pixels")
        manifest["identity"] = {
            "criterion": {"name": MISCLASSIFICATION},
            "annotations": None,
            **identity,
        }
        manifest.setdefault("task", Task.CLASSIFICATION.value)
    elif "training images" in identity:
        manifest["identity"] = _HARDEN_IDENTITY_DEFAULTS | identity
    for key in stored.keys() & {"model_code", "attack_code"}:
        # Only some bytecode hashes have a `+SUFFIX`. Without it, all of them are comparable.
        manifest[key] = stored[key] and stored[key].partition("+")[0]
    return cast(Manifest, manifest)


def upgrade_config(stored: dict[str, Any], version: int) -> StoredConfig:
    config = {"weights_key": None, "resize_inside": False, "require": None, **stored}
    config.setdefault("criterion", {"class_path": MISCLASSIFICATION, "init_args": {}})
    if version == 1 and config["data"] in BUILTIN_DATASETS:  # such a name was never a path
        config["data"] = f"{config['data']}:test"
    if version < 3 and config["model"] == "cifar10-hardened":  # that name now has other weights
        config["model"] = "cifar10-hardened-v1"
    return cast(StoredConfig, config)


def upgrade_settings(settings: AttackSettings, manifest: Manifest) -> AttackSettings:
    """Set the options under which the data at `settings.data` is read as the run read it."""
    if manifest["preflight"]["accuracy"] is None:  # a later release may find a label file
        settings = replace(settings, label_column=NO_LABELS)
    if manifest["format_version"] > 1:
        return settings
    # Numeric labels were class indices, unless the classes had numeric names of their own.
    names = manifest["class_names"]
    if not settings.classes and all(x == str(i) for i, x in enumerate(names) if x.isdigit()):
        is_imagenet = len(names) == 1000 and names[0].startswith("tench")
        settings = replace(settings, label_offset=0, classes="imagenet" if is_imagenet else None)
    # Only Keras's archives had splits, and 16-bit files were always scaled from the full range.
    path = Path(settings.data)
    if path.suffix.lower() == ".npz" and path.is_file():
        with reraise_as_user_error(f"Cannot read {path}"), np.load(path) as archive:
            return settings if "x_test" in archive else replace(settings, split=ALL_SPLITS)
    return replace(settings, split=ALL_SPLITS, bits=16) if path.exists() else settings


def upgrade_summary(summary: dict[str, Any], version: int) -> dict[str, Any]:
    if version > 1:
        return summary
    averages = {f"{name}_size": summary[f"{name}_pixels"] for name in ("mean", "median")}
    undefined = {} if summary["labelled"] else dict.fromkeys(_LABELLED_METRICS)
    return {**summary, "unit": "pixels", "records_digest": None, **averages, **undefined}


def get_tested_sizes(summary: Mapping[str, Any], attack_options: Mapping[str, Any]) -> range:
    """Return the stored tested sizes, or else those that follow from the attack."""
    if "tested_sizes" in summary:
        return sizes.deserialize_size_range(summary["tested_sizes"])
    if summary["attack"] in ("FGSM", "IFGSM", "CarliniWagner", "DeepFool"):
        return sizes.NO_SIZE
    if summary["attack"] in ("ATOA", "OnePixelScan") or "pixels" in attack_options:
        return sizes.make_single_size_range(attack_options.get("pixels", 1))
    return sizes.ANY_SIZE[attack_options.get("enough", 1) - 1 :]


def get_reported_sizes(summary: Mapping[str, Any], tested_sizes: range) -> tuple[int, ...]:
    """Return the stored reported sizes, or else the defaults for the run's input shape."""
    if "tested_sizes" in summary:
        return tuple(map(int, summary["robust_accuracy_at"]))
    unit_count = Units(summary["unit"], summary["preflight"]["input_shape"]).total
    return sizes.select_reported_sizes(sizes.get_default_sizes(unit_count), tested_sizes)


def upgrade_attack_options(attack_name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return a stored attack's options and `map`, with the defaults of options added since."""
    attack_class = getattr(attacks, attack_name, None)
    defaults = {
        field.name: field.default
        for field in (fields(attack_class) if attack_class else ())
        if isinstance(field.default, str | int | float) and field.name != "compile"
    }
    upgraded = defaults | options
    if not upgraded.get("map"):  # format 1 stored this default, which only a map uses
        upgraded.pop("percentiles", None)
    return upgraded


def upgrade_table(table: pd.DataFrame, version: int) -> pd.DataFrame:
    table = drop_history(table)
    table = table if "visibility" in table else table.assign(visibility=np.nan)
    if version > 1:
        return table
    # An error row's prediction may come from NaN logits, and no metric included it.
    predictions = table["clean_prediction"].mask(table["status"] == "error")
    return table.assign(clean_prediction=predictions, size=table["pixels"])


def upgrade_flag_counts(counts: Mapping[str, int]) -> Counter[str]:
    """Return the image count of each flag, with stored sentences replaced by codes."""
    upgraded = Counter[str]()
    for flag, count in counts.items():
        upgraded[_LEGACY_FLAGS.get(flag, flag)] += count
    return upgraded


def upgrade_record(record: Record, version: int) -> Record:
    """Return the record with flag codes. Measurements that the run did not store stay absent."""
    if version == 1:
        flags = record["note"].split("; ") if record["note"] else []
        record = {**record, "size": record["pixels"], "flags": flags}
        if record["status"] == "resisted" and record["target"] == record["label"]:
            record["status"] = "skipped"
    codes = (str(_LEGACY_FLAGS.get(flag, flag)) for flag in record["flags"] or ())
    return {**record, "flags": list(dict.fromkeys(codes))}


def upgrade_statuses(table: pd.DataFrame, version: int) -> pd.DataFrame:
    """Correct the status `resisted` of the images that format 1 did not evaluate."""
    if version > 1:
        return table
    is_resisted = table["status"] == "resisted"
    has_vanished_gradient = table["note"].fillna("").str.contains("gradient vanished")
    is_target_label = (table["target"] == table["label"]).fillna(False)
    status = table["status"].mask(is_resisted & has_vanished_gradient, "error")
    return table.assign(status=status.mask(is_resisted & is_target_label, "skipped"))
