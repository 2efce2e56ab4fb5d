"""The return value of an attack."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sparsegan.config import Task
from sparsegan.engine.problem.inputs import convert_to_uint8
from sparsegan.engine.runtime.report import ExecutionReport


@dataclass(repr=False)
class Result:
    """The result of an attack. Tensors are on the input's device, and (N,) unless stated.

    Attributes:
        images: The adversarial examples, (N, C, H, W), in the input's dtype and range. An image
            that is not fooled is unchanged.
        originals: The input images.
        success: Whether the attack fooled the model.
        pixels: The number of changed positions, or 0 where not fooled.
        values: The number of changed channel values.
        size: The number of changed units, in the attack's `unit`.
        forwards: The number of forward passes.
        backwards: The number of backward passes.
        clean_logits: Of `originals`, (N, classes). For another task, the criterion's summary.
        logits: Of `images`, (N, classes).
        misclassified: The model failed before the attack, so the image was not attacked.
        error: Not fooled, and the attack could not evaluate the image. `flags` has the cause.
        vanished: Not fooled, and the gradient was zero.
        clean_margin: The criterion's margin at `originals`, plus kappa. NaN if not finite.
        margin: The same at `images`. It is negative where fooled.
        flags: A mask for each `Flag`, and for each text that a user's `search` returned.
        improvements: For each image, the pass count and the size at each improvement.
        execution: The precision, optimizations and fallbacks of the model's calls.
        task: The criterion's.
    """

    images: Tensor
    originals: Tensor
    success: Tensor
    pixels: Tensor
    values: Tensor
    size: Tensor
    forwards: Tensor
    backwards: Tensor
    clean_logits: Tensor
    logits: Tensor
    misclassified: Tensor
    error: Tensor
    vanished: Tensor
    clean_margin: Tensor
    margin: Tensor
    flags: dict[str, Tensor] = field(default_factory=dict)
    improvements: list[list[tuple[int, int]]] = field(default_factory=list)
    execution: ExecutionReport = field(default_factory=ExecutionReport)
    task: Task = Task.CLASSIFICATION

    def __repr__(self) -> str:
        attacked_count = int((~self.misclassified).sum())
        return f"Result(fooled {int(self.success.sum())} of {attacked_count}, pixels={self.pixels})"

    def plot(self, count: int = 6) -> Any:
        """Return a matplotlib figure of the first `count` fooled images, with changes circled."""
        from sparsegan.utils.visualization import Example, plot_gallery  # matplotlib imports slowly

        before, after = (convert_to_uint8(x).cpu().numpy() for x in (self.originals, self.images))
        if self.task == Task.CLASSIFICATION:
            old, new = (
                [f"class {x}" for x in z.argmax(1)] for z in (self.clean_logits, self.logits)
            )
        else:
            old, new = ([f"margin {x:.3g}" for x in z] for z in (self.clean_margin, self.margin))
        return plot_gallery(
            [
                Example(before[n], after[n], old[n], new[n])
                for n in self.success.nonzero()[:count, 0].tolist()
            ]
        )
