"""The Muon optimiser (Jordan et al., 2024), batched across parameters.

The update equals that of `timm.optim.Muon` with Nesterov momentum. timm launches about 20 kernels
per parameter and always orthogonalises in bfloat16, which is very slow on a CPU without it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sparsegan.engine.fast_paths.precision import has_fast_bfloat16

# (a, b, c) of each Newton-Schulz iteration: the first four of timm's "quintic" preset.
_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
)
_MOMENTUM, _SECOND_MOMENT_DECAY, _EPSILON = 0.9, 0.95, 1e-7
_MIN_MATRIX_SIDE, _MAX_ASPECT_RATIO = 4, 128


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for matrices and convolution kernels, and NAdam for the rest.

    `lr` is the approximate root mean square of each parameter's update, divided by `UPDATE_RMS`.
    The number of kernel launches depends on the number of distinct matrix shapes, not on the
    number of parameters or groups, so each parameter may have its own learning rate.
    """

    UPDATE_RMS = 0.2

    def __init__(self, params: Iterable[Any], lr: float = 0.02) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        matrix_rates, other_rates = dict[Tensor, float](), dict[Tensor, float]()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    rates = matrix_rates if _is_matrix(parameter.shape) else other_rates
                    rates[parameter] = self.UPDATE_RMS * group["lr"]
        if matrix_rates:
            self._update_matrices(matrix_rates)
        if other_rates:
            self._update_with_nadam(other_rates)
        return loss

    def _get_buffers(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _advance_momentum(self, parameters: list[Tensor], name: str) -> tuple[Tensor, ...]:
        """Update the first moments in `state[name]`, and return their Nesterov look-ahead."""
        gradients, moments = _get_gradients(parameters), self._get_buffers(parameters, name)
        torch._foreach_lerp_(moments, gradients, 1 - _MOMENTUM)
        return torch._foreach_lerp(gradients, moments, _MOMENTUM)

    def _update_matrices(self, rates: dict[Tensor, float]) -> None:
        directions = self._advance_momentum(list(rates), "momentum_buffer")
        buckets = defaultdict(list)
        for parameter, direction in zip(rates, directions, strict=True):
            matrix = direction.flatten(1)
            buckets[matrix.shape, matrix.dtype, matrix.device].append((parameter, matrix))
        parameters, updates, scales = [], [], []
        for (shape, _, _), entries in buckets.items():
            orthogonal = _orthogonalize_matrices(torch.stack([matrix for _, matrix in entries]))
            for (parameter, _), update in zip(entries, orthogonal.unbind(), strict=True):
                parameters.append(parameter)
                updates.append(update.view(parameter.shape))
                scales.append(-rates[parameter] * max(shape) ** 0.5)
        torch._foreach_mul_(updates, scales)
        torch._foreach_add_(parameters, updates)

    def _update_with_nadam(self, rates: dict[Tensor, float]) -> None:
        parameters, scales, bias_corrections = list(rates), [], []
        for parameter, rate in rates.items():
            step = self.state[parameter]["step"] = int(self.state[parameter].get("step", 0)) + 1
            scales.append(-rate / (1 - _MOMENTUM**step))
            bias_corrections.append((1 - _SECOND_MOMENT_DECAY**step) ** 0.5)
        directions = self._advance_momentum(parameters, "exp_avg")
        gradients = _get_gradients(parameters)
        second_moments = self._get_buffers(parameters, "exp_avg_sq")
        torch._foreach_mul_(second_moments, _SECOND_MOMENT_DECAY)
        torch._foreach_addcmul_(second_moments, gradients, gradients, 1 - _SECOND_MOMENT_DECAY)
        denominators = torch._foreach_sqrt(second_moments)
        torch._foreach_div_(denominators, bias_corrections)
        torch._foreach_add_(denominators, _EPSILON)
        torch._foreach_addcdiv_(parameters, directions, denominators, scales)


def _get_gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _is_matrix(shape: torch.Size) -> bool:
    """Return False for vectors, depthwise kernels and matrices too narrow to orthogonalise."""
    if len(shape) < 2 or 1 in shape[:2]:
        return False
    short_side, long_side = sorted((shape[0], shape[1:].numel()))
    return short_side >= _MIN_MATRIX_SIDE and long_side <= _MAX_ASPECT_RATIO * short_side


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices`, `(N, rows, columns)`, to about 1, in place."""
    wide_matrices = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
    x = wide_matrices.to(torch.bfloat16 if has_fast_bfloat16(matrices.device) else torch.float32)
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=_EPSILON)
    for a, b, c in _COEFFICIENTS:
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    wide_matrices.copy_(x)
    return matrices
