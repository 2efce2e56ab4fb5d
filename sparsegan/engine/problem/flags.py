"""The flags of a result: why an image was not fooled, or how it was searched."""

from enum import StrEnum, auto
from typing import Self


class Flag(StrEnum):
    """A key of `Result.flags`. Its value is the code that `records.parquet` stores.

    A user's `search` may also return any other string, which is then its own description.

    Attributes:
        description: The text for users, as in the `note` column.
    """

    description: str

    def __new__(cls, code: str, description: str = "") -> Self:
        member = str.__new__(cls, code)
        member._value_, member.description = code, description
        return member

    # The image is neither fooled nor robust, and has the status `error`.
    NOT_FINITE = auto(), "the model's output or gradient is not finite"
    GRADIENT_VANISHED = auto(), "gradient vanished"
    GRADIENT_MASKED = auto(), "a non-differentiable operation masks part of the gradient"
    CONSTANT_OUTPUT = auto(), "no perturbation changed the logits"
    BUDGET_TOO_SMALL = auto(), "the budget is too small for one candidate"
    NOT_REPRODUCIBLE = auto(), "a success failed verification"
    REJECTED_BY_POSTPROCESSING = auto(), "a success did not hold after the model's own NMS"

    # The image was not attacked.
    EMPTY_MASK = auto(), "the mask is empty"
    TARGET_IS_LABEL = auto(), "the target equals the label"

    # Why the search ended without a success.
    BUDGET_EXHAUSTED = auto(), "the budget of passes is exhausted"
    STEPS_EXHAUSTED = auto(), "the step limit was reached"
    STEPS_OR_PIXELS_EXHAUSTED = auto(), "the steps, or the pixels with a gradient, are exhausted"
    CANDIDATES_EXHAUSTED = auto(), "every pixel was evaluated at every corner color"
    DRAWS_EXHAUSTED = auto(), "every random draw was evaluated"
    FUNCTION_FAILED = auto(), "the attack function returned no success"

    # How the image was searched.
    GRADIENT_FREE = auto(), "searched without gradients"
    AMPLITUDE_RAISED = auto(), "needed more than the map's amplitudes"
    IMPROVED_BY_QUERIES = auto(), "black-box search lowered the size"
    LATE_DECREASE_SMALL = auto(), "the last half of the passes lowered the size by up to 10%"
    LATE_DECREASE_MEDIUM = auto(), "the last half of the passes lowered the size by 10% to 25%"
    LATE_DECREASE_LARGE = auto(), "the last half of the passes lowered the size by over 25%"


def describe_flag(code: str) -> str:
    """Return the description of a `Flag`'s code, or any other string unchanged."""
    return Flag(code).description if code in Flag else code


_BPDA_ADVICE = "Use GreedySwap or Audit, which approximate the gradient, or the black-box SparseRS."
ERROR_WARNINGS = {
    Flag.NOT_FINITE: "The model's output or gradient is not finite on {count} images. GreedySwap "
    "and Audit do not need a finite gradient.",
    Flag.GRADIENT_VANISHED: "Gradients vanish on {count} images, so this attack cannot evaluate "
    f"the model there. {_BPDA_ADVICE}",
    Flag.GRADIENT_MASKED: "A non-differentiable operation masks the gradients of {count} images, "
    f"so this attack cannot evaluate the model there. {_BPDA_ADVICE}",
    Flag.CONSTANT_OUTPUT: "Gradients vanish on {count} images, and a black-box search like "
    "SparseRS finds constant logits, so the model cannot be evaluated there.",
    Flag.BUDGET_TOO_SMALL: "The budget is too small for one candidate on {count} images.",
    Flag.NOT_REPRODUCIBLE: "On {count} images a success failed verification, so the model's "
    "logits depend on its batch.",
    Flag.REJECTED_BY_POSTPROCESSING: "On {count} images a success did not hold after the model's "
    "own NMS, so its `detect` disagrees with the boxes and scores that it returns.",
}
WARNINGS = {
    **ERROR_WARNINGS,
    Flag.EMPTY_MASK: "The mask is empty on {count} images. Such images count as robust unattacked.",
    Flag.AMPLITUDE_RAISED: "The map's amplitudes did not fool the model on {count} images, so "
    "their perturbations were allowed to be larger, and are more visible.",
    Flag.GRADIENT_FREE: "Gradients are missing or masked on {count} images, so the search there "
    "was by queries. That converges more slowly, and a larger budget may lower the counts.",
}


class InconclusiveAttackWarning(UserWarning):
    """An attack could not evaluate some images."""
