"""Base classes that both `pytorch_lightning.Trainer` and `lightning.Trainer` accept.

The two packages are separate copies of the same code, and each Trainer rejects the other's classes.
These subclass `pytorch_lightning`'s. When one is instantiated and the user has imported
`lightning`, they also become subclasses of `lightning`'s. sparsegan never imports it, so a user
must import it before creating the module, DataModule or callback.
"""

import inspect
import sys
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, Self

import pytorch_lightning as pl
from torch import nn


class _DualPackageMixin:
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:  # unlike __init__, unpickling calls it
        if lightning := sys.modules.get("lightning.pytorch"):
            _add_lightning_bases(lightning)
        return super().__new__(cls)


class LightningModule(_DualPackageMixin, pl.LightningModule):
    """A `LightningModule` of both packages."""


class LightningDataModule(_DualPackageMixin, pl.LightningDataModule):
    """A `LightningDataModule` of both packages."""


class Callback(_DualPackageMixin, pl.Callback):
    """A `Callback` of both packages."""


class BasePredictionWriter(_DualPackageMixin, pl.callbacks.BasePredictionWriter):
    """A `BasePredictionWriter` of both packages."""


class _MethodDispatcher:
    """Binds `lightning_method` while a `lightning.Trainer` is attached, else `default_method`.

    A Trainer treats a hook as overridden unless its code equals that of its own package's hook.
    """

    def __init__(self, default_method: Any, lightning_method: Any, trainer_class: type) -> None:
        self.default_method, self.lightning_method = default_method, lightning_method
        self.trainer_class = trainer_class

    def __get__(self, instance: object, owner: type) -> Any:
        attributes = getattr(instance, "__dict__", {})
        trainer = attributes.get("_trainer") or attributes.get("trainer")
        is_lightning = isinstance(trainer, self.trainer_class)
        method = self.lightning_method if is_lightning else self.default_method
        return method.__get__(instance, owner)


@cache
def _add_lightning_bases(lightning: ModuleType) -> None:
    Callback.__bases__ += (lightning.Callback,)
    BasePredictionWriter.__bases__ += (lightning.callbacks.BasePredictionWriter,)
    for cls in (LightningModule, LightningDataModule):
        lightning_base = getattr(lightning, cls.__name__)
        for name, method in inspect.getmembers_static(cls):
            is_public = isinstance(method, FunctionType) and not name.startswith("_")
            if is_public and hasattr(lightning_base, name) and not hasattr(nn.Module, name):
                lightning_method = getattr(lightning_base, name)
                setattr(cls, name, _MethodDispatcher(method, lightning_method, lightning.Trainer))
        cls.__bases__ += (lightning_base,)
