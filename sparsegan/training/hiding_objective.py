"""The default GAN objective: critics learn to detect sparse attacks that evade earlier critics.

Critic 0 is trained on attacks that use only the map, and critic n on attacks that also evade
critics 0 to n - 1. All rounds train concurrently, on disjoint subsets of each batch. The attacks
run GreedySwap's proximal descent on a linear model. Related: the min-max steganography of Bernard
et al., IEEE TIFS 2021.

Images are float RGB on the 0-255 scale. Gradients and map logits have shape `(N, 1, H, W)`.
"""

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from sparsegan.attacks.greedyswap.hide import ProximalDescent
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.criteria.classification import compute_class_margin
from sparsegan.distortion import HidingMap
from sparsegan.distortion.visibility import compute_visibility
from sparsegan.engine.runtime.victim_model import VictimModel

_ATTACK_STEPS = 6
_MIN_PIXEL_FRACTION, _MAX_PIXEL_FRACTION = 0.03, 0.15  # that an attack without the map perturbs


def compute_victim_gradient(victim: VictimModel, images: Tensor) -> Tensor:
    """Return the predicted class's margin gradient summed over channels, or 0 without one."""

    def compute_chunk_gradient(chunk: slice) -> tuple[Tensor]:
        with torch.enable_grad():
            inputs = images[chunk].float().requires_grad_()
            logits = victim(inputs)
            margin = compute_class_margin(logits, logits.argmax(1)).sum() + 0 * inputs.sum()
        return (torch.autograd.grad(margin, inputs)[0].sum(1, keepdim=True).nan_to_num(0, 0, 0),)

    with victim.enter_evaluation_mode():
        return victim.map_chunks(len(images), compute_chunk_gradient)[0]


def sample_synthetic_gradient(images: Tensor, rng: torch.Generator) -> Tensor:
    """Return randomly filtered noise with a smooth log-normal envelope, like a CNN's gradient."""
    count, _, height, width = images.shape

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng, device=images.device, dtype=images.dtype)

    binomial = 1 - torch.linspace(-0.5, 0.5, 3, device=images.device, dtype=images.dtype).abs()
    kernels = 0.6 * sample_normal(count, 1, 3, 3)
    kernels += _sample_uniform(images, rng) * binomial.outer(binomial)
    noise = F.conv2d(sample_normal(1, count, height + 2, width + 2), kernels, groups=count)
    coarse = sample_normal(count, 1, height // 8 + 1, width // 8 + 1)
    envelope = 0.6 * F.interpolate(coarse, (height, width), mode="bicubic")
    return noise.transpose(0, 1) * (envelope + 0.2 * sample_normal(count, 1, height, width)).exp()


def _sample_uniform(images: Tensor, rng: torch.Generator) -> Tensor:
    return images.new_empty(len(images), 1, 1, 1).uniform_(generator=rng)


def _sample_margin(gradient: Tensor, rng: torch.Generator) -> Tensor:
    """Return margins `(N,)` that a log-uniform fraction of the pixels can reduce to 0."""
    reductions = gradient.flatten(1).abs().sort(descending=True).values.cumsum(1)
    exponents = _sample_uniform(gradient, rng).view(-1, 1)
    fractions = _MIN_PIXEL_FRACTION * (_MAX_PIXEL_FRACTION / _MIN_PIXEL_FRACTION) ** exponents
    indices = (fractions * reductions.shape[1]).long()
    return 0.8 * SETTINGS.hide.amplitude * reductions.gather(1, indices)[:, 0]


@torch.no_grad()
def _simulate_attack(
    network: HidingMap,
    images: Tensor,
    logits: Tensor,
    gradient: Tensor,
    margin: Tensor,
    rounds: Tensor,
) -> Tensor:
    """Return a perturbation for a linear model that evades each image's first `rounds` critics."""
    eps, values, weights = SETTINGS.hide.amplitude, images.flatten(2), gradient.flatten(1)
    bounds = (-values.amin(1)).clamp(min=-eps), (255 - values.amax(1)).clamp(max=eps)
    critic_mask = torch.arange(network.rounds + 1, device=images.device) < rounds[:, None]
    descent = ProximalDescent.from_clean(
        network.critics, images, bounds, logits.flatten(1), critic_mask.float(), eps
    )
    for step in range(_ATTACK_STEPS):
        if step:
            descent.update_critic_gradient()
        remaining_margin = margin + (weights * descent.delta.round()).sum(1)
        descent.run_step(weights, remaining_margin, (step + 1) / _ATTACK_STEPS, first=not step)
    return descent.delta.round().view_as(gradient)


def compute_losses(
    network: HidingMap, images: Tensor, gradient: Tensor, rng: torch.Generator
) -> dict[str, Tensor]:
    """Return the generator's and the critics' loss. Each has gradients only for its own network."""
    critic_count = network.rounds + 1
    offset = (critic_count * _sample_uniform(images, rng)[0, 0, 0]).long()
    rounds = (torch.arange(len(images), device=images.device) + offset) % critic_count
    logits, margin = network.compute_logits(images / 255), _sample_margin(gradient, rng)
    delta = _simulate_attack(network, images, logits, gradient, margin, rounds)
    clean_scores, attack_scores = network.critics(torch.cat([images, images + delta])).chunk(2)
    critic_losses = F.softplus(clean_scores) + F.softplus(-attack_scores)
    critic_loss = critic_losses.gather(1, rounds[:, None]).mean()

    # The generator reweights the perturbations of round 0, at a constant reduction of the margin.
    # Both factors equal 1, and only contribute their gradients.
    indices = rounds.argsort(stable=True)[: -(-len(images) // critic_count)]
    delta = delta[indices] * ((logits[indices].detach() - logits[indices]) / 2).exp()
    margin_shift = (delta * gradient[indices]).sum((2, 3), keepdim=True).clamp(max=-1e-20)
    delta = delta * (margin_shift.detach() / margin_shift)
    detached = {name: x.detach() for name, x in network.critics.named_parameters()}
    scores = functional_call(network.critics, detached, images[indices] + delta)
    generator_loss = F.softplus(scores - clean_scores[indices].detach()).mean()
    return {"generator": generator_loss, "discriminator": critic_loss}


def simulate_attack_pair(
    network: HidingMap, images: Tensor, gradient: Tensor, rng: torch.Generator
) -> list[Tensor]:
    """Return the adversarial images without the map, and with the map and its critics."""
    logits, margin = network.compute_logits(images / 255), _sample_margin(gradient, rng)
    rounds = torch.full_like(margin, network.rounds, dtype=torch.long)
    return [
        images + _simulate_attack(network, images, map_logits, gradient, margin, counts)
        for map_logits, counts in [(torch.full_like(logits, -9), 0 * rounds), (logits, rounds)]
    ]


def compute_hiding_metrics(
    network: HidingMap, images: Tensor, unguided: Tensor, guided: Tensor
) -> dict[str, float]:
    """Score the `unguided` attack with critic 0, and the `guided` one with the held-out critic."""
    clean_scores, metrics = network.critics(images), {}
    for suffix, adversarial, index in (("", guided, -1), ("_without_map", unguided, 0)):
        scores = network.critics(adversarial)
        is_correct = torch.cat([clean_scores[:, index] <= 0, scores[:, index] > 0])
        visibility = compute_visibility(images.byte(), adversarial.byte())
        metrics[f"detection{suffix}"] = is_correct.float().mean().item()
        metrics[f"visibility{suffix}"] = visibility.mean().item()
        metrics[f"pixels{suffix}"] = (adversarial != images)[:, 0].sum().item() / len(images)
    return metrics
