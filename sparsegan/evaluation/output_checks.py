"""Reject outputs of the shape N x K that are not class scores: embeddings, tags and top-k lists."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import Task
from sparsegan.evaluation.accuracy_checks import ClassifiedSample
from sparsegan.evaluation.task import SMALL_BATCH_SIZE, EvaluationTask
from sparsegan.models import Classifier
from sparsegan.models.operators import list_head_operators
from sparsegan.models.outputs import flatten_outputs, select_scores_name
from sparsegan.models.task_hints import format_criterion_hint
from sparsegan.utils.errors import ModelSetupError

EMBEDDING_NAME = re.compile(r"embed|feature|pooler|hidden|descriptor|latent", re.IGNORECASE)
CONFIRMING_ACCURACY = (
    0.5  # at or above it, the labels confirm that column k is the score of class k
)
MAX_MULTI_TAG_FRACTION = 0.1  # of images with several scores above 0.5, in a one-vs-rest classifier
MIN_OPAQUE_TOP_K = 4  # fewer scores are often in order by chance


@dataclass
class RawOutputs:
    """What a model returned, before any conversion to logits, with one entry per call.

    Attributes:
        name: The key or index of the scores among several outputs.
        scores: Tensors `(N, K)`.
        indices: Integer outputs of the same shape as `scores`, where there are any.
    """

    name: str = ""
    output_count: int = 1
    scores: list[Tensor] = field(default_factory=list)
    indices: list[Tensor] = field(default_factory=list)


@contextmanager
def record_outputs(model: Classifier) -> Iterator[RawOutputs]:
    """Collect the outputs of every call of `model` within the context, on the CPU."""
    recorded = RawOutputs()

    def record_output(module: Classifier, inputs: tuple[Tensor], output: Any) -> None:
        outputs, image_count = flatten_outputs(output), len(inputs[0])
        if not outputs:
            return
        name = select_scores_name(outputs)
        if outputs[name].numel() % image_count:
            return
        recorded.name, recorded.output_count = name, len(outputs)
        recorded.scores.append(outputs[name].detach().reshape(image_count, -1).cpu().clone())
        recorded.indices += [
            tensor.reshape(image_count, -1).cpu()
            for tensor in outputs.values()
            if tensor.dtype in (torch.int32, torch.int64) and tensor.shape == outputs[name].shape
        ]

    with model.register_forward_hook(record_output):
        yield recorded


def check_output_kind(task: EvaluationTask, sample: ClassifiedSample, outputs: RawOutputs) -> None:
    """Raise if `outputs`, the model's on `sample`, are not one score per class."""
    if task.settings.assume_scores or not outputs.scores:
        return
    scores = torch.cat(outputs.scores)
    tolerance = max(1e-4, 4 * torch.finfo(scores.dtype).eps)
    scores = scores[scores.amax(1).isfinite()].double()
    if not len(scores) or _is_label_only(scores):
        return
    activation = _get_removed_activation(task.model, outputs.name)
    if activation == "Sigmoid" and scores.shape[1] > 1:
        scores = scores.sigmoid()
    is_confirmed = bool(task.images.labels) and sample.accuracy >= CONFIRMING_ACCURACY
    cause = _diagnose_top_k(task, scores, outputs.indices)
    if not cause and activation != "Softmax" and not _is_normalized(scores, tolerance):
        cause = _diagnose_tags(task, scores, is_confirmed)
        if not cause and not is_confirmed:
            output_name = str(task.model.output or outputs.name)
            cause = _diagnose_embedding(task, scores, output_name, tolerance)
    if cause:
        raise ModelSetupError(
            f"{cause} If the output is one score per class, pass --assume_scores true."
        )


def _get_removed_activation(model: Classifier, recorded_name: str) -> str | None:
    """Return the operator that the ONNX loader removed from the selected output, if any."""
    activations: dict[str, str] = getattr(model.net, "removed_activations", {})
    if not activations:
        return None
    names = dict(enumerate(getattr(model.net, "output_names", [])))
    output_name = recorded_name if model.output is None else str(model.output)
    if output_name not in names.values() and output_name.isdigit():
        output_name = names.get(int(output_name), output_name)
    return activations.get(output_name)


def _is_label_only(scores: Tensor) -> bool:
    """Return whether the rows are one-hot: the same values in each, and all but one equal."""
    sorted_scores = scores.sort(1).values
    is_constant = (sorted_scores == sorted_scores[0]).all() and (
        sorted_scores[0, :-1] == sorted_scores[0, 0]
    ).all()
    return scores.shape[1] > 1 and bool(is_constant)


def _is_normalized(scores: Tensor, tolerance: float) -> bool:
    """Return whether the rows are probabilities, percentages or log-probabilities."""
    sums = (scores if (scores >= 0).all() else scores.exp()).sum(1)
    tolerance = max(tolerance, 0.02)  # allows for 8-bit quantisation
    return any(((sums / total - 1).abs() <= tolerance).all() for total in (1, 100))


def _has_head_operator(task: EvaluationTask, *names: str) -> bool:
    operators = list_head_operators(task.model, lambda: task.compute_logits(task.first_image[None]))
    return not operators.isdisjoint(names)


def _is_sorted(scores: Tensor) -> bool:
    """Return whether all rows are in the same order, and at least one strictly."""
    differences = scores.diff(dim=1)
    return any((x <= 0).all() and (x < 0).all(1).any() for x in (differences, -differences))


def _diagnose_top_k(task: EvaluationTask, scores: Tensor, indices: list[Tensor]) -> str | None:
    width = scores.shape[1]
    # Indices beyond the last column refer to classes that have no score in the output.
    is_top_k = any(x.max() >= max(width, 2) and x.sort(1).values.diff().all() for x in indices)
    if not is_top_k and width == 1:
        # A maximum alone may pool the single logit of a binary classifier.
        is_top_k = _has_head_operator(task, "topk", "max", "amax", "reducemax") and (
            bool(indices) or _has_head_operator(task, "softmax")
        )
    elif not is_top_k and _is_sorted(scores):
        is_top_k = _has_head_operator(task, "topk", "sort", "argsort")
        # A collapsed classifier, or images of one class, can also give one order.
        is_constant = (scores - scores[0]).abs().max() <= 0.05 * (scores.max() - scores.min())
        if not is_top_k and not is_constant and width >= MIN_OPAQUE_TOP_K:
            generator = torch.Generator().manual_seed(0)
            noise = torch.randint(64, (SMALL_BATCH_SIZE, *task.shape), generator=generator)
            brightness = 64 * torch.arange(SMALL_BATCH_SIZE).view(-1, 1, 1, 1)
            is_top_k = _is_sorted(task.compute_logits((noise + brightness).byte()))
    if not is_top_k:
        return None
    return (
        f"The model's output is a top-k list (k={width}): its columns are ranks, not classes. "
        "Return the scores of all classes, before they are sorted."
    )


def _diagnose_tags(task: EvaluationTask, scores: Tensor, is_confirmed: bool) -> str | None:
    if scores.shape[1] == 1 or scores.min() < 0 or scores.max() > 1:
        return None
    multi_tag_fraction = ((scores > 0.5).sum(1) > 1).double().mean()
    if is_confirmed and multi_tag_fraction <= MAX_MULTI_TAG_FRACTION:
        return None
    # Cosine similarities span a narrow range, and a subset of a softmax sums to at most 1.
    is_independent = scores.max() - scores.min() > 0.8 and scores.sum(1).max() > 1.05
    if not (is_independent or _has_head_operator(task, "sigmoid", "expit", "special_expit")):
        return None
    return (
        f"The model's output looks like multi-label sigmoid tags: {scores.shape[1]} values in "
        "[0, 1] that do not sum to 1. Changing the highest tag need not change any decision. To "
        f"flip a tag, {format_criterion_hint(Task.MULTI_LABEL)}."
    )


def _diagnose_embedding(
    task: EvaluationTask, scores: Tensor, name: str, tolerance: float
) -> str | None:
    width, norms = scores.shape[1], scores.norm(dim=1)
    if width == 1:
        return None
    variation = (scores - scores.mean(0)).norm(dim=1).mean() / norms.mean()
    has_constant_norm = norms.max() - norms.min() <= tolerance * norms.mean()
    is_named = len(task.model.class_names or ()) == width or task.classes.is_user_defined
    labels_span_width = max(task.images.labels or [0]) >= width // 2
    is_common_width = width >= 128 and width % 64 == 0
    is_rectified = width >= 32 and width % 16 == 0 and scores.min() >= 0
    if ((norms - 1).abs() <= tolerance).all():
        evidence = "every row has unit length"
    elif has_constant_norm and len(scores) >= 4 and width >= 8 and variation > 20 * tolerance:
        evidence = f"every row has the length {norms[0]:.3g}"
    elif EMBEDDING_NAME.search(name):
        evidence = f"it is named {name}"
    elif (is_common_width or is_rectified) and not (is_named or labels_span_width):
        evidence = f"{width} is a common feature width, and no labels or class names confirm it"
    else:
        return None
    return (
        f"The model's output looks like an embedding, not class scores: {evidence}. Add the "
        "classification head, or return the similarity to each class. To attack the embedding, "
        f"{format_criterion_hint(Task.EMBEDDING)}."
    )
