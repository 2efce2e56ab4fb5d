"""A network together with its preprocessing."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from sparsegan.config import Task
from sparsegan.data import Preprocess
from sparsegan.models.errors import call_wrapped_model
from sparsegan.models.labels import LabelEncoder, extract_labels
from sparsegan.models.outputs import call_in_batches, extract_scores, move_outputs
from sparsegan.models.placement import get_constant_device, is_cpu_only, reload_script
from sparsegan.models.resizing import Resize
from sparsegan.utils.code import list_referenced_objects
from sparsegan.utils.errors import ConfigError


class Classifier(nn.Module):
    """Normalizes float images `(N, C, H, W)` in [0, 1], and returns the output of `net`.

    Args:
        net: The user's network.
        preprocess: The resize and crop that data loading applies. `forward` does not apply them.
        mean: Subtracted from the images. 1 or 3 values.
        std: The divisor after that. 1 or 3 values.
        class_names: In the order of the network's outputs.
    """

    task: ClassVar[Task] = Task.CLASSIFICATION
    mean: Tensor | None
    std: Tensor | None
    device_marker: Tensor | None  # empty; on the device of a net that `.to` alone does not move

    def __init__(
        self,
        net: nn.Module,
        preprocess: Preprocess | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.net, self.preprocess, self.class_names = net, preprocess or Preprocess(), class_names
        self.register_buffer("device_marker", None, persistent=False)
        self.runs_on_cpu = False  # regardless of the device of the images
        if is_cpu_only(net):
            self.pin_to_cpu()
        elif device := get_constant_device(net):
            self.device_marker = torch.empty(0, dtype=torch.uint8, device=device)
        self.set_normalization(mean, std)
        self.resize: Resize | None = None  # the preprocessing, with --resize_inside
        self.bgr = False  # the net expects reversed channels
        self.output: int | str | None = None  # the index or key of the class scores
        self.label_encoder: LabelEncoder | None = None  # if the net returns only a label
        self.is_batch_dependent = False  # if so, the net is called on one image at a time
        self.file_digest: str | None = None  # of the file that contains its code and weights
        self.architecture: dict[str, Any] | None = None  # of a built-in network
        self.unresolved_setting: str | None = None  # the error message if a default is unreliable

    def copy_settings(self, other: Classifier) -> None:
        """Copy the attributes of `other` that are not constructor arguments."""
        self.resize, self.bgr, self.output = other.resize, other.bgr, other.output
        self.file_digest, self.architecture = other.file_digest, other.architecture
        self.is_batch_dependent, self.label_encoder = other.is_batch_dependent, other.label_encoder
        self.unresolved_setting = other.unresolved_setting
        if other.runs_on_cpu:
            self.pin_to_cpu()

    def pin_to_cpu(self) -> None:
        """Run the net on the CPU from now on, and return its outputs on the images' device."""
        self.cpu()
        self.runs_on_cpu, self.device_marker = True, torch.empty(0, dtype=torch.uint8)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        marker = self.device_marker
        if marker is not None and (device := fn(marker).device) != marker.device:
            if self.runs_on_cpu:
                return self
            self.net = reload_script(self.net, device)
        return super()._apply(fn, recurse)

    def set_normalization(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        if not all(value > 0 for value in std or ()):
            raise ConfigError(f"std must be positive, got {std}.")
        device = next((x.device for x in chain(self.parameters(), self.buffers())), None)
        for name, values in (("mean", mean), ("std", std)):
            if values and len(values) not in (1, 3):
                raise ConfigError(f"{name} must have 1 or 3 values, got {values}.")
            tensor = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1) if values else None
            self.register_buffer(name, tensor if tensor is None else tensor.to(device))

    def get_normalization(self) -> tuple[list[float] | None, list[float] | None]:
        mean, std = (None if x is None else x.flatten().tolist() for x in (self.mean, self.std))
        return mean, std

    def prepare_inputs(self, images: Tensor) -> Tensor:
        """Return the input of `net`."""
        inputs = images if self.resize is None else self.resize(images)
        if self.mean is not None:
            inputs = inputs - self.mean
        if self.std is not None:
            inputs = inputs / self.std
        return (inputs.flip(1) if self.bgr else inputs).to(images.dtype)

    def offload(self, images: Tensor) -> Tensor:
        """Return `images` on the device of `net`."""
        return images.cpu() if self.runs_on_cpu else images

    def call_network(self, images: Tensor) -> Any:
        """Return all outputs of `net`, on the device of `images`."""
        inputs = self.prepare_inputs(self.offload(images))
        if self.is_batch_dependent:
            output = call_in_batches(self.net, inputs, 1, 1)
        else:
            output = call_wrapped_model(self.net, inputs)
        is_offloaded = self.runs_on_cpu and not images.is_cpu
        return move_outputs(output, images.device) if is_offloaded else output

    def forward(self, images: Tensor) -> Any:
        output = self.call_network(images)
        if self.label_encoder and extract_labels(output, len(images), self.output) is not None:
            return self.label_encoder.encode_output(output, images, self.output)
        return output if self.output is None else extract_scores(output, self.output)


class FunctionModule(nn.Module):
    """Wraps a function from images to scores as a module."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.call = function
        # Registering the modules that it references exposes their modes and their weights.
        modules = (x for x in list_referenced_objects(function) if isinstance(x, nn.Module))
        self.used = nn.ModuleList(modules)  # a state-dict key

    def forward(self, images: Tensor) -> Any:
        return call_wrapped_model(self.call, images)
