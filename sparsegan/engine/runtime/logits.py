"""Convert a model's scores to logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sparsegan.engine.fast_paths.operations import Operation, call_model_code, get_operation_name
from sparsegan.models.task_hints import suggest_criterion
from sparsegan.utils.errors import ModelSetupError


class LogitCaptureMode(TorchFunctionMode):
    """Keeps the input of the last softmax or sigmoid, whose output may be saturated."""

    _input_and_output: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = call_model_code(func, *args, **(kwargs or {}))
        if get_operation_name(func) in ("softmax", "sigmoid") and args and output is not args[0]:
            self._input_and_output = args[0], output
        return output

    def get_logits(self, scores: Tensor) -> Tensor | None:
        """Return the captured input if `scores` is the unmodified captured output, else None."""
        if self._input_and_output is None:
            return None
        logits, output = self._input_and_output
        is_same = output.data_ptr() == scores.data_ptr() and output.numel() == scores.numel()
        is_modified = bool(getattr(output, "_version", 0))
        return logits.reshape(scores.shape) if is_same and not is_modified else None


def convert_to_logits(scores: Tensor, image_count: int, *, may_be_probabilities: bool) -> Tensor:
    """Return float32 logits of shape (N, classes) from logits, probabilities or a single logit."""
    has_batch_dimension = (
        scores.shape[:1] == (image_count,)
        or scores.numel() == image_count == 1
        or (image_count, scores.ndim) == (1, 1)
    )
    if not has_batch_dimension or any(size != 1 for size in scores.shape[2:]):
        raise ModelSetupError(
            f"The model returns shape {tuple(scores.shape)} for {image_count} images, "
            f"expected (N, classes). {suggest_criterion(scores)}".strip()
        )
    tolerance = max(1e-5, 2 * torch.finfo(scores.dtype).eps)
    scores = scores.reshape(image_count, -1).float()
    if scores.shape[1] == 1:
        return F.pad(scores, (1, 0))
    if not may_be_probabilities:
        return scores
    # Probabilities that no final softmax produced, such as the mean of an ensemble.
    is_distribution = (scores >= 0).all(1, True) & ((scores.sum(1, True) - 1).abs() < tolerance)
    return torch.where(is_distribution, scores.clamp_min(1e-38).log(), scores)
