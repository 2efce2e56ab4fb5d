"""The anneal phase: select a new set through a soft mask whose temperature falls.

The mask sums to the set's size. It starts diffuse and ends binary, so the gradients select a region
and a competing class before any unit is fixed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.local_search import LocalSearchState
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import (
    BatchedState,
    SearchSpace,
    create_top_k_mask,
    normalize_gradient,
    run_steps,
)
from sparsegan.criteria import Outputs
from sparsegan.engine.surrogates import compute_smoothing_strength


@dataclass
class _AnnealState(BatchedState):
    space: SearchSpace
    gradient_ema: Tensor  # of normalized gradients
    soft_mask: Tensor  # (images, units)
    sizes: Tensor  # the target sum of `soft_mask`


def anneal_mask(
    space: SearchSpace,
    step_count: int,
    *,
    randomize_classes: bool = False,
    temperature_factor: float = 1,
) -> LocalSearchState:
    """Return a local search at the new set. It takes 2 * `step_count` + 2 passes.

    Args:
        randomize_classes: Add a random bias to each class in the loss.
        temperature_factor: Scales the temperature of the loss.
    """
    criterion, max_size = space.problem.criterion, int(space.best_size.max())
    settings, class_count = SETTINGS.anneal, criterion.clean_logits.shape[1]
    class_bias = torch.zeros_like(criterion.clean_logits)
    class_bias[space.indices] = randomize_classes * space.draw_normal(class_count)
    temperature_scale = criterion.definition.get_temperature_scale(class_count)
    initial_temperature = temperature_factor * settings.loss_temperature * temperature_scale

    strength = compute_smoothing_strength(space.problem.threat_model.eps)
    amplitude_exponent = 1 + (settings.amplitude_exponent - 1) * strength

    def run_step(state: _AnnealState, step: int) -> None:
        space, remaining = state.space, 1 - step / step_count
        corners, gains = space.compute_corners(state.gradient_ema)
        gains.addcmul_(gains, state.soft_mask, value=settings.selection_bonus * (1 - remaining))
        mask_temperature = settings.initial_temperature * remaining**2 + settings.final_temperature
        state.soft_mask = compute_soft_top_k(gains, state.sizes, mask_temperature, max_size)

        def compute_loss(outputs: Outputs, indices: Tensor) -> Tensor:
            temperature, bias = initial_temperature * remaining, class_bias[indices]
            return criterion.compute_tempered_losses(outputs, indices, temperature, bias)

        delta = corners.mul_(state.soft_mask[:, None] ** amplitude_exponent)
        outcome = space.evaluate_delta(delta, compute_loss, record=False)
        # The first gradients get an unweighted mean. The decay then rises as the mask hardens.
        final_decay = settings.final_ema_decay
        decay = final_decay + (settings.initial_ema_decay - final_decay) * remaining
        decay = min((step + 1) / (step + 2), decay)
        state.gradient_ema.lerp_(normalize_gradient(outcome.gradient)[0], 1 - decay)
        if remaining < settings.size_update_threshold:  # move the size toward a margin of zero
            error = (10 * outcome.margin / space.margin).nan_to_num(0).clamp(-4, 1)
            sizes = state.sizes * (1 + settings.size_rate * error)
            state.sizes = sizes.minimum(space.best_size - 1).clamp(min=1)

    gradient = normalize_gradient(space.get_clean_gradient())[0]
    sizes = settings.initial_size_fraction * space.best_size
    state = _AnnealState(space, gradient, torch.zeros_like(space.weights), sizes)
    run_steps(run_step, state, lambda state: state.space.get_active_mask(4), step_count)
    mask = create_top_k_mask(state.soft_mask, state.sizes.round(), max_size) * (state.soft_mask > 0)
    delta = space.compute_corners(state.gradient_ema)[0] * mask[:, None]
    return LocalSearchState.from_delta(space, delta, state.gradient_ema)


def compute_soft_top_k(gains: Tensor, sizes: Tensor, temperature: float, max_size: int) -> Tensor:
    """Return values in [0, 1] that increase with `gains`, and sum to about `sizes` per row."""
    scores = (gains + 1e-20).log_().div_(temperature)
    ranks = sizes.round().long().clamp(1, max_size)[:, None] - 1
    threshold = scores.topk(max_size).values.gather(1, ranks)
    for _ in range(3):  # Newton's method on the logarithm of the sum
        mask = (scores - threshold).sigmoid_()
        total = mask.sum(1, keepdim=True)
        slope = 1.1 - mask.square_().sum(1, keepdim=True) / total
        threshold += (total / sizes[:, None]).log() / slope
    return scores.sub_(threshold).sigmoid_().mul_(gains.sign())
