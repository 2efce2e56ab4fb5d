"""Measure a model before and after hardening, on the test images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparsegan.attacks import Attack, Audit, GreedySwap
from sparsegan.data import ImageSet
from sparsegan.data.names import format_truncated_list
from sparsegan.evaluation.paired import compute_paired_accuracy
from sparsegan.evaluation.recall import count_confusions, find_recall_drops, summarize_classes
from sparsegan.jobs.harden_callbacks import Columns
from sparsegan.training.robustness import (
    build_check_attack,
    get_adversarial_sizes,
    run_attack_quietly,
)
from sparsegan.utils.errors import ModelSetupError

_ACCURACY_DROP_WARNING_THRESHOLD = 0.1


def list_comparison_attacks(attack: Attack, check_budget: int) -> list[Attack]:
    """Return `attack`, followed by the check attack unless `attack` is at least as strong."""
    is_restricted = attack.kappa or getattr(attack, "distortion", None)
    budget = getattr(attack, "budget", None) or check_budget
    if type(attack) in (GreedySwap, Audit) and budget >= check_budget and not is_restricted:
        return [attack]
    return [attack, build_check_attack(attack.at or (), check_budget, attack.eps, attack.unit)]


def attack_test_batch(
    attacks: Sequence[Attack], model: nn.Module, images: Tensor, labels: Tensor
) -> dict[str, Tensor]:
    """Return each image's minimum adversarial size over `attacks`, and whether all failed."""
    results = [run_attack_quietly(attack, model, images, labels) for attack in attacks]
    errors = torch.stack([result.error for result in results])
    sizes = torch.stack([get_adversarial_sizes(result) for result in results])
    return {
        "size": sizes.where(~errors | errors.all(0), torch.inf).amin(0),
        "error": errors.all(0),
        "prediction": results[0].clean_logits.argmax(1),
        "passes": torch.stack([result.forwards + result.backwards for result in results]).sum(0),
    }


@dataclass
class Comparison:
    """The summary entries and notes that compare the original and the hardened model."""

    entries: dict[str, Any]
    notes: list[str]


def compare_results(
    images: ImageSet,
    before: Columns,
    after: Columns,
    *,
    at: Sequence[int],
    class_names: Sequence[str],
    max_recall_drop: float,
) -> Comparison:
    """Compare the columns of `attack_test_batch` for the original and the hardened model.

    An image that could not be evaluated never favours the hardened model. It is excluded from both
    sides if the original model failed on it, and otherwise counts as fooled afterwards.
    """
    unreadable_indices = sorted({*range(len(images))} - {*before["index"].tolist()})
    unreadable_ids = [images.get_id(index) for index in unreadable_indices]
    is_compared = ~before["error"]
    if not is_compared.any():
        raise ModelSetupError(
            f"The attack could not evaluate any of the {len(images)} test images."
        )
    labels, results = before["label"][is_compared], {"before": before, "after": after}
    sizes = {key: columns["size"][is_compared] for key, columns in results.items()}
    errors = {
        "unreadable": len(unreadable_ids),
        "before": int(before["error"].sum()),
        "after": int((after["error"] & is_compared).sum()),
    }
    rows = compute_paired_accuracy(sizes["before"], sizes["after"], at)
    entries = {
        "before_and_after": rows,
        "per_class": summarize_classes(labels, sizes, at, class_names),
        "confusion": {
            key: count_confusions(labels, columns["prediction"][is_compared], class_names)
            for key, columns in results.items()
        },
        "test_errors": errors,
    }
    examples = format_truncated_list(unreadable_ids, 3)
    error_notes = {
        "unreadable": f"cannot be read, and are excluded: {examples}",
        "before": "could not be evaluated on the original model, and are excluded",
        "after": "could not be evaluated on the hardened model, and count as fooled",
    }
    notes = [
        f"{count:,} of {len(images):,} test images {error_notes[kind]}."
        for kind, count in errors.items()
        if count
    ]
    drops = find_recall_drops(labels, sizes["before"] > 0, sizes["after"] > 0, max_recall_drop)
    notes += [
        f"On the test images, {drop.describe(class_names)}, beyond --max_recall_drop."
        for drop in drops
    ]
    if rows[0]["significant"] and rows[0]["change"] < -_ACCURACY_DROP_WARNING_THRESHOLD:
        notes.append("To keep more clean accuracy, lower --tradeoff, --pixels or --lr.")
    return Comparison(entries, notes)
