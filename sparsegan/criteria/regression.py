"""The criterion for regressors."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import Task
from sparsegan.criteria.base import Criterion
from sparsegan.criteria.tensors import select_tensor
from sparsegan.utils.errors import ConfigError, DataError


@dataclass(kw_only=True)
class RegressionError(Criterion):
    """The absolute error of an output exceeds a tolerance. The margin is in tolerances.

    The annotations are the true values, of shape (N, D) or (N,).

    Args:
        tolerance: The largest acceptable error, in the unit of the outputs.
    """

    tolerance: float

    task = Task.REGRESSION

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < math.inf:
            raise ConfigError(f"tolerance must be greater than 0 and finite, got {self.tolerance}.")

    def select_outputs(self, output: Any) -> Tensor:
        values = select_tensor(output, ("logits", "output"), [1, 2], "(N, D)")
        return values.reshape(len(values), -1)

    def build_reference(self, clean_outputs: Tensor, annotations: Any = None) -> Tensor:
        if annotations is None:
            return clean_outputs
        shape = getattr(annotations, "shape", None)
        if shape is None or (*shape, 1)[: max(len(shape), 2)] != clean_outputs.shape:
            raise DataError(f"Expected values of shape {tuple(clean_outputs.shape)}, got {shape}.")
        if not annotations.isfinite().all():
            raise DataError("The true values must be finite, got NaN or infinity.")
        return annotations.float().reshape(clean_outputs.shape)

    def compute_margin(self, outputs: Tensor, reference: Tensor) -> Tensor:
        errors = (outputs - reference) / self.tolerance
        # Unlike `abs`, this maximum has a gradient where the error is 0.
        return 1 - torch.cat([errors, -errors], 1).max(1).values

    def compute_tempered_loss(
        self, outputs: Tensor, reference: Tensor, temperature: float, bias: Tensor | float = 0
    ) -> Tensor:
        """Return a soft margin, in which `bias` prefers one direction of each output."""
        errors = (outputs - reference) / (self.tolerance * temperature) + bias + 1e-2
        return 1 / temperature - torch.cat([errors, -errors], 1).logsumexp(1)

    def get_temperature_scale(self, summary_size: int) -> float:
        return 0.1

    def summarize_outputs(self, outputs: Tensor) -> Tensor:
        return outputs

    def estimate_margin_error(self, summary_error: Tensor, summary: Tensor) -> Tensor:
        return summary_error / self.tolerance
