"""The base class of the adapters: output selection, and the detection of probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsegan.config import ModelOptions
from sparsegan.models.classifier import Classifier
from sparsegan.models.operators import list_head_operators
from sparsegan.models.outputs import flatten_outputs, format_shapes, resolve_output_name
from sparsegan.models.task_hints import suggest_criterion
from sparsegan.utils.errors import AmbiguousInputError, ModelSetupError

# `numpy` stands for a computation outside torch, whose operators are unknown.
_SQUASHING_OPERATORS = {"sigmoid", "hardsigmoid", "special_expit", "softmax", "exp", "numpy"}


class TaskAdapter(Classifier):
    """A network with its preprocessing, whose `forward` returns the outputs of `task`."""

    _returns_probabilities: bool | None = None  # inferred from the first output

    def configure(self, options: ModelOptions) -> None:
        """Apply the task's defaults, after the weights are loaded and before `options` are."""

    def disable_cropping(self) -> None:
        """Resize the entire image by default, because a center crop would discard objects."""
        if self.preprocess.crop == 1 and not self.preprocess.transform:
            self.preprocess = replace(self.preprocess, crop=None, interpolation="bilinear")

    def select_output(
        self,
        output: Any,
        is_candidate: Callable[[Tensor], bool],
        preferred_names: Sequence[str],
        expected: str,
    ) -> Tensor:
        """Return the tensor that --output names, or else the only or the preferred candidate."""
        outputs = flatten_outputs(output)
        if self.output is not None:
            name = resolve_output_name(outputs, self.output)
            outputs = {name: outputs[name]}
        candidates = {k: x for k, x in outputs.items() if x.is_floating_point() and is_candidate(x)}
        if not candidates:
            actual = format_shapes(outputs) or type(output).__name__
            message = f"Expected {expected} as floats for {self.task}, got {actual}."
            raise ModelSetupError(f"{message} {suggest_criterion(outputs)}".strip())
        preferred = next((name for name in preferred_names if name in candidates), None)
        if preferred is None and len(set(map(id, candidates.values()))) > 1:
            raise AmbiguousInputError(
                f"The model has several outputs that could be {expected}: "
                f"{format_shapes(candidates)}. Select one with --output.",
                "output",
                list(candidates),
            )
        return candidates[preferred or next(iter(candidates))]

    def are_probabilities(self, scores: Tensor, images: Tensor) -> bool:
        """Return whether the network's `scores` for `images` come from a sigmoid or softmax."""
        if self._returns_probabilities is None:
            is_bounded = not ((scores < 0) | (scores > 1)).any()
            has_logits = bool(getattr(self.net, "removed_activations", None))  # of an ONNX graph
            self._returns_probabilities = (
                is_bounded and not has_logits and self._ends_in_squashing(images)
            )
        return self._returns_probabilities

    @torch.no_grad()
    def _ends_in_squashing(self, images: Tensor) -> bool:
        network, inputs = Classifier(self.net), self.prepare_inputs(self.offload(images[:1]))
        operators = list_head_operators(network, lambda: network(inputs))
        return not operators.isdisjoint(_SQUASHING_OPERATORS)


def compute_log_probabilities(probabilities: Tensor) -> Tensor:
    """Return the logarithm, which is finite for a saturated probability."""
    return probabilities.float().clamp_min(torch.finfo(torch.float32).tiny).log()


def invert_sigmoid(probabilities: Tensor) -> Tensor:
    return compute_log_probabilities(probabilities) - compute_log_probabilities(1 - probabilities)
