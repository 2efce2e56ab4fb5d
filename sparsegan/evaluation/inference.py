"""Compute the logits of a model that may raise on some images."""

import re

import torch
from torch import Tensor

from sparsegan.criteria import Criterion
from sparsegan.data import ImageSet
from sparsegan.engine.runtime.errors import format_error_cause
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.batches import sample_batches
from sparsegan.models import Classifier
from sparsegan.utils.errors import ModelError, UserError, format_exception_message

SHAPE_ERROR_PATTERN = re.compile(r"shape|size|channel|dimension|height|width", re.IGNORECASE)


def compute_exact_logits(
    model: Classifier, images: Tensor, device: torch.device, criterion: Criterion | None = None
) -> Tensor:
    """Return the logits `(N, classes)` of uint8 `images` on the CPU, without any fast path.

    For another task than classification, they are the criterion's summary of the outputs.
    """
    victim = VictimModel(model, images.shape[1:], criterion=criterion)
    try:
        chunks = images.to(device).split(victim.chunk_size)  # bounds the memory of dense outputs
        return torch.cat([victim.compute_logits(chunk).cpu() for chunk in chunks])
    except ModelError as error:
        cause = format_error_cause(error)
        message = f"The model fails on images of {tuple(images.shape[1:])} ({cause})."
        if re.search(r"to have (?![13] )\d+ channels", cause):
            message += " Only images with 1 or 3 channels can be attacked."
        elif SHAPE_ERROR_PATTERN.search(format_exception_message(error.__cause__ or error)):
            message += " To change the input shape, pass --size or --channels."
        raise ModelError(message) from error.__cause__


def find_first_valid_sample(
    model: Classifier, images: ImageSet, device: torch.device, criterion: Criterion | None = None
) -> tuple[Tensor, Tensor]:
    """Return the first sampled image on which the model does not raise, and its logits."""
    errors = []
    for image in (image for batch in sample_batches(images, 8) for image in batch.images):
        try:
            return image, compute_exact_logits(model, image[None], device, criterion)[0]
        except UserError as error:
            errors.append(error)
    raise errors[0]
