"""Check execution plans and surrogates against the exact logits, and drop those that fail."""

from dataclasses import replace

import torch
from torch import Tensor

from sparsegan.engine.problem.criterion import BatchCriterion, find_mismatches
from sparsegan.engine.problem.search_history import SearchHistory
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.problem.verification import create_nondeterminism_error
from sparsegan.engine.runtime.errors import format_error_cause
from sparsegan.engine.runtime.execution_plan import EXACT_PLAN, ExecutionPlan
from sparsegan.engine.runtime.model_runner import ModelRunner
from sparsegan.engine.runtime.report import Component, get_active_report
from sparsegan.engine.surrogates import Surrogate
from sparsegan.utils.errors import ModelError

_TRIAL_SIZES = 4, 16  # the units that the trials of a surrogate change, at an eps of 255
_MIN_RELATIVE_GAIN = 0.5  # by which a later surrogate must beat an earlier one
_MIN_BUDGET_FOR_TRIALS = 30
# Multiples of the logit noise. An approximate plan may be off by a tenth of the largest logit.
_EXACT_TOLERANCE, _APPROXIMATE_TOLERANCE = 4, 2000


class ExecutionPlanSelector:
    """Tries plans and surrogates on the clean images.

    Attributes:
        runner: Has the selected plan and surrogates after `select_runner`.
        gradient: Of the clean margins, by each image's selected surrogate.
        margin_error_bound: How far the margin of an approximate plan may be from the exact one.
    """

    def __init__(
        self,
        runner: ModelRunner,
        history: SearchHistory,
        threat_model: ThreatModel,
        criterion: BatchCriterion,
        budget: int,
    ) -> None:
        self.runner = runner
        self.gradient = torch.zeros_like(threat_model.clean)
        self.margin_error_bound = torch.zeros_like(criterion.noise)
        self._history, self._threat_model = history, threat_model
        self._criterion, self._budget = criterion, budget
        self._plans: list[ExecutionPlan] = []  # not yet ruled out
        self._is_plan_checked = False

    def has_budget(self, indices: Tensor, cost: int) -> bool:
        """Return whether `indices` is not empty, and all of its images have `cost` passes left."""
        if not len(indices):
            return False
        return int(self._history.count_passes()[indices].max()) + cost < self._budget

    def select_runner(
        self,
        indices: Tensor,
        plans: list[ExecutionPlan],
        compared: list[Surrogate],
        fallbacks: list[Surrogate],
    ) -> None:
        """Select the first of `plans` that matches the model, and a surrogate for each image.

        An image gets the best of `compared`, or else the first of `fallbacks` with a gradient.
        """
        self._plans, surrogates = plans, [*compared, *fallbacks]
        choices = torch.zeros_like(self._history.sizes)
        best_scores = torch.full_like(self.margin_error_bound, -torch.inf)
        runs_trials = len(compared) > 1 and self.has_budget(indices, _MIN_BUDGET_FOR_TRIALS)
        for surrogate_index, surrogate in enumerate(surrogates):
            is_compared = runs_trials and surrogate_index < len(compared)
            tested = indices if is_compared else indices[best_scores[indices].isinf()]
            if surrogate_index and not self.has_budget(tested, 3):
                continue
            if (gradient := self._run_first_pass(tested, surrogate)) is None:
                continue
            if (
                not surrogate_index
            ):  # an unusable gradient is kept for the diagnostics until it is replaced
                self.gradient[tested] = gradient
            usable = (gradient.sum((1, 2)).isfinite() & gradient.flatten(1).any(1)).nonzero()[:, 0]
            if len(usable) < len(tested):
                cause = f"{surrogate.name}: the gradient of an image is zero or not finite"
                get_active_report().add_fallback(Component.SURROGATE, cause)
            tested, gradient = tested[usable], gradient[usable]
            previous, scores = best_scores[tested], torch.zeros_like(best_scores[tested])
            if is_compared and len(tested):
                scores = self._score_gradient(tested, gradient)
            is_better = previous.isinf() | (scores > previous + _MIN_RELATIVE_GAIN * previous.abs())
            improved = is_better.nonzero()[:, 0]
            tested = tested[improved]
            choices[tested], best_scores[tested] = surrogate_index, scores[improved]
            self.gradient[tested] = gradient[improved]
        if not self._is_plan_checked and (not compared or self.has_budget(indices, 2)):
            self._run_first_pass(indices, None)
        if compared:
            used_indices, choices[indices] = choices[indices].unique(return_inverse=True)
            selected = [surrogates[surrogate_index] for surrogate_index in used_indices.tolist()]
            surrogate_indices = choices if len(selected) > 1 else None
            self.runner = replace(
                self.runner, surrogates=selected, surrogate_indices=surrogate_indices
            )
            get_active_report().surrogates.update(surrogate.name for surrogate in selected)

    def _run_first_pass(self, indices: Tensor, surrogate: Surrogate | None) -> Tensor | None:
        """Select the first plan that matches the clean logits, and return its clean gradient."""
        clean, criterion = self._threat_model.clean[indices], self._criterion
        expected, noise = criterion.clean_logits[indices], criterion.logit_noise[indices]
        failures: list[tuple[ExecutionPlan, str]] = []
        for plan in self._plans:
            if failures and not self.has_budget(indices, 2):
                break
            runner, gradient = replace(self.runner, plan=plan), None
            try:
                if surrogate:
                    logits, _, _, gradient = runner.compute_surrogate_gradients(
                        surrogate,
                        indices,
                        clean,
                        criterion.reduce_outputs,
                        criterion.compute_losses,
                    )
                else:
                    logits, _ = runner.run_forward(indices, clean, criterion.reduce_outputs)
            except ModelError as error:  # the model rejects this layout, dtype or autograd graph
                failures.append((plan, format_error_cause(error)))
                continue
            tolerance = noise * (
                _APPROXIMATE_TOLERANCE if plan.is_approximate else _EXACT_TOLERANCE
            )
            if find_mismatches(logits, expected, tolerance).any():
                if plan == EXACT_PLAN:
                    raise create_nondeterminism_error(logits, expected, tolerance)
                failures.append((plan, "the logits differ from the model's"))
                continue
            if plan.is_approximate:
                errors = (logits - expected).nan_to_num(0, 0, 0)
                self.margin_error_bound[indices] = criterion.definition.estimate_margin_error(
                    3 * errors.square().mean(1).sqrt() + 40 * noise, expected
                )
            self.runner, self._plans, self._is_plan_checked = runner, [plan], True
            _report_plan_failures(failures, plan)
            return gradient
        if surrogate:
            cause = f"{surrogate.name}: {failures[-1][1]}"
            get_active_report().add_fallback(Component.SURROGATE, cause)
        else:
            _report_plan_failures(failures, EXACT_PLAN)
        return None

    def _score_gradient(self, indices: Tensor, gradient: Tensor) -> Tensor:
        """Return how far the margin falls when the units that `gradient` ranks first change."""
        threat_model, criterion = self._threat_model, self._criterion
        units = threat_model.units
        delta = threat_model.compute_corner_delta(indices, gradient)
        gains = -units.sum_values(delta * gradient)
        clean_margins = criterion.clean_margin[indices]
        decrease = torch.zeros_like(clean_margins)
        for size in _TRIAL_SIZES:
            size = min(round(size * 255 / threat_model.eps), -(-units.total // 8))
            selected = torch.zeros_like(gains).scatter_(1, gains.topk(size).indices, 1)
            images = threat_model.clean[indices] + delta * units.broadcast_to_values(selected)
            _, margins = self.runner.run_forward(indices, images, criterion.reduce_outputs)
            decrease += (clean_margins - margins).nan_to_num(0, 0, 0)
        return decrease


def _report_plan_failures(
    failures: list[tuple[ExecutionPlan, str]], selected: ExecutionPlan
) -> None:
    """Report each dropped component, with the cause of the last failed plan that had it."""
    causes = {component: cause for plan, cause in failures for component in plan.list_components()}
    for component in causes.keys() - selected.list_components():
        get_active_report().add_fallback(component, causes[component])
