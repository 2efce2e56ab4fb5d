"""The criterion for single-label classifiers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import Task
from sparsegan.criteria.base import Criterion, Outputs, Reference
from sparsegan.models.outputs import extract_scores
from sparsegan.utils.errors import DataError, reraise_as_user_error


def compute_class_margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the logit of `classes` minus the largest other logit, along dimension 1."""
    other_logits = logits.scatter(1, classes[:, None], -torch.inf)
    return logits.gather(1, classes[:, None])[:, 0] - other_logits.max(1).values


def convert_to_class_indices(values: Any, name: str, count: int, device: torch.device) -> Tensor:
    """Return an int64 tensor of shape (count,). `name` is the argument's name in errors."""
    with reraise_as_user_error(f"{name} must be class indices"):
        classes = torch.as_tensor(values).to(device)
    classes = classes.expand(count) if classes.ndim == 0 else classes
    if classes.shape != (count,) or not (classes == classes.long()).all():
        raise DataError(
            f"{name} must be {count} class indices, got {classes.dtype} of {tuple(classes.shape)}."
        )
    return classes.long().clone()


def _name_annotations(annotations: Any) -> dict[str, Any]:
    named = annotations if isinstance(annotations, Mapping) else {"labels": annotations}
    return {name: values for name, values in named.items() if values is not None}


@dataclass(kw_only=True)
class Misclassification(Criterion):
    """The prediction is not the label, or it is the target class. The margin is in logits.

    The annotations are N labels, or a dict of `labels` and `targets`.
    """

    task = Task.CLASSIFICATION

    def convert_annotations(
        self, annotations: Any, images: Tensor, run_model: Callable[[Tensor], Outputs]
    ) -> dict[str, Tensor]:
        return {
            name: convert_to_class_indices(values, name, len(images), images.device)
            for name, values in _name_annotations(annotations).items()
        }

    def build_reference(self, clean_outputs: Tensor, annotations: Any = None) -> dict[str, Tensor]:
        reference, class_count = _name_annotations(annotations), clean_outputs.shape[1]
        for name, classes in reference.items():
            low, high = torch.stack(classes.aminmax()).tolist()
            if low < 0 or high >= class_count:
                raise DataError(
                    f"{name} are in [{low}, {high}], but the model has {class_count} classes."
                )
        return {"labels": clean_outputs.argmax(1), **reference}

    def compute_margin(self, outputs: Tensor, reference: Reference) -> Tensor:
        if "targets" in reference:
            return -compute_class_margin(outputs, reference["targets"])
        if "competitors" in reference:
            pair = outputs.gather(
                1, torch.stack([reference["labels"], reference["competitors"]], 1)
            )
            return pair[:, 0] - pair[:, 1]
        return compute_class_margin(outputs, reference["labels"])

    def compute_tempered_loss(
        self, outputs: Tensor, reference: Reference, temperature: float, bias: Tensor | float = 0
    ) -> Tensor:
        """Return the log-odds of the label, or those against the target."""
        logits = outputs / temperature + bias
        classes = reference.get("targets", reference["labels"])[:, None]
        other_logits = logits.scatter(1, classes, -torch.inf)
        log_odds = logits.gather(1, classes)[:, 0] - other_logits.logsumexp(1)
        return -log_odds if "targets" in reference else log_odds

    def get_temperature_scale(self, summary_size: int) -> float:
        return 1 / math.log(max(summary_size, 10))

    def list_alternative_references(
        self, summary: Tensor, reference: Reference, count: int
    ) -> list[Reference]:
        if "targets" in reference:
            return []
        other_logits = summary.scatter(1, reference["labels"][:, None], -torch.inf)
        competitors = other_logits.topk(min(count, summary.shape[1] - 1)).indices
        return [{**reference, "competitors": classes} for classes in competitors.T]

    def find_misclassified(self, clean_outputs: Tensor, reference: Reference) -> Tensor:
        return clean_outputs.argmax(1) != reference["labels"]

    def find_unattackable(self, reference: Reference) -> Tensor:
        return reference["labels"] == reference.get("targets", -1)

    def select_outputs(self, output: Any) -> Tensor:
        return extract_scores(output)

    def summarize_outputs(self, outputs: Tensor) -> Tensor:
        return outputs
