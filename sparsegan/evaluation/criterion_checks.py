"""Check a model's outputs on a sample, for any criterion but `Misclassification`."""

import torch

from sparsegan.engine.problem.criterion_binding import measure_margins
from sparsegan.evaluation.batches import DecodedBatch, sample_batches
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.utils.errors import ModelSetupError

MIN_FAILED_SAMPLE = 8  # this many failures, and no other result, suggest a misconfiguration


def sample_valid_batches(task: EvaluationTask) -> list[DecodedBatch]:
    """Return the sampled images on which the model's outputs are finite."""
    batches = []
    for batch in sample_batches(task.images, task.sample_size):
        is_valid = task.compute_logits(batch.images).amax(1).isfinite()
        if is_valid.any():
            indices = torch.tensor(batch.indices)[is_valid].tolist()
            batches.append(DecodedBatch(indices, batch.images[is_valid]))
    if not batches:
        raise ModelSetupError("The model's outputs are NaN or infinite on every sampled image.")
    return batches


def measure_clean_accuracy(task: EvaluationTask, batches: list[DecodedBatch]) -> float:
    """Return the fraction of the clean images that do not meet the criterion.

    Raises:
        UserError: If the criterion rejects the outputs or the annotations, or if every image of
            a large enough sample meets it.
    """
    failures = []
    for batch in batches:
        images, annotations = batch.images.to(task.device), task.read_annotations(batch.indices)
        margins = measure_margins(task.model, task.criterion, images, images, annotations)
        failures += margins.misclassified.tolist()
    if task.settings.check_accuracy and len(failures) >= MIN_FAILED_SAMPLE and all(failures):
        raise ModelSetupError(
            f"{type(task.criterion).__name__} is already met on all {len(failures)} sampled clean "
            "images. Check the model's preprocessing, the annotations and the criterion's options, "
            "or pass --check_accuracy false."
        )
    return 1 - sum(failures) / len(failures)
