"""The base class of all criteria."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparsegan.config import Task
from sparsegan.criteria.tensors import list_tensors, map_tensors
from sparsegan.models.outputs import flatten_outputs
from sparsegan.utils.errors import DataError, ModelSetupError, reraise_as_user_error

# A tensor or a dict of tensors, whose first dimension is N. Each criterion narrows the type.
Outputs = Any
Reference = Any
_MAX_SUMMARY_SIZE = 4096  # values per image


@dataclass(kw_only=True)
class Criterion(ABC):
    """What counts as a success. The fields of a subclass are its options.

    A subclass defines `compute_margin`, and often `build_reference` and `compute_loss`. Each
    method receives one chunk of images, and must compute each row independently of the others.
    """

    task: ClassVar[Task] = Task.CUSTOM
    # Many outputs must change together, so GreedySwap starts from a dense perturbation.
    is_collective: ClassVar[bool] = False
    spec: ClassVar[str]  # set on a class that was loaded as file.py:Name

    def build_reference(self, clean_outputs: Outputs, annotations: Any = None) -> Reference:
        """Return what `compute_margin` compares with: the annotations, or else the clean outputs.

        Where the references of two chunks differ in size, the smaller is padded with -1.
        """
        return clean_outputs if annotations is None else annotations

    @abstractmethod
    def compute_margin(self, outputs: Outputs, reference: Reference) -> Tensor:
        """Return the exact margins, shape (N,), which are negative on success."""

    def compute_loss(self, outputs: Outputs, reference: Reference) -> Tensor:
        """Return the loss whose gradient steers the search, shape (N,), in the margin's unit."""
        return self.compute_margin(outputs, reference)

    def compute_tempered_loss(
        self, outputs: Outputs, reference: Reference, temperature: float, bias: Tensor | float = 0
    ) -> Tensor:
        """Return a loss that is smoother at a higher `temperature`, divided by that temperature.

        `bias`, in the shape of `summarize_outputs`, is random noise that diversifies restarts.
        """
        return self.compute_loss(outputs, reference) / temperature

    def get_temperature_scale(self, summary_size: int) -> float:
        """Return the factor on the temperatures of GreedySwap's anneal phase."""
        return 1

    def list_alternative_references(
        self, summary: Tensor, reference: Reference, count: int
    ) -> list[Reference]:
        """Return references for the `count` nearest decision boundaries, if there are several."""
        return []

    def find_misclassified(self, clean_outputs: Outputs, reference: Reference) -> Tensor:
        """Return the mask (N,) of the images on which the model fails without an attack."""
        return self.compute_margin(clean_outputs, reference) < 0

    def find_unattackable(self, reference: Reference) -> Tensor:
        """Return the mask (N,) of the images whose goal is the correct output."""
        first = list_tensors(reference)[0]
        return first.new_zeros(len(first), dtype=torch.bool)

    def convert_annotations(
        self, annotations: Any, images: Tensor, run_model: Callable[[Tensor], Outputs]
    ) -> Any:
        """Return a batch's annotations as tensors on the device of `images`, (N, C, H, W).

        `run_model` maps N other uint8 images to their outputs.
        """

        def convert_tensor(values: Any) -> Tensor:
            with reraise_as_user_error("Annotations must be tensors", error_type=DataError):
                tensor = torch.as_tensor(values).detach()
            if tensor.shape[:1] != images.shape[:1]:
                raise DataError(
                    f"Expected annotations for {len(images)} images, got {tuple(tensor.shape)}."
                )
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            return tensor.to(images.device).clone()

        return map_tensors(convert_tensor, annotations)

    def select_outputs(self, output: Any) -> Outputs:
        """Return the part of a model's return value that the other methods receive."""
        tensors = {name: x for name, x in flatten_outputs(output).items() if x.ndim}
        if not tensors:
            raise ModelSetupError(f"The model returns {type(output)}, which has no batch tensor.")
        return tensors["0"] if list(tensors) == ["0"] else tensors

    def summarize_outputs(self, outputs: Outputs) -> Tensor:
        """Return the values (N, K) that the engine keeps of each pass, to compare passes.

        They are all outputs, or an evenly spaced sample of large ones.
        """
        samples = []
        for tensor in list_tensors(outputs):
            values = tensor.reshape(len(tensor), -1).float()
            if (size := values.shape[1]) > _MAX_SUMMARY_SIZE:
                steps = torch.arange(_MAX_SUMMARY_SIZE, device=values.device)
                sample = values[:, steps * (size - 1) // (_MAX_SUMMARY_SIZE - 1)]
                values = sample + 0 * values.amax(1, keepdim=True)  # keeps any NaN
            samples.append(values)
        return torch.cat(samples, 1)

    def estimate_margin_error(self, summary_error: Tensor, summary: Tensor) -> Tensor:
        """Return how far an error of `summary_error` (N,) in `summary` may move the margin."""
        return summary_error

    def get_postprocessed_model(
        self, model: Any, summary_size: int
    ) -> Callable[[Tensor], Outputs] | None:
        """Return the model with its own postprocessing, if that has to confirm each success."""
        return None
