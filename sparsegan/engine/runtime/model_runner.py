"""Counted model calls: exact, optimized, incremental, and with a gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.criteria import Outputs
from sparsegan.criteria.tensors import concatenate_batches
from sparsegan.engine.fast_paths.operations import Model, call_model_code
from sparsegan.engine.fast_paths.trace import Trace
from sparsegan.engine.runtime.errors import format_error_cause
from sparsegan.engine.runtime.execution_plan import EXACT_PLAN, ExecutionPlan
from sparsegan.engine.runtime.model_pass import Pullback
from sparsegan.engine.runtime.optimizer import PassOptimizer
from sparsegan.engine.runtime.report import Component, get_active_report
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.engine.surrogates import TRUE_GRADIENT, Surrogate
from sparsegan.utils.errors import ModelError, is_out_of_memory

# Images, or a function that builds the images at given indices, so that only a chunk is in memory.
Candidates = Tensor | Callable[[Tensor | slice], Tensor]
# From a chunk's outputs, such as logits, and its batch indices (N,) to one value per row.
Objective = Callable[[Outputs, Tensor], Tensor]
# From the same to what the caller keeps, so that only one chunk's outputs are in memory.
Reducer = Callable[[Outputs, Tensor], tuple[Any, ...]]
CANDIDATE_BLOCK_SIZE = 16  # candidates of one image that are evaluated together


class PassCounter(Protocol):
    def add_passes(self, indices: Tensor, *, backward: bool = False) -> None:
        """Count one pass for each entry of `indices`."""


def select_candidates(images: Candidates, selection: Tensor | slice) -> Tensor:
    return images[selection] if isinstance(images, Tensor) else images(selection)


@dataclass(frozen=True)
class ModelRunner:
    """Runs candidates through the model. `indices` gives each candidate's image in the batch.

    Every pass is charged to its image, even if it runs out of memory. Padding is not charged.

    Attributes:
        smoothing: The strength of smoothed gradients.
        surrogate_indices: Each image's index into `surrogates`, or None if all use the first.
        min_compiled_size: Calls of at least this padded size are compiled. None compiles none.
    """

    victim: VictimModel
    counter: PassCounter
    plan: ExecutionPlan = EXACT_PLAN
    smoothing: float = 0
    surrogates: Sequence[Surrogate] = (TRUE_GRADIENT,)
    surrogate_indices: Tensor | None = None
    min_compiled_size: int | None = None

    def run_exact(
        self, indices: Tensor, images: Candidates, reduce: Reducer, forward: Model | None = None
    ) -> list[Any]:
        """Reduce the outputs of the unmodified model, or of `forward`, always executed eagerly."""
        return self._map_reduced(indices, images, reduce, partial(self.victim, forward=forward))

    def run_postprocessed(
        self, indices: Tensor, images: Candidates, reduce: Reducer, model: Model
    ) -> list[Any]:
        """Like `run_exact`, for a `model` whose outputs have another layout than the victim's."""
        layout = self.victim.layout  # a replayed graph does not set it again
        try:
            return self.run_exact(indices, images, reduce, model)
        finally:
            self.victim.layout = layout

    def run_forward(self, indices: Tensor, images: Candidates, reduce: Reducer) -> list[Tensor]:
        """Reduce the outputs under the execution plan."""
        return self._map_reduced(
            indices, images, reduce, lambda x: self._run_pass(x, None)[0][: len(x)]
        )

    def read_network_inputs(self, indices: Tensor, images: Tensor) -> Tensor:
        """Return the output of the model's preprocessing, shape (N, C, H, W), by an exact pass.

        For an ensemble it is that of the last member. Without one, it is the model's input.
        """

        def read_chunk(chunk: Tensor, _: Tensor) -> tuple[Tensor]:
            inputs = self.victim.convert_to_inputs(self.victim.batching.pad_batch(chunk))
            trace = Trace(inputs, [])

            def run_model(x: Tensor) -> Any:
                with trace:
                    return call_model_code(_get_model(self.victim, self.plan), x)

            self.victim(chunk, run_model)
            inputs = trace.network_inputs[-1].images if trace.network_inputs else inputs
            return (inputs[: len(chunk)].to(chunk),)

        return self._map_forward(indices, images, read_chunk)[0]

    def _map_forward(self, indices: Tensor, images: Candidates, function: Reducer) -> list[Any]:
        def run_chunk(chunk: slice) -> tuple[Any, ...]:
            self.counter.add_passes(indices[chunk])
            return function(select_candidates(images, chunk), indices[chunk])

        return self.victim.map_chunks(len(indices), run_chunk)

    def _map_reduced(
        self, indices: Tensor, images: Candidates, reduce: Reducer, forward: Model
    ) -> list[Any]:
        return self._map_forward(
            indices,
            images,
            lambda x, chunk_indices: reduce(self._unpack(forward(x)), chunk_indices),
        )

    def _unpack(self, packed: Tensor) -> Outputs:
        return self.victim.layout.unpack_outputs(packed)

    def run_incremental(
        self, indices: Tensor, images: Candidates, reduce: Reducer, clean: Tensor
    ) -> list[Tensor]:
        """Like `run_forward`, for candidates that differ from `clean[indices]` in few pixels."""
        victim, mode = self.victim, self.plan.incremental
        block_count = victim.batching.incremental_chunk_size // CANDIDATE_BLOCK_SIZE
        if not (mode and block_count) or mode.net_savings < 0:
            return self.run_forward(indices, images, reduce)

        def run_chunk(chunk: slice) -> Sequence[Tensor]:
            chunk_indices, candidates = indices[chunk], select_candidates(images, chunk)
            distinct, inverse = chunk_indices.unique(return_inverse=True)
            if mode.net_savings < 0 or 2 * len(inverse) < CANDIDATE_BLOCK_SIZE * len(distinct):
                return self.run_forward(chunk_indices, candidates, reduce)
            clean_inputs, report = victim.convert_to_inputs(clean[distinct]), get_active_report()
            forward = partial(mode.run_model, _get_model(victim, self.plan), clean_inputs, inverse)
            try:
                packed = victim(candidates, partial(self.plan.run_model, forward))
            except (ModelError, RuntimeError) as error:
                if not (isinstance(error, ModelError) or is_out_of_memory(error)):
                    raise
                mode.net_savings = -torch.inf
                report.add_fallback(Component.INCREMENTAL_PASSES, format_error_cause(error))
                return self.run_forward(chunk_indices, candidates, reduce)
            self.counter.add_passes(chunk_indices)
            report.optimizations.add(Component.INCREMENTAL_PASSES)
            if mode.net_savings < 0:
                report.add_fallback(Component.INCREMENTAL_PASSES, "slower than dense passes")
            return reduce(self._unpack(packed), chunk_indices)

        size = block_count * CANDIDATE_BLOCK_SIZE
        chunks = [run_chunk(slice(n, n + size)) for n in range(0, len(indices), size)]
        return [concatenate_batches(parts) for parts in zip(*chunks, strict=True)]

    def compute_gradients(
        self, indices: Tensor, images: Candidates, reduce: Reducer, objective: Objective
    ) -> list[Tensor]:
        """Like `compute_surrogate_gradients`, with each image's own surrogate."""
        if self.surrogate_indices is None:
            return self.compute_surrogate_gradients(
                self.surrogates[0], indices, images, reduce, objective
            )
        choices, order = self.surrogate_indices[indices].sort(stable=True)
        groups = order.split(choices.bincount(minlength=len(self.surrogates)).tolist())
        outputs = [
            self.compute_surrogate_gradients(
                surrogate, indices[group], select_candidates(images, group), reduce, objective
            )
            for surrogate, group in zip(self.surrogates, groups, strict=True)
            if len(group)
        ]
        return [torch.cat(parts)[order.argsort()] for parts in zip(*outputs, strict=True)]

    def compute_surrogate_gradients(
        self,
        surrogate: Surrogate,
        indices: Tensor,
        images: Candidates,
        reduce: Reducer,
        objective: Objective,
    ) -> list[Tensor]:
        """Return the reduced outputs, `objective`, and its `surrogate` gradient per 8-bit step."""

        def run_chunk(chunk: slice) -> tuple[Tensor, ...]:
            chunk_indices, candidates = indices[chunk], select_candidates(images, chunk)
            self.counter.add_passes(chunk_indices)
            padded, pullback = self._run_pass(candidates, surrogate)
            packed = padded[: len(candidates)]
            reduced = reduce(self._unpack(packed), chunk_indices)
            with torch.enable_grad():
                leaf = packed.detach().requires_grad_()
                losses = objective(self._unpack(leaf), chunk_indices)
                if pullback is None or not losses.requires_grad:
                    return *reduced, losses.detach(), torch.zeros_like(candidates)
                (cotangent,) = torch.autograd.grad(losses.sum(), leaf, materialize_grads=True)
            if padding_count := len(padded) - len(packed):
                cotangent = F.pad(cotangent, (0, 0, 0, padding_count))
            self.counter.add_passes(chunk_indices, backward=True)
            return *reduced, losses.detach(), pullback(cotangent)[: len(candidates)].contiguous()

        return self.victim.map_chunks(len(indices), run_chunk)

    def _run_pass(
        self, images: Tensor, surrogate: Surrogate | None
    ) -> tuple[Tensor, Pullback | None]:
        """Run one chunk, forward-only if `surrogate` is None. The outputs include padding."""
        victim, smoothing = self.victim, self.smoothing if surrogate else 0
        eager_pass = partial(_run_eager_pass, victim, self.plan, surrogate, smoothing)
        if not victim.batching.static_shapes:
            return eager_pass(images)
        images = victim.batching.pad_batch(images)
        output_form = (
            victim.may_end_in_softmax,
            victim.may_return_probabilities,
            repr(victim.criterion),
        )
        key = self.plan, surrogate, smoothing, output_form
        use_compiler = self.min_compiled_size is not None and len(images) >= min(
            self.min_compiled_size, victim.chunk_size
        )
        optimizer = PassOptimizer(victim.model, eager_pass, key, victim.cache)
        return optimizer.select_pass(images, use_compiler=use_compiler)(images)


def _get_model(victim: VictimModel, plan: ExecutionPlan) -> Model:
    return plan.interpreted_model or victim.model


def _run_eager_pass(
    victim: VictimModel,
    plan: ExecutionPlan,
    surrogate: Surrogate | None,
    smoothing: float,
    images: Tensor,
) -> tuple[Tensor, Pullback | None]:
    model = _get_model(victim, plan)
    if surrogate is None:
        return victim(images, partial(plan.run_model, model)), None
    images = images.detach().requires_grad_()
    with torch.enable_grad():
        packed = victim(
            images, partial(plan.run_model, partial(surrogate, model, strength=smoothing))
        )
    if victim.has_reentrant_checkpoint:
        cause = "a checkpoint with use_reentrant=True recomputes its layers unmodified"
        if plan.prepared_weights:
            raise ModelError(cause)
        if surrogate.smoothed:
            get_active_report().add_fallback(Component.SURROGATE, cause)
    if not packed.requires_grad:
        return packed, None
    return packed.detach(), lambda cotangent: victim.backpropagate(packed, [images], cotangent)[0]
