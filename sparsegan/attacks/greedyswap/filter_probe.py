"""Measure, for each value, the largest perturbation that an outlier filter lets through.

Such a filter replaces values that are extreme, or far from their neighbors, so a perturbation at
the bound has less effect than a smaller one. Each probe perturbs a lattice of isolated pixels, and
reads the response at the input of the network's first layer.
"""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.engine import Problem


class _LatticeProbe:
    """Probes the images `indices`. Its tensors have the shape (images, C, pixels)."""

    def __init__(self, problem: Problem, indices: Tensor) -> None:
        self._problem, self._indices = problem, indices
        self._clean = problem.clean[indices]
        self._lower, self._upper = (x[indices] for x in problem.threat_model.delta_bounds)
        self._clean_input = problem.runner.read_network_inputs(indices, self._clean)

    def create_lattice(self, stride: int, row: int, column: int, sign: int) -> Tensor:
        """Return the signed bounds on a lattice, and 0 elsewhere. Neighbors alternate in sign."""
        _, height, width = self._problem.image_shape
        rows, columns = (torch.arange(n, device=self._clean.device) for n in (height, width))
        is_selected = (rows[:, None] % stride == row) & (columns % stride == column)
        is_positive = (rows[:, None] // stride + columns // stride) % 2 == (sign > 0)
        return self._upper.where(is_positive.flatten(), self._lower) * is_selected.flatten()

    def measure_response(self, bounds: Tensor, amplitudes: Tensor) -> Tensor:
        """Return the absolute change of the network's input, for `amplitudes` toward `bounds`."""
        images = self._clean + bounds.sign() * amplitudes
        network_input = self._problem.runner.read_network_inputs(self._indices, images)
        response, (channels, *sides) = (
            (network_input - self._clean_input).abs(),
            self._problem.image_shape,
        )
        if response.shape[1] != channels:
            response = response.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        return F.adaptive_avg_pool2d(response, (sides[0], sides[1])).flatten(2)


def find_transmitted_bounds(problem: Problem) -> Problem | None:
    """Return the problem for the images behind an outlier filter, with the bounds that pass it.

    Returns None if there are no such images, or if the budget is too small to look for them.
    """
    settings = SETTINGS.filter_probe
    indices = problem.active(settings.min_budget).nonzero()[:, 0]
    if not (problem.has_preprocessing and len(indices)):
        return None
    probe = _LatticeProbe(problem, indices)
    bounds = probe.create_lattice(settings.stride, 1, 1, 1)
    limits = bounds.abs()
    small, medium = (limits.clamp(max=amplitude) for amplitude in settings.test_amplitudes)
    small_response, medium_response, full_response = (
        probe.measure_response(bounds, x) for x in (small, medium, limits)
    )
    is_blocked = (limits > 0) & (full_response < 0.5 * small_response.maximum(medium_response))
    is_filtered = is_blocked.sum((1, 2)) > settings.min_blocked_fraction * limits.count_nonzero(
        (1, 2)
    )
    if not len(filtered := is_filtered.nonzero()[:, 0]):
        return None
    gains = (small_response / small).where(small > 0, torch.nan)[filtered].nanmedian(2, True).values
    indices, bounds, is_blocked = indices[filtered], bounds[filtered], is_blocked[filtered]

    # The most common filter replaces only 0 and 255, so one step inside the bounds is enough.
    inset = (bounds.abs() - 1).clamp(min=0)
    response = _LatticeProbe(problem, indices).measure_response(bounds, inset)
    passed_counts = (is_blocked & (response >= settings.min_gain_ratio * gains * inset)).sum((1, 2))
    needs_bisection = passed_counts < settings.min_inset_fraction * is_blocked.sum((1, 2))
    threat_model = problem.threat_model
    low, high = threat_model.low.clamp(min=1), threat_model.high.clamp(max=254)
    low, high = low.minimum(problem.clean), high.maximum(problem.clean)
    if len(bisected := indices[needs_bisection]):
        lower, upper = _bisect_bounds(problem, bisected, gains[needs_bisection])
        low[bisected], high[bisected] = (
            problem.clean[bisected] + lower,
            problem.clean[bisected] + upper,
        )
    mask = torch.zeros_like(problem.attackable_mask).index_fill_(0, indices, True)
    return replace(
        problem, threat_model=replace(threat_model, low=low, high=high), attackable_mask=mask
    )


def _bisect_bounds(problem: Problem, indices: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower and upper perturbations of largest response, shape (images, C, pixels).

    `gains`, of shape (images, C, 1), is the response per 8-bit step of a value that passes.
    """
    settings, probe = SETTINGS.filter_probe, _LatticeProbe(problem, indices)
    # The probes may take a third of the budget. With less, they get denser and coarser.
    pass_count = int(problem.get_remaining_passes()[indices].min()) // 3
    has_full_budget = pass_count >= 2 * settings.stride**2 * (1 + settings.bisection_steps)
    stride = settings.stride if has_full_budget else 2
    step_count = min(pass_count // (2 * stride**2) - 1, settings.bisection_steps)
    if step_count < 2:
        lower, upper = problem.threat_model.delta_bounds
        return lower[indices], upper[indices]
    lower, upper = (torch.zeros_like(problem.clean[indices]) for _ in range(2))
    for row, column, sign in product(range(stride), range(stride), (-1, 1)):
        bounds = probe.create_lattice(stride, row, column, sign)
        best = limits = bounds.abs()
        best_response, passed = probe.measure_response(bounds, limits), torch.zeros_like(limits)
        for step in range(step_count):
            amplitudes = (passed + 2 ** (7 - step)).minimum(limits)
            response = probe.measure_response(bounds, amplitudes)
            passed = amplitudes.where(
                response >= settings.min_gain_ratio * gains * amplitudes, passed
            )
            best, best_response = (
                amplitudes.where(response > best_response, best),
                best_response.maximum(response),
            )
        lower, upper = lower - best * (bounds < 0), upper + best * (bounds > 0)
    return lower, upper
