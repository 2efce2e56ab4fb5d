"""LDR-FLIP: the difference that an observer perceives when two images are shown alternately.

Andersson et al., "FLIP: A Difference Evaluator for Alternating Images", High Performance Graphics
2020. Tensors have the channel axis first, and colours are relative to the reference white.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from sparsegan.distortion.windows import RADIUS, apply_filter, build_filter_matrices

PIXELS_PER_DEGREE = 30  # a 24-inch full HD screen at half a metre; `RADIUS` covers its filters
COLOR_EXPONENT, _FEATURE_EXPONENT = 0.7, 0.5  # q_c, q_f
_KNEE_POINT = 0.4, 0.95  # p_c, p_t
_FEATURE_WIDTH_DEGREES = 0.082  # w
# The contrast sensitivity functions are sums of Gaussians with these parameters (a, b).
_ACHROMATIC, _RED_GREEN = (1.0, 0.0047), (1.0, 0.0053)
_BLUE_YELLOW = (34.1, 0.04), (13.5, 0.025)
_SRGB_TO_XYZ = (
    (0.4123866, 0.3575915, 0.1804505),
    (0.2126368, 0.7151830, 0.0721802),
    (0.0193306, 0.1191972, 0.9503726),
)


def _build_color_kernels() -> list[Tensor]:
    """Return one 1-D kernel for each Gaussian. Each channel's 2-D filter sums to 1."""
    degrees = torch.arange(-RADIUS, RADIUS + 1, dtype=torch.float64, device="cpu")
    degrees /= PIXELS_PER_DEGREE
    kernels = []
    for terms in ([_ACHROMATIC], [_RED_GREEN], _BLUE_YELLOW):
        gaussians = [
            (a * (math.pi / b) ** 0.5) ** 0.5 * (-((math.pi * degrees) ** 2) / b).exp()
            for a, b in terms
        ]
        total = sum(gaussian.sum() ** 2 for gaussian in gaussians)
        kernels += [gaussian / total**0.5 for gaussian in gaussians]
    return kernels


def _build_feature_kernels() -> list[Tensor]:
    """Return a Gaussian and its two derivatives. Weights of each sign sum to 1 in magnitude."""
    sigma = _FEATURE_WIDTH_DEGREES * PIXELS_PER_DEGREE / 2
    x = torch.arange(-RADIUS, RADIUS + 1, dtype=torch.float64, device="cpu")
    gaussian = (-(x**2) / (2 * sigma**2)).exp() * (x.abs() <= math.ceil(3 * sigma))
    return [
        kernel / torch.where(kernel < 0, -kernel.clamp(max=0).sum(), kernel.clamp(min=0).sum())
        for kernel in (gaussian, -x * gaussian, (x**2 / sigma**2 - 1) * gaussian)
    ]


def _mix_channels(matrix: Tensor, colors: Tensor) -> Tensor:
    return (matrix @ colors.flatten(1)).view(len(matrix), *colors.shape[1:])


def _convert_to_hunt_lab(xyz: Tensor) -> Tensor:
    """Return CIELAB whose chroma is scaled by `L / 100`, which models the Hunt effect."""
    delta = 6 / 29
    cube_root = xyz.clamp(min=delta**3).log_().div_(3).exp_()
    # Below delta ** 3, CIELAB continues the cube root with its tangent.
    x, y, z = cube_root.add_((xyz - delta**3).clamp_(max=0), alpha=1 / (3 * delta**2))
    lightness = 116 * y - 16
    return torch.stack([lightness, 5 * lightness * (x - y), 2 * lightness * (y - z)])


def _compute_color_distance(lab: Tensor) -> Tensor:
    """Return the HyAB distance to the power `q_c`, for colour pairs of shape `(3, 2, ...)`."""
    lightness, a, b = lab[:, 0] - lab[:, 1]
    return (lightness.abs() + _compute_norm(a, b)) ** COLOR_EXPONENT


def _compute_norm(first: Tensor, second: Tensor) -> Tensor:
    return first.square().addcmul_(second, second).sqrt_()


class _Flip:
    """The constants for windows of one size on one device."""

    def __init__(self, side: int, device: torch.device) -> None:
        kernels = torch.stack([*_build_color_kernels(), *_build_feature_kernels()])
        self.filters = build_filter_matrices(kernels, side, device)
        srgb = torch.arange(256, dtype=torch.float64, device=device) / 255
        self.to_linear = torch.where(srgb > 0.04045, ((srgb + 0.055) / 1.055) ** 2.4, srgb / 12.92)
        to_xyz = kernels.new_tensor(_SRGB_TO_XYZ)
        to_xyz /= to_xyz.sum(1, keepdim=True)
        # YCxCz without its scales and its offset, which commute with the normalised filters.
        to_opponent = kernels.new_tensor([[0, 1, 0], [1, -1, 0], [0, 1, -1]]) @ to_xyz
        green_and_blue = to_xyz[:, 1:]
        self.max_distance = _compute_color_distance(_convert_to_hunt_lab(green_and_blue)).item()
        self.to_xyz, self.to_opponent = to_xyz.to(device), to_opponent.to(device)
        self.from_opponent = to_opponent.inverse().to(device)

    def __call__(self, pixels: Tensor) -> Tensor:
        linear = self.to_linear.take(pixels.long()).expand(3, *pixels.shape[1:])
        opponent = _mix_channels(self.to_opponent, linear)
        return self.compute_color_error(opponent) ** (1 - self.compute_feature_error(opponent[0]))

    def compute_color_error(self, opponent: Tensor) -> Tensor:
        achromatic, red_green, *blue_yellow = (
            apply_filter(opponent[channel], matrix, matrix)
            for channel, matrix in zip((0, 1, 2, 2), self.filters[:4], strict=True)
        )
        filtered = torch.stack([achromatic, red_green, blue_yellow[0] + blue_yellow[1]])
        linear = _mix_channels(self.from_opponent, filtered).clamp_(0, 1)
        lab = _convert_to_hunt_lab(_mix_channels(self.to_xyz, linear))
        distance = _compute_color_distance(lab) / self.max_distance
        x, y = _KNEE_POINT
        return (distance * (y / x)).where(distance < x, y + (distance - x) * ((1 - y) / (1 - x)))

    def compute_feature_error(self, luminance: Tensor) -> Tensor:
        gaussian, *derivatives = self.filters[4:]
        edges, points = (
            _compute_norm(
                apply_filter(luminance, gaussian, derivative),
                apply_filter(luminance, derivative, gaussian),
            )
            for derivative in derivatives
        )
        difference = torch.maximum((edges[0] - edges[1]).abs(), (points[0] - points[1]).abs())
        return (difference / math.sqrt(2)) ** _FEATURE_EXPONENT


_get_flip = lru_cache(maxsize=16)(_Flip)


def compute_flip(pixels: Tensor) -> Tensor:
    """Return the FLIP error `color_error ** (1 - feature_error)`, from 0 to 1, of each pixel.

    Args:
        pixels: uint8 sRGB pairs of shape `(C, 2, M, S, S)` with 1 or 3 channels, including a
            margin of `RADIUS` pixels.

    Returns:
        A float64 tensor of shape `(M, S - 2 * RADIUS, S - 2 * RADIUS)`.
    """
    return _get_flip(pixels.shape[-1] - 2 * RADIUS, pixels.device)(pixels)
