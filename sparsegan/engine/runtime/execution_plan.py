"""A way to run the model during the search."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sparsegan.engine.fast_paths.incremental import IncrementalMode
from sparsegan.engine.fast_paths.operations import Model, call_model_code
from sparsegan.engine.fast_paths.prepared_weights import PreparedWeights
from sparsegan.engine.runtime.report import Component
from sparsegan.models.conversion import use_conversion_only


@dataclass(frozen=True)
class ExecutionPlan:
    """Optimizations of a model's passes. With the defaults, the model runs unmodified.

    Attributes:
        interpreted_model: Replaces a model that contains TorchScript.
        use_conversion: Run only the torch conversion of a model that has another runtime.
        incremental: Used for candidates that differ from their clean image in few pixels.
    """

    interpreted_model: Model | None = None
    prepared_weights: PreparedWeights | None = None
    bfloat16: bool = False
    use_conversion: bool = False
    incremental: IncrementalMode | None = field(default=None, compare=False)

    @property
    def is_approximate(self) -> bool:
        """Whether its logits can differ from the model's by more than float32 rounding."""
        return self.bfloat16 or self.use_conversion

    def list_components(self) -> list[Component]:
        used = {
            Component.TORCHSCRIPT_INTERPRETER: self.interpreted_model is not None,
            Component.PREPARED_WEIGHTS: self.prepared_weights is not None,
            Component.BFLOAT16: self.bfloat16,
            Component.CONVERSION: self.use_conversion,
        }
        return [component for component, is_used in used.items() if is_used]

    def run_model(self, model: Model, images: Tensor) -> Any:
        """Return `model(images)`, with the weights and precision of this plan."""
        with ExitStack() as stack:
            if self.use_conversion:
                stack.enter_context(use_conversion_only())
            if self.bfloat16:  # a captured graph must not refer to autocast's cached weights
                autocast = torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False)
                stack.enter_context(autocast)
            if self.prepared_weights:
                stack.enter_context(self.prepared_weights)
            return call_model_code(model, images)


EXACT_PLAN = ExecutionPlan()
