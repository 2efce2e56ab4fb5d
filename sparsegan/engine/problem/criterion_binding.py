"""Run the clean images, and bind a criterion to their references."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsegan.criteria import Criterion, Outputs
from sparsegan.criteria.tensors import concatenate_batches, select_rows
from sparsegan.engine.fast_paths.operations import Model
from sparsegan.engine.problem.criterion import (
    BatchCriterion,
    call_criterion,
    compute_per_image,
    estimate_logit_noise,
)
from sparsegan.engine.problem.inputs import convert_to_uint8
from sparsegan.engine.problem.search_history import SearchHistory
from sparsegan.engine.runtime.model_runner import ModelRunner
from sparsegan.engine.runtime.victim_model import VictimModel


def bind_criterion(
    runner: ModelRunner,
    clean: Tensor,
    annotations: Any,
    kappa: float = 0,
    forward: Model | None = None,
    first_call_size: int | None = None,
) -> BatchCriterion:
    """Return the victim's criterion for the images `clean`, of shape (N, C, pixels).

    Args:
        forward: Is called in place of the model.
        first_call_size: The most images in the first call.
    """
    victim, criterion = runner.victim, runner.victim.criterion
    indices = torch.arange(len(clean), device=clean.device)

    def run_paired_images(images: Tensor) -> Outputs:
        return runner.run_exact(indices, images.flatten(2).float(), lambda x, _: (x,))[0]

    images = clean.view(-1, *victim.shape)
    annotations = call_criterion(
        criterion.convert_annotations, annotations, images, run_paired_images
    )
    are_logits_complete, postprocessed_model = False, None

    def build_reference(outputs: Outputs, indices: Tensor) -> tuple[Any, Tensor]:
        selected = select_rows(annotations, indices)
        reference = call_criterion(criterion.build_reference, outputs, selected)
        compute_per_image(criterion.compute_margin, len(indices), outputs, reference)
        return reference, call_criterion(criterion.find_misclassified, outputs, reference)

    def reduce_outputs(outputs: Outputs, indices: Tensor) -> tuple[Any, ...]:
        nonlocal are_logits_complete, postprocessed_model
        logits = criterion.summarize_outputs(outputs)
        are_logits_complete = isinstance(outputs, Tensor) and outputs.shape == logits.shape
        postprocessed_model = criterion.get_postprocessed_model(victim.model, logits.shape[1])
        if postprocessed_model:
            reference, misclassified = runner.run_postprocessed(
                indices, clean[indices], build_reference, postprocessed_model
            )
        else:
            reference, misclassified = build_reference(outputs, indices)
        margin = compute_per_image(criterion.compute_margin, len(indices), outputs, reference)
        loss = compute_per_image(
            criterion.compute_tempered_loss, len(indices), outputs, reference, 1
        )
        return reference, misclassified, logits, margin + kappa, loss

    split = first_call_size or len(indices)
    parts = [
        runner.run_exact(indices[part], clean[part], reduce_outputs, forward)
        for part in (slice(split), slice(split, None))
        if len(indices[part])
    ]
    reference, misclassified, logits, margin, loss = map(
        concatenate_batches, zip(*parts, strict=True)
    )
    logit_noise = estimate_logit_noise(logits, victim.dtype)
    invalid_mask = ~logits.amax(1).isfinite() | margin.isnan()
    return BatchCriterion(
        definition=criterion,
        reference=reference,
        kappa=kappa,
        clean_logits=logits,
        clean_margin=margin.masked_fill(invalid_mask, torch.nan),
        clean_loss=loss,
        logit_noise=logit_noise,
        noise=criterion.estimate_margin_error(logit_noise, logits),
        invalid_mask=invalid_mask,
        misclassified_mask=misclassified & ~invalid_mask,
        are_logits_complete=are_logits_complete,
        postprocessed_model=postprocessed_model,
    )


@dataclass(frozen=True)
class MeasuredMargins:
    """The result of `measure_margins`. Each tensor has the shape (N,).

    Attributes:
        clean_margin: Of the originals.
        margin: Of the images, after any postprocessing of the model. It is negative on success.
        raw_margin: The same before that postprocessing, as in `Result.margin`.
        noise: How far another batch size or device may move a margin.
        misclassified: The model fails on the original.
        invalid: The outputs of the original are not finite.
    """

    clean_margin: Tensor
    margin: Tensor
    raw_margin: Tensor
    noise: Tensor
    misclassified: Tensor
    invalid: Tensor


def measure_margins(
    model: Model,
    criterion: Criterion,
    originals: Tensor,
    images: Tensor,
    annotations: Any = None,
    kappa: float = 0,
    chunk_size: int | None = None,
) -> MeasuredMargins:
    """Evaluate `images` against the references of `originals`, as an attack's verification does.

    Both have the shape (N, C, H, W), and are uint8 or floats in [0, 1].
    """
    device = originals.device
    victim = VictimModel(
        model, originals.shape[1:], chunk_size, input_device=device, criterion=criterion
    )
    with victim.enter_evaluation_mode():
        clean, candidates = (
            convert_to_uint8(x).to(victim.device).flatten(2).float() for x in (originals, images)
        )
        runner = ModelRunner(victim, SearchHistory(clean))
        bound = bind_criterion(runner, clean, annotations, kappa)
        indices = torch.arange(len(clean), device=clean.device)
        margin = raw_margin = runner.run_exact(indices, candidates, bound.reduce_outputs)[1]
        if detector := bound.postprocessed_model:
            margin = runner.run_exact(indices, candidates, bound.reduce_outputs, detector)[1]
    tensors = (
        bound.clean_margin,
        margin,
        raw_margin,
        bound.noise,
        bound.misclassified_mask,
        bound.invalid_mask,
    )
    return MeasuredMargins(*(tensor.to(device) for tensor in tensors))
