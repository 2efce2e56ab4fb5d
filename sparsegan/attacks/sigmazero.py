"""sigma-zero: Cina et al., ICLR 2025."""

import math
from dataclasses import dataclass

import torch

from sparsegan.attacks.base import Attack
from sparsegan.engine import Problem

_BETA_1, _BETA_2 = 0.9, 0.999  # of Adam
_FINAL_STEP_FRACTION = 0.1  # of the initial step size


@dataclass(kw_only=True)
class SigmaZero(Attack):
    """Descends the margin plus a smooth L0 norm, and zeroes the entries below a threshold.

    As published, it minimizes changed values. `unit` only selects the smallest of its successes.

    Args:
        steps: Number of steps, of two passes each.
        step_size: Adam's initial learning rate eta, as a fraction of eps.
        sigma: The width of the L0 approximation, delta^2 / (delta^2 + sigma).
        threshold: The initial threshold tau, as a fraction of eps.
        adaptation: The increment of tau per step while the model is fooled, and its decrement
            otherwise, as a fraction of eta.
    """

    steps: int = 1000
    step_size: float = 1.0
    sigma: float = 1e-3
    threshold: float = 0.3
    adaptation: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("step_size", 0, exclude_low=True)
        self._validate_range("sigma", 0, exclude_low=True)

    def estimate_passes(self) -> int:
        return 2 * self.steps

    def search(self, problem: Problem) -> None:
        if not len(indices := problem.get_active_indices(gradient=True)):
            return
        clean, margin_gradient = problem.clean[indices], problem.gradient[indices]
        low, high = (bound[indices] / self.eps for bound in problem.threat_model.delta_bounds)
        delta, exp_avg, exp_avg_sq = (torch.zeros_like(clean) for _ in range(3))  # in units of eps
        fooled = torch.zeros_like(clean[:, :1, :1], dtype=torch.bool)
        tau, eta = torch.full_like(clean[:, :1, :1], self.threshold), self.step_size
        for step in range(1, self.steps):
            # The gradient of the clipped margin plus the smooth L0 norm, normalized in L-infinity.
            l0_gradient = 2 * self.sigma * delta / (delta.square() + self.sigma).square()
            gradient = margin_gradient * (self.eps * ~fooled) + l0_gradient / clean[0].numel()
            gradient /= gradient.abs().amax((1, 2), keepdim=True).clamp_min(1e-12)

            # An Adam step, clipped to the box.
            exp_avg.lerp_(gradient, 1 - _BETA_1)
            exp_avg_sq.lerp_(gradient.square(), 1 - _BETA_2)
            denominator = (exp_avg_sq / (1 - _BETA_2**step)).sqrt_() + 1e-8
            delta.addcdiv_(exp_avg, denominator, value=-eta / (1 - _BETA_1**step)).clamp_(low, high)

            # Cosine annealing of eta, and the adaptive threshold.
            cosine = (1 + math.cos(math.pi * (step - 1) / self.steps)) / 2
            eta = self.step_size * (_FINAL_STEP_FRACTION + (1 - _FINAL_STEP_FRACTION) * cosine)
            tau.add_(2.0 * fooled - 1, alpha=self.adaptation * eta).clamp_(0, 1)
            delta *= delta.abs() >= tau

            images = problem.project(indices, clean + self.eps * delta)
            outcome = problem.evaluate(indices, images, gradient=True)
            margin_gradient, fooled = outcome.gradient, outcome.fooled[:, None, None]
