"""Load files that contain both code and weights: torch.export programs and TorchScript."""

import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from sparsegan.config import ModelOptions, Task
from sparsegan.data import Preprocess
from sparsegan.models.classifier import Classifier
from sparsegan.models.outputs import call_in_batches
from sparsegan.utils.errors import reraise_as_user_error


class ExportedModel(nn.Module):
    """Runs a torch.export program on any device, and with batch sizes outside `batch_range`."""

    def __init__(self, program: ExportedProgram, batch_range: tuple[int, int]) -> None:
        super().__init__()
        self.exported, self.program = program, program.module()
        self.batch_range, self.device = batch_range, torch.device("cpu")

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # The graph contains device constants, which `.to()` does not update.
        self.device = fn(torch.empty(0, device=self.device)).device
        self.exported = move_to_device_pass(self.exported, self.device)
        self.program = self.exported.module()
        return self

    def train(self, mode: bool = True) -> Self:
        """Set only this module's flag, because the program's `train` raises."""
        self.training = mode
        return self

    def forward(self, images: Tensor) -> Any:
        return call_in_batches(self.program, images, *self.batch_range)


def load_exported_program(path: Path, options: ModelOptions, task: Task) -> Classifier:
    with reraise_as_user_error(f"Cannot load {path}", "Save it with torch.export.save."):
        program = torch.export.load(path)
        name = program.graph_signature.user_inputs[0]
        shape = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
        batch_size, channels, height, width = (x if isinstance(x, int) else None for x in shape)
        bounds = None if batch_size else program.range_constraints[shape[0].node.expr]
    min_size = max_size = batch_size or 0
    if bounds is not None:
        # torch.export gives every dynamic dimension a lower bound of 2, but accepts 1.
        min_size = int(bounds.lower) if bounds.lower > 2 else 1
        max_size = int(min(bounds.upper, sys.maxsize - 1))
    preprocess = Preprocess((height, width) if height and width else None, channels=channels)
    return Classifier(ExportedModel(program, (min_size, max_size)), preprocess)


def is_torchscript_file(path: Path) -> bool:
    """Inspect the archive, because TorchScript files and checkpoints have the same suffixes."""
    if not zipfile.is_zipfile(path):
        return False
    with reraise_as_user_error(f"Cannot read {path}"), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def load_torchscript(path: Path, options: ModelOptions, task: Task) -> Classifier:
    hint = "TorchScript is deprecated: save the model with torch.export.save."
    with (
        reraise_as_user_error(f"Cannot load {path}", hint),
        warnings.catch_warnings(action="ignore"),
    ):
        from torch.jit._serialization import load  # torch has no public loader

        net = load(path, map_location="cpu").eval()
    return Classifier(net)
