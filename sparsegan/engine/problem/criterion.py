"""A criterion with the references of one batch, and the rounding noise of outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsegan.criteria import Criterion, Outputs, Reference
from sparsegan.criteria.tensors import select_rows
from sparsegan.engine.fast_paths.operations import Model
from sparsegan.engine.runtime.model_runner import Objective
from sparsegan.utils.errors import (
    ConfigError,
    UserError,
    format_exception_summary,
    is_out_of_memory,
    is_raised_by_user_code,
)


def estimate_logit_noise(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Return, for each row, how far another batch size or device may move a margin."""
    scale = logits.nan_to_num(0, 0, 0).abs().amax(1)
    return scale * max(5e-5, 2 * torch.finfo(dtype).eps) + 1e-7


def find_mismatches(actual: Tensor, expected: Tensor, tolerance: Tensor) -> Tensor:
    """Return which rows of logits differ by more than `tolerance` plus a quarter of its median."""
    differences = (actual - expected).nan_to_num(0, 0, 0).abs().amax(1)
    has_other_nans = (actual.isnan() != expected.isnan()).any(1)
    return (differences > tolerance + tolerance.median() / 4) | has_other_nans


def call_criterion(method: Callable[..., Any], *args: Any) -> Any:
    """Call a method of a criterion, and shorten an exception from a user's code."""
    try:
        return method(*args)
    except Exception as error:
        is_users = is_raised_by_user_code(error) and not isinstance(error, UserError)
        if not is_users or is_out_of_memory(error):
            raise
        raise ConfigError(f"The criterion raised {format_exception_summary(error)}.") from error


def compute_per_image(method: Callable[..., Tensor], count: int, *args: Any) -> Tensor:
    """Return the margins or losses of `count` images from a method of a criterion."""
    values = call_criterion(method, *args)
    if not (isinstance(values, Tensor) and values.shape == (count,) and values.is_floating_point()):
        actual = f"{values.dtype} of {tuple(values.shape)}" if torch.is_tensor(values) else values
        raise ConfigError(f"{method.__name__} must return floats of ({count},), got {actual}.")
    return values.float()


@dataclass(frozen=True)
class BatchCriterion:
    """What the engine and the attacks read. In the methods, `indices` gives each row's image.

    Of each pass the engine keeps only a margin and the "logits": the criterion's summary of the
    outputs. For a classifier these are the outputs themselves.

    Attributes:
        definition: The caller's criterion.
        reference: From `definition.build_reference`.
        kappa: The required margin.
        clean_logits: Shape (N, K).
        clean_margin: Includes `kappa`. This and the next attributes have the shape (N,).
        clean_loss: The tempered loss at a temperature of 1.
        logit_noise: From `estimate_logit_noise`.
        noise: The same for the margin.
        invalid_mask: The clean outputs are not finite.
        misclassified_mask: The model fails on the clean image.
        are_logits_complete: The logits equal the outputs.
        postprocessed_model: If not None, it must confirm each success.
    """

    definition: Criterion
    reference: Reference
    kappa: float
    clean_logits: Tensor
    clean_margin: Tensor
    clean_loss: Tensor
    logit_noise: Tensor
    noise: Tensor
    invalid_mask: Tensor
    misclassified_mask: Tensor
    are_logits_complete: bool
    postprocessed_model: Model | None

    @property
    def labels(self) -> Tensor:
        """The classes (N,) of `Misclassification`."""
        return self.reference["labels"]

    @property
    def targets(self) -> Tensor | None:
        """The target classes (N,) of `Misclassification`, or None if it is untargeted."""
        return self.reference.get("targets")

    @property
    def attackable_mask(self) -> Tensor:
        is_unattackable = self.definition.find_unattackable(self.reference)
        return ~(self.misclassified_mask | self.invalid_mask | is_unattackable)

    def _compute_values(
        self, method: Callable[..., Tensor], outputs: Outputs, indices: Tensor, *args: Any
    ) -> Tensor:
        reference = select_rows(self.reference, indices)
        return compute_per_image(method, len(indices), outputs, reference, *args)

    def compute_margins(self, outputs: Outputs, indices: Tensor) -> Tensor:
        """Return the exact margins, which include `kappa` and are negative on success."""
        return self._compute_values(self.definition.compute_margin, outputs, indices) + self.kappa

    def compute_losses(self, outputs: Outputs, indices: Tensor) -> Tensor:
        """Return the losses whose gradient stands for that of the margins."""
        return self._compute_values(self.definition.compute_loss, outputs, indices) + self.kappa

    def compute_tempered_losses(
        self, outputs: Outputs, indices: Tensor, temperature: float = 1, bias: Tensor | float = 0
    ) -> Tensor:
        """Return smoother losses: for a classifier, the log-odds of logits / `temperature`."""
        method = self.definition.compute_tempered_loss
        return self._compute_values(method, outputs, indices, temperature, bias)

    def reduce_outputs(self, outputs: Outputs, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the margins of one chunk."""
        logits = self.definition.summarize_outputs(outputs)
        if logits.shape[1] != (size := self.clean_logits.shape[1]):
            raise ConfigError(
                f"The model's outputs vary in size, from {size} to {logits.shape[1]} values. Pad "
                "them, or override the criterion's summarize_outputs."
            )
        return logits, self.compute_margins(outputs, indices)

    def list_boundary_margins(self, count: int) -> list[Objective]:
        """Return the margins to up to `count` separate decision boundaries, the nearest first."""
        references = self.definition.list_alternative_references(
            self.clean_logits, self.reference, count
        )
        return [replace(self, reference=reference).compute_margins for reference in references]

    def is_success(self, margins: Tensor, indices: Tensor) -> Tensor:
        return margins < -self.noise[indices]
