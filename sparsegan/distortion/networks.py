"""The distortion-map GAN's networks. Both accept images of any size."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def choose_chunk_size(images: Tensor) -> int:
    """Return the number of `images` per call that fits a CPU's cache or saturates a GPU."""
    return (2**16 if images.is_cpu else 2**22) // images[0, 0].numel() + 1


def convert_to_unit_range(images: Tensor) -> Tensor:
    return images.float() / 255 if images.dtype == torch.uint8 else images.float()


def pad_images(images: Tensor, width: int = 1) -> Tensor:
    return F.pad(images, (width,) * 4, mode="replicate")


def compute_local_mean(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def compute_laplacian(images: Tensor) -> Tensor:
    x = pad_images(images)
    neighbor_sum = x[..., :-2, 1:-1] + x[..., 2:, 1:-1] + x[..., 1:-1, :-2] + x[..., 1:-1, 2:]
    return images - neighbor_sum / 4


def compute_residual_features(images: Tensor) -> Tensor:
    """Return the image and the high-pass residuals of its opponent channels, `(N, 6, H, W)`.

    Without the residuals, a small network cannot detect noise of a few 8-bit intensity steps.
    """
    images = images.expand(-1, 3, -1, -1)
    red, green, blue = images.unbind(1)
    opponent = torch.stack([(red + green + blue) / 3, red - green, blue - green], 1)
    features = torch.cat([2 * images - 1, (32 * compute_laplacian(opponent)).asinh()], 1)
    return features.contiguous(memory_format=torch.channels_last)


def _build_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    # Zero padding creates edges at the border, which the generator would learn to exploit.
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, padding_mode="replicate")
    return nn.Sequential(conv, nn.LeakyReLU(0.2, inplace=True))


def _build_downsampling_block(in_channels: int, out_channels: int) -> nn.Module:
    """Use average pooling, which weights all pixels equally, unlike a strided convolution."""
    block = _build_conv_block(in_channels, out_channels)
    return nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), block)


class Generator(nn.Module):
    """Maps images `(N, C, H, W)`, uint8 or float in [0, 1], to rho `(N, 1, H, W)`.

    Args:
        width: Number of channels of the residual encoder-decoder at full resolution.
    """

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = _build_conv_block(6, width)
        self.down = _build_downsampling_block(width, 2 * width)
        self.blocks = nn.ModuleList(_build_conv_block(2 * width, 2 * width) for _ in range(2))
        self.up = nn.Conv2d(2 * width, width, 1)
        self.head = nn.Sequential(_build_conv_block(width, width), nn.Conv2d(width, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_logits(images).sigmoid()

    def compute_logits(self, images: Tensor) -> Tensor:
        features = compute_residual_features(convert_to_unit_range(images))
        fine = self.stem(features.to(self.up.weight.dtype))
        coarse = self.down(fine)
        for block in self.blocks:
            coarse = coarse + block(coarse)
        context = F.interpolate(self.up(coarse), fine.shape[2:], mode="bilinear")
        return self.head(fine + context).float()


class Discriminator(nn.Module):
    """Maps images `(N, C, H, W)` in [0, 1] to logits `(N, patches)`, high for clean patches.

    Args:
        width: Number of channels at full resolution.
    """

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _build_conv_block(6, width),
            _build_downsampling_block(width, 2 * width),
            _build_downsampling_block(2 * width, 2 * width),
            nn.Conv2d(2 * width, 1, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        dtype = next(self.parameters()).dtype
        return self.body(compute_residual_features(images).to(dtype)).float().flatten(1)
