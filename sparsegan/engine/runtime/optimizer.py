"""Replace an eager pass with a compiled or captured one, after checking that they agree."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from sparsegan.engine.fast_paths.operations import Model
from sparsegan.engine.runtime.cache import RuntimeCache
from sparsegan.engine.runtime.errors import format_error_cause
from sparsegan.engine.runtime.graphs import CapturedPass
from sparsegan.engine.runtime.model_pass import (
    ModelPass,
    are_outputs_close,
    find_host_dependency,
    run_test_pass,
)
from sparsegan.engine.runtime.model_state import has_hooks, snapshot_attributes
from sparsegan.engine.runtime.report import Component, get_active_report
from sparsegan.utils.errors import ModelError, is_out_of_memory

_EAGER_CALLS_BEFORE_CAPTURE = 3  # a capture and its check cost about as much
# Relative L2 distances from the eager outputs. A replay runs the same kernels, of which a few
# accumulate in arbitrary order. Fused kernels skip intermediate rounding.
_REPLAY_TOLERANCE, _COMPILE_TOLERANCE = 0.01, 0.3


@dataclass(frozen=True)
class PassOptimizer:
    """Optimizes the eager pass `model_pass` of `model`. Equal values of `key` mean equal passes.

    The passes that these checks run are not charged to any image.
    """

    model: Model
    model_pass: ModelPass
    key: Hashable
    cache: RuntimeCache

    def select_pass(self, images: Tensor, *, use_compiler: bool) -> ModelPass:
        """Return the fastest checked pass for inputs in the shape of `images`."""
        model_pass, report = self.model_pass, get_active_report()
        if use_compiler:
            compiled = self.cache.get_or_create(
                (Component.COMPILE, self.key, len(images)), lambda: self._compile_pass(images)
            )
            if isinstance(compiled, str):
                report.add_fallback(Component.COMPILE, compiled)
            else:
                model_pass = compiled
                report.optimizations.add(Component.COMPILE)

        pool, key = self.cache.graph_pool, (self.key, len(images), use_compiler)
        pool.call_counts[key] += 1
        if pool.is_disabled or pool.call_counts[key] <= _EAGER_CALLS_BEFORE_CAPTURE:
            return model_pass
        if key not in pool.passes:
            pool.passes[key] = self._capture_pass(model_pass, images)
        component = Component.CUDA_GRAPHS if images.is_cuda else Component.EMULATED_GRAPHS
        if isinstance(captured := pool.passes[key], str):
            report.add_fallback(component, captured)
            return model_pass
        report.optimizations.add(component)
        return captured

    def _find_eager_only_cause(self, images: Tensor) -> str | None:
        """Return why the pass must run as Python code at every call, or None."""

        def inspect_pass() -> str | None:
            if has_hooks(self.model):
                return "the model has hooks"
            attributes = snapshot_attributes(self.model)
            operation = find_host_dependency(self.model_pass, images)
            if snapshot_attributes(self.model) != attributes:
                return "the model modifies its own attributes in a pass"
            return operation and f"the pass depends on the host, in `{operation}`"

        return self.cache.get_or_create(("eager_only_cause", self.key), inspect_pass)

    def _compile_pass(self, images: Tensor) -> ModelPass | str:
        """Return the compiled pass, or the cause for which there is none."""
        from sparsegan.engine.runtime.fusion import CompiledPass  # its imports take seconds

        if cause := self._find_eager_only_cause(images):
            return cause
        expected = run_test_pass(self.model_pass, images)
        try:
            compiled = CompiledPass(self.model_pass, _perturb_images(images), expected[0])
        except ModelError as error:
            return f"tracing raised {format_error_cause(error)}"
        if not are_outputs_close(run_test_pass(compiled, images), expected, _COMPILE_TOLERANCE):
            return "the compiled pass differs from the eager pass"
        return compiled

    def _capture_pass(self, model_pass: ModelPass, images: Tensor) -> CapturedPass | str:
        """Return the captured pass, or the cause for which there is none."""
        if cause := self._find_eager_only_cause(images):
            return cause
        expected = run_test_pass(model_pass, images)
        try:
            captured = CapturedPass(model_pass, _perturb_images(images), self.cache.graph_pool)
        except (ModelError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return f"the capture raised {format_error_cause(error)}"
        if not are_outputs_close(run_test_pass(captured, images), expected, _REPLAY_TOLERANCE):
            return "the replay differs from the eager pass"
        return captured


def _perturb_images(images: Tensor) -> Tensor:
    """Return other images to record on, so that the check detects a value frozen in the graph."""
    return images.flip(2)
