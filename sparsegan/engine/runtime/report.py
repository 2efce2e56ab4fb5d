"""A record of how the model was executed: precision, surrogates, optimizations and fallbacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple, Self

from sparsegan.utils.queries import register_query_hook


class Component(StrEnum):
    """An optional part of the execution, which may be used or may fall back."""

    STATIC_SHAPES = auto()
    PREPARED_WEIGHTS = auto()
    BFLOAT16 = auto()
    CONVERSION = auto()
    TORCHSCRIPT_INTERPRETER = auto()
    INCREMENTAL_PASSES = auto()
    CUDA_GRAPHS = auto()
    EMULATED_GRAPHS = auto()
    COMPILE = auto()
    SURROGATE = auto()
    CHUNK = auto()
    BATCH = auto()


class Fallback(NamedTuple):
    """A component that was dropped or reduced, and the cause."""

    component: str
    cause: str


@dataclass
class ExecutionReport:
    """How the model was executed. Each set is the union over all batches.

    Attributes:
        precisions: The dtypes of the search.
        surrogates: The names of the backward passes that the search used.
        optimizations: The `Component` values that were used.
        fallbacks: The components that were dropped or reduced.
        model_inputs: All images that the model received, including padding and checks.
        queries: The images that were sent to a server, including retries.
    """

    precisions: set[str] = field(default_factory=set)
    surrogates: set[str] = field(default_factory=set)
    optimizations: set[str] = field(default_factory=set)
    fallbacks: set[Fallback] = field(default_factory=set)
    model_inputs: int = 0
    queries: int = 0

    def add_queries(self, count: int) -> None:
        self.queries += count

    def add_fallback(self, component: str, cause: str) -> None:
        self.fallbacks.add(Fallback(str(component), cause))

    def update(self, other: ExecutionReport) -> None:
        """Add the entries of `other` to this report."""
        self.precisions |= other.precisions
        self.surrogates |= other.surrogates
        self.optimizations |= other.optimizations
        self.fallbacks |= other.fallbacks
        self.model_inputs += other.model_inputs
        self.queries += other.queries

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, as in `summary.json`."""
        return {
            "precisions": sorted(self.precisions),
            "surrogates": sorted(self.surrogates),
            "optimizations": sorted(map(str, self.optimizations)),
            "fallbacks": [fallback._asdict() for fallback in sorted(self.fallbacks)],
            "model_inputs": self.model_inputs,
            **({"queries": self.queries} if self.queries else {}),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(
            set(data["precisions"]),
            set(data["surrogates"]),
            set(data["optimizations"]),
            {Fallback(**fallback) for fallback in data["fallbacks"]},
            data["model_inputs"],
            data.get("queries", 0),
        )


_ACTIVE_REPORT: ContextVar[ExecutionReport | None] = ContextVar("execution_report", default=None)


def get_active_report() -> ExecutionReport:
    """Return the report of the innermost `collect_report`, or else one that is discarded."""
    return _ACTIVE_REPORT.get() or ExecutionReport()


@contextmanager
def collect_report() -> Iterator[ExecutionReport]:
    """Yield the report of the enclosed model calls, and add it to any enclosing report."""
    report = ExecutionReport()
    token = _ACTIVE_REPORT.set(report)
    try:
        with register_query_hook(report.add_queries):
            yield report
    finally:
        _ACTIVE_REPORT.reset(token)
        get_active_report().update(report)
