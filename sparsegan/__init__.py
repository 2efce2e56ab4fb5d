"""Sparse (L0) adversarial attacks on image classifiers, and how visible they are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sparsegan.api.analysis import detect, transfer, verify
    from sparsegan.api.comparison import compare
    from sparsegan.api.evaluation import evaluate
    from sparsegan.api.fitting import harden, train
    from sparsegan.api.grids import grid
    from sparsegan.api.results import Evaluation, load_run
    from sparsegan.utils.errors import ModelError, UserError

__version__ = "0.2.0"  # not from package metadata: attack.py also runs in an uninstalled checkout
__all__ = [
    "Evaluation",
    "ModelError",
    "UserError",
    "compare",
    "detect",
    "evaluate",
    "grid",
    "harden",
    "load_run",
    "train",
    "transfer",
    "verify",
]

# Imported on first access, so that `sparsegan.attacks` and `--help` do not import Lightning.
_EXPORTS_BY_MODULE = {
    "api.analysis": ("detect", "transfer", "verify"),
    "api.comparison": ("compare",),
    "api.evaluation": ("evaluate",),
    "api.fitting": ("harden", "train"),
    "api.grids": ("grid",),
    "api.results": ("Evaluation", "load_run"),
    "utils.errors": ("ModelError", "UserError"),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"sparsegan.{module}"), name)
    raise AttributeError(f"module 'sparsegan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
