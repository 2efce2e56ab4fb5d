"""Build a Problem from a model and a batch: the clean pass, the plan and the first gradient."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsegan.engine.fast_paths import incremental
from sparsegan.engine.fast_paths.operations import ROUNDING_OPERATIONS, Model, call_model_code
from sparsegan.engine.fast_paths.precision import Precision, should_use_bfloat16
from sparsegan.engine.fast_paths.prepared_weights import PreparedWeights
from sparsegan.engine.fast_paths.torchscript import create_interpreted_model, find_script_modules
from sparsegan.engine.fast_paths.trace import Trace
from sparsegan.engine.problem.criterion_binding import bind_criterion
from sparsegan.engine.problem.gradient_diagnostics import GradientDiagnostics
from sparsegan.engine.problem.plan_selection import ExecutionPlanSelector
from sparsegan.engine.problem.problem import Problem
from sparsegan.engine.problem.randomness import RandomStreams
from sparsegan.engine.problem.search_history import UNLIMITED_BUDGET, SearchHistory
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.problem.verification import Verifier
from sparsegan.engine.runtime.errors import convert_model_errors, format_error_cause
from sparsegan.engine.runtime.execution_plan import EXACT_PLAN, ExecutionPlan
from sparsegan.engine.runtime.model_runner import ModelRunner
from sparsegan.engine.runtime.model_state import list_model_tensors
from sparsegan.engine.runtime.report import Component, get_active_report
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.engine.surrogates import TRUE_GRADIENT, Surrogate, propose_surrogates
from sparsegan.models.conversion import has_conversion
from sparsegan.utils.errors import ModelError

_MASKED_FRACTION = 0.1  # of zero gradient entries, above which preprocessing counts as masking
_TRACED_CHUNK_DIVISOR = 16  # a trace holds every activation, so a device traces a smaller call


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The settings of an attack that the engine needs."""

    seed: int = 0
    kappa: float = 0
    budget: int = UNLIMITED_BUDGET
    gradients: bool = True
    smoothing: float = 0  # above 0, gradients come from surrogates
    precision: Precision = "float32"
    compile: bool = False


def build_problem(
    victim: VictimModel,
    threat_model: ThreatModel,
    annotations: Any,
    options: SearchOptions,
) -> Problem:
    """Run the clean images, and select how the search runs the model."""
    clean, history = threat_model.clean, SearchHistory(threat_model.clean)
    all_indices = torch.arange(len(clean), device=clean.device)
    runner = ModelRunner(victim, history, smoothing=options.smoothing)
    tracer = _TracingModel(victim, victim.model)
    criterion = bind_criterion(
        runner, clean, annotations, options.kappa, tracer, tracer.first_call_size
    )
    trace = tracer.traces[0]
    attackable_mask = criterion.attackable_mask & threat_model.mutable_mask.any(1)
    selector = ExecutionPlanSelector(runner, history, threat_model, criterion, options.budget)

    if len(indices := attackable_mask.nonzero()[:, 0]):
        base_plan = ExecutionPlan(use_conversion=has_conversion(victim.model))
        if find_script_modules(victim.model) and selector.has_budget(indices, 4):
            base_plan, trace = _interpret_scripts(runner, indices, clean, base_plan, trace)
        compared, fallbacks = [TRUE_GRADIENT] if options.gradients else [], list[Surrogate]()
        if options.gradients and options.smoothing:
            compared, fallbacks = propose_surrogates(trace)
        plans = _list_plans(victim, base_plan, trace, options)
        selector.select_runner(indices, plans, compared, fallbacks)
        runner = selector.runner
        if options.compile:  # each size compiles separately, so only full calls do
            full_size = victim.batching.get_padded_size(min(len(indices), victim.chunk_size))
            runner = replace(runner, min_compiled_size=full_size)
        _report_plan(runner)

    diagnostics = GradientDiagnostics(len(clean), clean.device)
    gradient = diagnostics.sanitize_gradient(all_indices, selector.gradient)
    gradient = threat_model.project_gradient(gradient)
    if options.gradients:
        diagnostics.vanished = attackable_mask & diagnostics.usable & ~gradient.flatten(1).any(1)
        diagnostics.responsive = attackable_mask & diagnostics.usable
        if trace.masks_gradients and not options.smoothing:
            zero_fraction = (gradient == 0).float().mean((1, 2))
            diagnostics.masked = attackable_mask & (zero_fraction > _MASKED_FRACTION)
    return Problem(
        threat_model=threat_model,
        criterion=criterion,
        runner=runner,
        history=history,
        verifier=Verifier(runner, history, threat_model, criterion, selector.margin_error_bound),
        diagnostics=diagnostics,
        random=RandomStreams(clean, options.seed),
        budget=torch.full_like(all_indices, options.budget),
        attackable_mask=attackable_mask,
        margin=criterion.clean_margin,
        gradient=gradient,
        # A filter that starts with a convolution shows as a second network input.
        has_preprocessing=len(trace.network_inputs) > (1 if trace.only_normalizes else 0),
    )


class _TracingModel:
    """Calls `model`, and traces its first call, which should have at most `first_call_size`."""

    def __init__(self, victim: VictimModel, model: Model) -> None:
        self._victim, self._model, self.traces = victim, model, list[Trace]()
        self.first_call_size: int | None = None
        if victim.batching.static_shapes:
            self.first_call_size = max(victim.chunk_size // _TRACED_CHUNK_DIVISOR, 1)

    def __call__(self, inputs: Tensor) -> Any:
        if self.traces:
            return call_model_code(self._model, inputs)
        with Trace(inputs.clone(), list_model_tensors(self._victim.model)) as trace:
            output = call_model_code(self._model, inputs)
        self.traces.append(trace)
        return output


def _interpret_scripts(
    runner: ModelRunner, indices: Tensor, clean: Tensor, plan: ExecutionPlan, trace: Trace
) -> tuple[ExecutionPlan, Trace]:
    """Return `plan` with an interpreted model and its trace, or the arguments if that fails."""
    victim = runner.victim
    try:
        with convert_model_errors():
            model = victim.cache.get_or_create(
                Component.TORCHSCRIPT_INTERPRETER, lambda: create_interpreted_model(victim.model)
            )
        tracer, traced = _TracingModel(victim, model), indices[: victim.chunk_size]
        split = tracer.first_call_size or len(traced)
        for part in filter(len, (traced[:split], traced[split:])):
            runner.run_exact(part, clean[part], lambda *_: (), tracer)
    except (ModelError, NotImplementedError) as error:
        get_active_report().add_fallback(
            Component.TORCHSCRIPT_INTERPRETER, format_error_cause(error)
        )
        return plan, trace
    return replace(plan, interpreted_model=model), tracer.traces[0]


def _list_plans(
    victim: VictimModel, base_plan: ExecutionPlan, trace: Trace, options: SearchOptions
) -> list[ExecutionPlan]:
    """Return the plans to try, from the fastest to the unmodified model."""
    plans = [base_plan] if base_plan == EXACT_PLAN else [base_plan, EXACT_PLAN]
    if trace.network_operations & ROUNDING_OPERATIONS:
        cause = "rounding between layers would amplify their floating-point error"
        get_active_report().add_fallback(Component.PREPARED_WEIGHTS, cause)
        return plans
    bfloat16 = should_use_bfloat16(options.precision, trace)
    dtype, allow_packing = torch.bfloat16 if bfloat16 else trace.images.dtype, not options.compile
    weights = victim.cache.get_or_create(
        (Component.PREPARED_WEIGHTS, trace.get_layer_signature(), dtype, allow_packing),
        lambda: (
            PreparedWeights(trace, dtype, allow_packing=allow_packing) if trace.layers else None
        ),
    )
    mode = None
    is_large = trace.multiplication_count >= incremental.MIN_MULTIPLICATIONS
    if is_large and trace.images.is_cpu and not (bfloat16 or victim.batching.static_shapes):
        mode = incremental.IncrementalMode(trace.multiplication_count)
    return [
        replace(base_plan, prepared_weights=weights, bfloat16=bfloat16, incremental=mode),
        *plans,
    ]


def _report_plan(runner: ModelRunner) -> None:
    report, victim = get_active_report(), runner.victim
    dtype = torch.bfloat16 if runner.plan.bfloat16 else victim.dtype
    report.precisions.add(str(dtype).removeprefix("torch."))
    report.optimizations.update(runner.plan.list_components())
    if victim.batching.static_shapes:
        report.optimizations.add(Component.STATIC_SHAPES)
