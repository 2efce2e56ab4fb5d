"""The search problem that every attack receives, and the runtime that calls the model."""

from sparsegan.engine.problem.flags import Flag
from sparsegan.engine.problem.gradient_diagnostics import diagnose_gradients
from sparsegan.engine.problem.problem import Problem
from sparsegan.engine.problem.result import Result
from sparsegan.engine.problem.search_history import SIZE_NOT_FOUND, UNLIMITED_BUDGET
from sparsegan.engine.problem.verification import Outcome

__all__ = [
    "SIZE_NOT_FOUND",
    "UNLIMITED_BUDGET",
    "Flag",
    "Outcome",
    "Problem",
    "Result",
    "diagnose_gradients",
]
