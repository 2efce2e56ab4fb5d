"""The hide phase: find a sparse adversarial perturbation that a map's critics do not detect.

It runs proximal gradient descent on the sum of three costs: a soft count of the changed pixels, the
squared perturbation, and the shift of the critics' scores. The map weights the first two. A
Lagrange multiplier holds the margin just below 0. The perturbation is equal in all channels.

GAN training runs the same descent on a linear model, so `ProximalDescent` does not use the engine.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import BatchedState, SearchSpace, run_steps
from sparsegan.criteria import Outputs
from sparsegan.distortion import HidingMap
from sparsegan.distortion.critics import Critics
from sparsegan.distortion.networks import choose_chunk_size


@dataclass
class ProximalDescent(BatchedState):
    """The optimizer's state. Tensors have the shape (images, pixels) unless stated otherwise."""

    critics: Critics
    amplitude: float  # a perturbation that counts as one pixel
    clean: Tensor  # (images, C, H, W)
    lower_delta: Tensor
    upper_delta: Tensor
    l0_penalty: Tensor
    l2_penalty: Tensor
    critic_weights: Tensor  # (images, critics)
    clean_scores: Tensor  # (images, critics)
    score_shift_ema: Tensor  # (images, critics), in [-1, 1]
    delta: Tensor
    critic_gradient_ema: Tensor
    gradient_variance_ema: Tensor  # of the critics' gradient; it shortens the steps
    log_multiplier: Tensor  # (images,)

    @classmethod
    def from_clean(
        cls,
        critics: Critics,
        clean: Tensor,
        bounds: tuple[Tensor, Tensor],
        map_logits: Tensor,
        critic_mask: Tensor,
        amplitude: float,
        stealth: float = 1,
    ) -> Self:
        """Start at zero. `critic_mask`, of shape (images, critics), is 1 for critics to evade."""
        settings, zeros = SETTINGS.hide, torch.zeros_like(map_logits)
        map_costs = (settings.map_exponent * map_logits).exp()
        critic_counts = critic_mask.sum(1, True).clamp(min=1)
        scores = torch.cat([critics(chunk) for chunk in clean.split(choose_chunk_size(clean))])
        return cls(
            critics,
            amplitude,
            clean,
            *bounds,
            l0_penalty=1 + stealth * settings.l0_penalty * map_logits.exp(),
            l2_penalty=stealth * settings.map_weight * map_costs / settings.amplitude**2,
            critic_weights=stealth * settings.critic_weight * critic_mask / critic_counts.sqrt(),
            clean_scores=scores,
            score_shift_ema=torch.full_like(scores, 0.5),
            delta=zeros,
            critic_gradient_ema=zeros.clone(),
            gradient_variance_ema=zeros.clone(),
            log_multiplier=zeros[:, 0].clone(),
        )

    def update_critic_gradient(self) -> None:
        """Update the moving averages from the critics' scores at `delta`."""
        settings, chunk_size, gradients = SETTINGS.hide, choose_chunk_size(self.clean), []
        for start in range(0, len(self.clean), chunk_size):
            chunk = slice(start, start + chunk_size)
            delta = self.delta[chunk].round().view_as(self.clean[chunk, :1])
            responses = self.critics.compute_responses(self.clean[chunk] + delta).requires_grad_()
            with torch.enable_grad():
                scores = self.critics.compute_scores(responses)
            # A newly trained detector also detects a score that decreases.
            shift = (scores.detach() - self.clean_scores[chunk]).clamp_(-1, 1)
            shift_ema = self.score_shift_ema[chunk].lerp_(shift, 1 - settings.score_shift_decay)
            cotangent = shift_ema * self.critic_weights[chunk]
            gradients += [
                self.critics.compute_achromatic_gradient(
                    *torch.autograd.grad(scores, responses, cotangent)
                )
            ]
        gradient = torch.cat(gradients).flatten(1)
        squared_deviation = (gradient - self.critic_gradient_ema).square_()
        self.gradient_variance_ema.lerp_(squared_deviation, 1 - settings.gradient_variance_decay)
        self.critic_gradient_ema.lerp_(gradient, 1 - settings.critic_gradient_decay)

    def tighten_neighbor_bounds(self, bounds: tuple[Tensor, ...]) -> None:
        """Reduce `bounds` next to perturbations of the same sign, which FLIP adds up."""
        edge, corner = SETTINGS.hide.neighbor_weights
        kernel = self.delta.new_tensor(
            [[corner, edge, corner], [edge, 0, edge], [corner, edge, corner]]
        )
        planes = self.delta.round().view_as(self.clean[:, :1])
        neighbor_sum = F.conv2d(planes, kernel[None, None], padding=1).flatten(1)
        self.lower_delta = (bounds[0] - neighbor_sum.clamp(max=0)).clamp_(max=0)
        self.upper_delta = (bounds[1] - neighbor_sum.clamp(min=0)).clamp_(min=0)

    def run_step(
        self, gradient: Tensor, decrease: Tensor, progress: float, *, first: bool = False
    ) -> None:
        """Update `delta` so that the margin falls by `decrease`, to first order in `gradient`.

        `progress` is the fraction of the steps that is complete.
        """
        settings, amplitude = SETTINGS.hide, self.amplitude
        sharpness = (progress - settings.sharpen_from) / (
            settings.sharpen_until - settings.sharpen_from
        )
        knee = amplitude * settings.final_knee ** (2 * min(max(sharpness, 0), 1) - 1)
        # The slope of the soft count, (amplitude + knee) / amplitude * |delta| / (|delta| + knee).
        threshold = (
            (1 + knee / amplitude) * knee / self.delta.abs().add_(knee).square_() * self.l0_penalty
        )
        proximal_weight = self.gradient_variance_ema.sqrt().mul_(settings.variance_proximal_weight)
        proximal_weight.add_(settings.min_proximal_weight / amplitude**2)
        linear_term = proximal_weight * self.delta - self.critic_gradient_ema
        curvature = proximal_weight + self.l2_penalty
        direction = gradient / ((gradient.abs().amax(1, keepdim=True) + 1e-30) * amplitude)
        target = (gradient * self.delta.round()).sum(1) - decrease

        def solve_subproblem(log_multiplier: Tensor) -> Tensor:
            x = torch.addcmul(linear_term, direction, log_multiplier.exp()[:, None], value=-1)
            x = x.sub_(x.clamp(-threshold, threshold)).div_(curvature)  # soft thresholding
            return x.clamp_(self.lower_delta, self.upper_delta)

        radius = settings.first_bisection_radius if first else settings.bisection_radius
        for _ in range(settings.bisection_steps + 2 * first):
            is_too_small = (gradient * solve_subproblem(self.log_multiplier).round_()).sum(
                1
            ) > target
            self.log_multiplier = self.log_multiplier + torch.where(is_too_small, radius, -radius)
            radius /= 2
        limit = settings.max_log_multiplier
        self.log_multiplier = self.log_multiplier.clamp(-limit, limit) + 2 * radius
        self.delta = solve_subproblem(self.log_multiplier)


@dataclass
class _HideState(BatchedState):
    space: SearchSpace
    descent: ProximalDescent
    bounds: Tensor  # (images, 2, pixels): of a perturbation without perturbed neighbors
    margin: Tensor  # at the current perturbation
    gradient_ema: Tensor  # (images, pixels)
    overshoot: Tensor  # the negative of the target margin, as a fraction of the clean margin
    was_near_success: Tensor  # the margin has been below `abort_margin`


def search_against_critics(
    space: SearchSpace,
    hiding_map: HidingMap,
    rho: Tensor,
    step_count: int,
    stealth: float,
    *,
    low_amplitude: bool,
) -> None:
    """Spend up to 2 * `step_count` passes, or half of them on an image that stays far from fooled.

    With `low_amplitude`, neighboring perturbations share their bounds.
    """
    settings, criterion = SETTINGS.hide, space.problem.criterion
    threat_model, progress = space.problem.threat_model, 0.0

    def run_step(state: _HideState, step: int) -> None:
        nonlocal progress
        progress, descent, space = (step + 1) / step_count, state.descent, state.space
        if step:
            descent.update_critic_gradient()
        if low_amplitude:
            descent.tighten_neighbor_bounds(state.bounds.unbind(1))
        if progress > settings.overshoot_from:
            state.overshoot += settings.overshoot_growth * ~space.is_fooled
        decrease = state.margin + state.overshoot * space.margin
        warmup_factor = 0.5 if step < min(settings.warmup_steps, step_count // 4) else 1
        descent.run_step(state.gradient_ema, warmup_factor * decrease, progress, first=not step)
        temperature = settings.loss_temperature * max(1 - 2 * progress, 0)

        def compute_loss(outputs: Outputs, indices: Tensor) -> Tensor:
            return temperature * criterion.compute_tempered_losses(outputs, indices, temperature)

        delta = descent.delta.round()[:, None].expand_as(space.lower_delta)
        record = progress > settings.record_from
        outcome = space.evaluate_delta(delta, compute_loss if temperature else True, record=record)
        state.gradient_ema.lerp_(outcome.gradient.sum(1), 1 - settings.ema_decay)
        state.margin = outcome.margin.minimum(2 * space.margin)
        state.was_near_success |= outcome.margin < settings.abort_margin * space.margin

    def get_active_mask(state: _HideState) -> Tensor:
        is_viable = state.was_near_success | (progress < settings.record_from)
        return state.space.get_active_mask(2) & is_viable

    clean = space.clean.unflatten(2, space.problem.image_shape[1:])
    critic_mask = F.pad(clean.new_ones(len(clean), hiding_map.rounds), (0, 1))
    bounds, map_logits = (space.lower_delta.amax(1), space.upper_delta.amin(1)), rho.logit(1e-4)
    if low_amplitude:
        map_logits = settings.low_amplitude_contrast * map_logits
        stealth = settings.low_amplitude_stealth * stealth
    amplitude = min(threat_model.eps, settings.amplitude)
    state = _HideState(
        space,
        ProximalDescent.from_clean(
            hiding_map.critics, clean, bounds, map_logits, critic_mask, amplitude, stealth
        ),
        bounds=torch.stack(bounds, 1),
        margin=space.margin.clone(),
        gradient_ema=space.get_clean_gradient().sum(1),
        overshoot=torch.full_like(space.margin, settings.initial_overshoot),
        was_near_success=space.margin < 0,
    )
    run_steps(run_step, state, get_active_mask, step_count)
