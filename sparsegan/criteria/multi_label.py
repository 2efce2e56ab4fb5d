"""The criterion for taggers, which predict each of several labels independently."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import Task
from sparsegan.criteria.base import Criterion
from sparsegan.criteria.tensors import convert_to_indices, create_index_mask, select_tensor
from sparsegan.utils.errors import ConfigError, DataError, ModelSetupError


@dataclass(kw_only=True)
class MultiLabelError(Criterion):
    """At least one tag is wrong. The margin is in logits.

    The annotations have the shape (N, tags), and are 0 or 1.

    Args:
        threshold: The probability above which a tag is predicted.
        tags: Evaluate only these tags. If None, all tags.
        probabilities: Whether the model returns probabilities instead of logits. If None, they
            are logits, and outputs that are all in [0, 1] are an error.
    """

    threshold: float = 0.5
    tags: tuple[int, ...] | None = None
    probabilities: bool | None = None

    task = Task.MULTI_LABEL

    def __post_init__(self) -> None:
        self.tags = convert_to_indices(self.tags, "tags")
        if not 0 < self.threshold < 1:
            raise ConfigError(f"threshold must be in (0, 1), got {self.threshold}.")

    def select_outputs(self, output: Any) -> Tensor:
        scores = select_tensor(output, ("logits", "scores"), [2], "(N, tags)")
        if not self.probabilities:
            return scores
        # A value outside [0, 1] is NaN, which a captured graph can express unlike an exception.
        return scores.logit(1e-7).where((scores >= 0) & (scores <= 1), torch.nan)

    def _subtract_threshold(self, logits: Tensor) -> Tensor:
        return logits - math.log(self.threshold / (1 - self.threshold))

    def build_reference(self, clean_outputs: Tensor, annotations: Any = None) -> Tensor:
        """Return shape (N, tags): 1 for a present tag, -1 for an absent one, 0 if not evaluated."""
        if self.probabilities is None and ((clean_outputs >= 0) & (clean_outputs <= 1)).all():
            raise ModelSetupError(
                "All of the tagger's outputs are in [0, 1]. Set the criterion's `probabilities` to "
                "true if they are probabilities, or to false if they are logits."
            )
        if self.probabilities and clean_outputs.isnan().any():
            raise ModelSetupError(
                "The tagger has outputs outside [0, 1], but the criterion's `probabilities` is "
                "true. Omit it if they are logits."
            )
        tags = self._subtract_threshold(clean_outputs) > 0 if annotations is None else annotations
        if (shape := getattr(tags, "shape", None)) != clean_outputs.shape:
            raise DataError(f"Expected tags of shape {tuple(clean_outputs.shape)}, got {shape}.")
        if not ((tags == 0) | (tags == 1)).all():
            raise DataError(f"Tags must be 0 or 1, got {tags.unique()[:5].tolist()}.")
        return (2 * tags.float() - 1) * create_index_mask(self.tags, "tags", clean_outputs)

    def _compute_tag_margins(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return (self._subtract_threshold(outputs) * reference).where(reference != 0, torch.inf)

    def compute_margin(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return self._compute_tag_margins(outputs, reference).min(1).values

    def compute_tempered_loss(
        self, outputs: Tensor, reference: Tensor, temperature: float, bias: Tensor | float = 0
    ) -> Tensor:
        return -(bias - self._compute_tag_margins(outputs, reference) / temperature).logsumexp(1)

    def get_temperature_scale(self, summary_size: int) -> float:
        return 1 / math.log(max(summary_size, 10))

    def list_alternative_references(
        self, summary: Tensor, reference: Tensor, count: int
    ) -> list[Tensor]:
        count = min(count, len(set(self.tags or range(summary.shape[1]))))
        nearest = self._compute_tag_margins(summary, reference).topk(count, largest=False).indices
        all_tags = torch.arange(reference.shape[1], device=reference.device)
        return [reference * (all_tags == tags[:, None]) for tags in nearest.T]

    def summarize_outputs(self, outputs: Tensor) -> Tensor:
        return outputs
