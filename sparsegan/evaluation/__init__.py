"""Attack a model under a Lightning Trainer, and measure how robust it is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparsegan.evaluation.metrics import RobustnessMetrics
    from sparsegan.evaluation.module import AttackModule
    from sparsegan.evaluation.outcomes import Outcomes

__all__ = ["AttackModule", "Outcomes", "RobustnessMetrics"]
_MODULES = {"AttackModule": "module", "Outcomes": "outcomes", "RobustnessMetrics": "metrics"}


def __getattr__(name: str) -> Any:
    # Lightning and torchmetrics take seconds to import, and `compare` needs neither.
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
