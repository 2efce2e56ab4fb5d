"""The candidate surrogate gradients for a model."""

from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegan.engine.fast_paths.operations import (
    RANK_OPERATIONS,
    ROUNDING_OPERATIONS,
    Model,
    call_model_code,
)
from sparsegan.engine.fast_paths.trace import Trace
from sparsegan.engine.surrogates.backward_rules import BackwardRulesMode, ForcedGradMode
from sparsegan.engine.surrogates.bpda import (
    EXACT_FIT,
    BPDAMode,
    PreprocessingApproximation,
    fit_approximation,
)

# Explained fractions: an approximation is tried from the first, and preferred from the second.
_MIN_FIT, _RELIABLE_FIT = 0.05, 0.5


class _BPDATarget(NamedTuple):
    operation: str  # consumes the preprocessing output
    shape: torch.Size  # of that output, without the batch dimension
    approximation: PreprocessingApproximation


@dataclass(frozen=True)
class Surrogate:
    """A backward pass for a model. Equal instances compute equal gradients."""

    smoothed: bool = False
    straight_through: bool = False
    force_grad: bool = False
    bpda_targets: tuple[_BPDATarget, ...] = ()

    @property
    def name(self) -> str:
        """The name in a run's summary, such as "smoothed+straight_through"."""
        parts = [x for x in ("smoothed", "straight_through", "force_grad") if getattr(self, x)]
        parts += [f"bpda({', '.join(astuple(x.approximation))})" for x in self.bpda_targets]
        return "+".join(parts) or "true_gradient"

    def __call__(self, model: Model, images: Tensor, strength: float) -> Any:
        """Return `model(images)`, with activations smoothed by `strength` in the backward pass."""
        approximations = [
            (x.operation, x.approximation(images, x.shape)) for x in self.bpda_targets
        ]
        images = images.clone() if approximations else images  # the model may write to its input
        with ExitStack() as modes:
            if self.force_grad:
                modes.enter_context(ForcedGradMode())
            if self.smoothed:
                rules = BackwardRulesMode(strength, straight_through=self.straight_through)
                modes.enter_context(rules)
            if approximations:
                modes.enter_context(BPDAMode(approximations))
            return call_model_code(model, images)


TRUE_GRADIENT = Surrogate()


def propose_surrogates(trace: Trace) -> tuple[list[Surrogate], list[Surrogate]]:
    """Return the surrogates to compare, by preference, and the fallbacks if all of them fail."""
    default = Surrogate(smoothed=True, straight_through=True)
    compared, fallbacks = [default], [replace(default, force_grad=True), TRUE_GRADIENT]
    targets, fits = [], []
    for index, network_input in enumerate(trace.network_inputs):
        approximation, fit = fit_approximation(trace.images, network_input.images)
        # After the first layer, a tensor in the shape of images may be a narrow activation.
        if fit >= (_RELIABLE_FIT if index else _MIN_FIT):
            shape = network_input.images.shape[1:]
            targets.append(_BPDATarget(network_input.operation, shape, approximation))
            fits.append(fit)
    if targets:
        bpda = replace(default, bpda_targets=tuple(targets))
        is_identity = min(fits) >= EXACT_FIT and all(
            target.approximation == PreprocessingApproximation() for target in targets
        )
        if is_identity and trace.only_normalizes:
            fallbacks.insert(0, bpda)
        elif is_identity and not trace.masks_gradients:
            compared, fallbacks = [bpda], [default, *fallbacks]
        else:
            compared.insert(0 if min(fits) >= _RELIABLE_FIT else 1, bpda)
    if trace.network_operations & (ROUNDING_OPERATIONS | RANK_OPERATIONS):
        compared.append(Surrogate(smoothed=True))
    return compared, fallbacks
