"""The model that a third-party attack function receives."""

import torch
from torch import Tensor, nn

from sparsegan.engine.problem.problem import Problem


class PassCountingModel(nn.Module):
    """Maps floats in [0, 1] to logits, one chunk at a time, and counts the passes.

    The image that a call belongs to is unknown, so passes are charged to `indices` round-robin.
    """

    def __init__(self, problem: Problem, indices: Tensor) -> None:
        super().__init__()
        self._victim, self._history, self._indices = problem.runner.victim, problem.history, indices
        self.clean = problem.clean[indices].view(-1, *problem.image_shape) / 255
        low, high = problem.threat_model.low[indices], problem.threat_model.high[indices]
        self._mutable_mask = (high > low).view_as(self.clean)
        self._pass_counts = {False: 0, True: 0}  # by `backward`
        self._is_gradient_requested = False
        self._had_usable_gradient = torch.zeros_like(indices, dtype=torch.bool)
        # Attack libraries read the device from the first parameter.
        self._device_parameter = nn.Parameter(problem.clean.new_zeros(()))

    @property
    def vanished_mask(self) -> Tensor:
        """The images whose gradient was requested, and was always zero or not finite."""
        return ~self._had_usable_gradient & self._is_gradient_requested

    def forward(self, images: Tensor) -> Tensor:
        if images.shape == self.clean.shape:  # applies the mask for a function that ignores it
            images = images.where(self._mutable_mask, self.clean)
            if images.requires_grad:
                images.register_hook(self._record_gradient)

        def run_chunk(chunk: slice) -> tuple[Tensor]:
            self._add_passes(len(images[chunk]), backward=False)
            logits = self._victim(images[chunk] * 255)
            if logits.requires_grad:
                logits.register_hook(
                    lambda gradient: self._add_passes(len(gradient), backward=True)
                )
            return (logits,)

        logits = self._victim.map_chunks(len(images), run_chunk)[0]
        # A model that detaches its input yields a zero gradient instead of an autograd error.
        is_detached = images.requires_grad and not logits.requires_grad
        return logits + 0 * images.flatten(1)[:, :1] if is_detached else logits

    def _add_passes(self, count: int, *, backward: bool) -> None:
        offsets = self._pass_counts[backward] + torch.arange(count, device=self._indices.device)
        self._history.add_passes(self._indices[offsets % len(self._indices)], backward=backward)
        self._pass_counts[backward] += count

    def _record_gradient(self, gradient: Tensor) -> None:
        self._is_gradient_requested = True
        self._had_usable_gradient |= gradient.flatten(1).any(1) & gradient.sum((1, 2, 3)).isfinite()
