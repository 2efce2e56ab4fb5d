"""Tensor operations of the training attack, which is randomised and not verified.

No function here synchronises with the host, except `iter_surrogate_gradients`.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.engine.fast_paths.operations import Model
from sparsegan.engine.fast_paths.trace import Trace
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.runtime.model_state import list_model_tensors
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.engine.surrogates import Surrogate, propose_surrogates

_LOG_GAIN_NOISE_STD = 0.5  # varies an image's perturbation between epochs
_GRADIENT_SCALE = 64.0  # keeps small activation gradients above the smallest float16


def compute_attack_gradient(logits: Tensor, labels: Tensor, images: Tensor) -> Tensor:
    """Return the cross-entropy's gradient with respect to `images`, up to a factor per image.

    The factor is `_GRADIENT_SCALE / (1 - p(label))`, so the gradient does not underflow on
    confidently classified images. The graph is retained for the training loss.
    """
    if not logits.requires_grad:
        return torch.zeros_like(images)
    label_indices = labels[:, None]
    other_probabilities = logits.detach().scatter(1, label_indices, -torch.inf).softmax(1)
    logit_gradient = _GRADIENT_SCALE * other_probabilities.scatter_(1, label_indices, -1)
    (gradient,) = torch.autograd.grad(
        logits, images, logit_gradient, retain_graph=True, materialize_grads=True
    )
    return gradient.nan_to_num(0, 0, 0)


def iter_surrogate_gradients(model: Model, images: Tensor) -> Iterator[Surrogate]:
    """Yield gradient approximations for non-differentiable operations, in order of priority."""
    victim = VictimModel(model, images.shape[1:])
    inputs = (images[:4].detach() / 255).to(victim.dtype)
    with victim.enter_evaluation_mode(), Trace(inputs.clone(), list_model_tensors(model)) as trace:
        model(inputs)
    for group in propose_surrogates(trace):
        yield from group


def _smooth_gradient_and_noise(gradient: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `gradient` and normal noise `(N, H * W)`, both smoothed by a random weight per image.

    The selected pixels then form clusters of one color. A model that is trained on isolated pixels
    learns to suppress those, and remains vulnerable to clusters.
    """

    def blur_planes(planes: Tensor) -> Tensor:
        return F.avg_pool2d(planes, 3, 1, 1)

    weight = torch.rand((len(gradient), 1, 1, 1), generator=rng, device=gradient.device)
    weight = (1.5 * weight).clamp(max=1)  # a third of the images are fully smoothed
    noise = torch.randn(gradient[:, :1].shape, generator=rng, device=gradient.device)
    noise = noise * (1 - weight).sqrt() + 3 * blur_planes(noise) * weight.sqrt()
    return gradient.lerp(2 * blur_planes(gradient), weight.to(gradient.dtype)), noise.flatten(1)


def _saturate_best_units(
    threat: ThreatModel, images: Tensor, gradient: Tensor, count: int, rng: torch.Generator
) -> Tensor:
    """Move the `count` units with the largest first-order gain to their bounds.

    An image whose gradient is zero gets random units and directions.
    """

    def sample_normal(reference: Tensor) -> Tensor:
        return torch.randn(reference.shape, generator=rng, device=reference.device)

    if threat.units.name == "pixels":
        gradient, noise = _smooth_gradient_and_noise(gradient, rng)
    else:
        noise = sample_normal(gradient.new_empty(len(gradient), threat.units.total))
    images, gradient = images.flatten(2), gradient.flatten(2)
    gradient = gradient.where(gradient.any((1, 2), keepdim=True), sample_normal(gradient))
    delta = threat.high.where(gradient > 0, threat.low) - images
    gain = threat.units.sum_values(delta * gradient)
    gain *= (_LOG_GAIN_NOISE_STD * noise).exp()
    indices = gain.topk(count, sorted=False).indices
    unit_mask = threat.units.broadcast_to_values(torch.zeros_like(gain).scatter_(1, indices, 1))
    return images.addcmul(delta, unit_mask)


def add_sparse_noise(threat: ThreatModel, max_count: int, rng: torch.Generator) -> Tensor:
    """Return the clean images with random units at random bounds, `(N, C, H * W)`.

    Each image's expected number of such units is uniform in `[0, max_count]`.
    """

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=rng, device=threat.clean.device)

    image_count, unit_count = len(threat.clean), threat.units.total
    noise = sample_uniform(image_count, unit_count)
    is_selected = noise < sample_uniform(image_count, 1) * (max_count / unit_count)
    corners = threat.high.where(sample_uniform(*threat.clean.shape) < 0.5, threat.low)
    return threat.clean.lerp(corners, threat.units.broadcast_to_values(is_selected.float()))


def perturb_images(
    threat: ThreatModel,
    gradient: Tensor,
    compute_gradient: Callable[[Tensor], Tensor],
    unit_count: int,
    step_count: int,
    rng: torch.Generator,
) -> Tensor:
    """Return images on the 0-255 scale with at most `unit_count` units perturbed.

    Each step perturbs an equal number of units. The first uses `gradient`, which is that of the
    clean images, and each later one calls `compute_gradient` on the perturbed images.
    """
    images = threat.clean
    for step in range(step_count):
        if step:
            gradient = compute_gradient(images.view(gradient.shape))
        count = unit_count * (step + 1) // step_count - unit_count * step // step_count
        images = _saturate_best_units(threat, images, gradient, count, rng)
    return images.view(gradient.shape)
