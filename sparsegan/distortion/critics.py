"""Differentiable detectors of sparse perturbations, and the distortion map trained against them."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparsegan.distortion.networks import (
    Generator,
    compute_laplacian,
    compute_local_mean,
    convert_to_unit_range,
    pad_images,
)
from sparsegan.utils.backends import disable_tf32

_FREQUENCY_AMPLITUDES = (1, 0.45, 0.23, 0.12, 0.06)  # of the five DCT frequencies in photographs
_RGB_TO_OPPONENT = ((1 / 3, 1 / 3, 1 / 3), (1.5, 0, -1.5), (-1, 2, -1))


def _build_whitened_basis() -> Tensor:
    """Return 75 flattened zero-mean DCT filters `(3, 5, 5)` with similar responses to photographs.

    Filters in this basis learn to detect low-amplitude perturbations in far fewer steps.
    """
    indices = torch.arange(5.0)
    dct = F.normalize((math.pi / 5 * indices[:, None] * (indices + 0.5)).cos(), dim=1)
    dct /= torch.tensor(_FREQUENCY_AMPLITUDES)[:, None]
    basis = torch.einsum("pc,uy,vx->puvcyx", torch.tensor(_RGB_TO_OPPONENT), dct, dct) / 200
    basis[:, 0, 0] = 0
    return basis.reshape(75, 75)


class Critics(nn.Module):
    """Maps images on the 0-255 scale to scores `(N, count)`, which are high for perturbed images.

    The critics share all layers but the last. A score is a sum over patches, so the effect of a
    perturbation is independent of the image size. They run in float32 to resolve steps of 1 / 255.
    """

    def __init__(self, count: int, width: int = 16) -> None:
        super().__init__()
        frequencies = (torch.arange(5.0)[:, None] + torch.arange(5.0)) / 8
        initial_std = frequencies**2 * torch.tensor([0.5, 0.1, 0.1]).view(3, 1, 1)
        self.filters = nn.Parameter(torch.randn(width, 3, 5, 5) * initial_std)
        self.mix = nn.Conv2d(width, width, 1)
        self.context = nn.Conv2d(width, 2 * width, 3)
        self.heads = nn.Linear(2 * width, count)
        self.basis = _build_whitened_basis()  # not a buffer, which a Trainer might cast

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return self.compute_scores(self.compute_responses(images))

    def _compute_kernels(self) -> Tensor:
        self.basis = self.basis.to(self.filters.device)
        return (self.filters.float().flatten(1) @ self.basis).view(-1, 3, 5, 5)

    def compute_responses(self, images: Tensor) -> Tensor:
        """Return the linear filter responses `(N, width, H, W)`."""
        x = pad_images(images.float().expand(-1, 3, -1, -1), 2)
        x = x.contiguous(memory_format=torch.channels_last)
        with disable_tf32() if x.is_cuda else nullcontext():  # TF32 filters would not be zero-mean
            return F.conv2d(x, self._compute_kernels())

    def compute_scores(self, responses: Tensor) -> Tensor:
        x = (responses * responses).add_(1).log().sub_(0.7)
        x = F.avg_pool2d(F.silu(F.conv2d(x, *_get_float_parameters(self.mix))), 2, ceil_mode=True)
        x = F.silu(F.conv2d(x, *_get_float_parameters(self.context), padding=1))
        means = F.avg_pool2d(x, x.shape[2:]).flatten(1)
        return F.linear(means, *_get_float_parameters(self.heads)) * (x[0, 0].numel() / 16)

    def compute_achromatic_gradient(self, response_gradient: Tensor) -> Tensor:
        """Backpropagate to an achromatic perturbation `(N, 1, H, W)`, faster than autograd."""
        kernels = self._compute_kernels().sum(1, keepdim=True).flip(2, 3)
        gradient = F.conv2d(response_gradient, kernels, padding=4, groups=len(kernels))
        with torch.enable_grad():
            delta = torch.zeros_like(response_gradient[:, :1], requires_grad=True)
            padded = pad_images(delta, 2)
        return torch.autograd.grad(padded, delta, gradient.sum(1, keepdim=True))[0]


def _get_float_parameters(layer: nn.Conv2d | nn.Linear) -> tuple[Tensor, Tensor]:
    assert layer.bias is not None
    return layer.weight.float(), layer.bias.float()


def _compute_log_smoothness(images: Tensor) -> Tensor:
    """Return `(N, 1, H, W)`, which is low only if all of a pixel's neighbours are textured.

    Related: the HILL cost of Li et al., ICIP 2014.
    """
    luminance = 255 * convert_to_unit_range(images).mean(1, keepdim=True)
    residual = pad_images(luminance).diff(2, dim=2).diff(2, dim=3) / 4
    # In an upsampled image, `residual` is only quantisation noise, so add a lower frequency band.
    energy = residual.square() + 0.1 * compute_laplacian(luminance).square()
    return compute_local_mean(1 / (compute_local_mean(energy) + 0.2)).log()


class HidingMap(nn.Module):
    """Maps images `(N, C, H, W)`, uint8 or float in [0, 1], to rho `(N, 1, H, W)`.

    The generator adds a bounded residual to a fixed smoothness measure, so the map cannot collapse.

    Args:
        width: Number of channels of the networks at full resolution.
        rounds: Number of `critics` that an attack evades. One more is held out for evaluation.
    """

    def __init__(self, width: int = 16, rounds: int = 3) -> None:
        super().__init__()
        self.generator, self.critics = Generator(width), Critics(rounds + 1, width)
        self.rounds = rounds

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(images).sigmoid()

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the logits of rho, which have zero mean in each image."""
        residual = self.generator.compute_logits(images).tanh()
        logits = 0.8 * _compute_log_smoothness(images) + residual
        return logits - logits.mean((2, 3), keepdim=True)
