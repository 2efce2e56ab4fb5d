"""Networks that classify images as original (cover) or adversarial (stego)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from sparsegan.distortion.networks import compute_residual_features
from sparsegan.models.cifar import build_conv_block

CROP_SIDE, PAIRS_PER_BATCH = 48, 16
RESIDUAL_CLIP = 6  # in 8-bit intensity steps
MAX_BINOMIAL_COEFFICIENTS = 1, 1, 2, 3, 6  # by the order of the finite difference


class Detector(LightningModule):
    """Maps uint8 images to one stego logit each. Max pooling makes it sensitive to one pixel."""

    def __init__(self, layers: list[nn.Module], width: int) -> None:
        super().__init__()
        self.body, self.head = nn.Sequential(*layers), nn.Linear(2 * width, 1)
        self.to(memory_format=torch.channels_last)

    def extract_features(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(self.extract_features(images))
        pooled = F.avg_pool2d(features, features.shape[2:]), F.adaptive_max_pool2d(features, 1)
        return self.head(torch.cat(pooled, 1).flatten(1))[:, 0]

    def training_step(self, pairs: Tensor) -> Tensor:
        cover, stego = self(pairs.flatten(0, 1)).view(-1, 2).T
        return (F.softplus(cover) + F.softplus(-stego)).mean()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, self.trainer.max_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ShallowDetector(Detector):
    """Three convolutions on the image and the Laplacians of its luminance and chrominance."""

    def __init__(self) -> None:
        stem = [*build_conv_block(6, 16), *build_conv_block(16, 16)]
        super().__init__([*stem, nn.MaxPool2d(2, ceil_mode=True), *build_conv_block(16, 32)], 32)

    def extract_features(self, images: Tensor) -> Tensor:
        return compute_residual_features(images / 255)


class _ResidualBlock(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = features + super().forward(features)
        return output


class DeepDetector(Detector):
    """Seven convolutions on clipped finite differences, after Ye, Ni and Yi, IEEE TIFS 2017."""

    def __init__(self) -> None:
        layers = build_conv_block(16, 16)
        for in_channels, out_channels in ((16, 16), (16, 32), (32, 48)):
            if out_channels > in_channels:
                layers.append(nn.AvgPool2d(2, ceil_mode=True))
            layers += build_conv_block(in_channels, out_channels)
            layers.append(_ResidualBlock(*build_conv_block(out_channels, out_channels)))
        super().__init__(layers, 48)

    def extract_features(self, images: Tensor) -> Tensor:
        padded = F.pad(images.float().expand(-1, 3, -1, -1), (2, 2, 2, 2), mode="replicate")
        gray, planes = padded.mean(1, keepdim=True), []
        filters = [(gray, n, m) for n in (0, 1, 2, 4) for m in (0, 1, 2, 4) if n + m > 1]
        for plane, y_order, x_order in [*filters, (padded, 2, 2)]:
            # Central differences, scaled to preserve the amplitude of a one-pixel perturbation.
            residual = plane.diff(y_order, dim=2).diff(x_order, dim=3)
            residual = residual / MAX_BINOMIAL_COEFFICIENTS[y_order]
            residual = residual / MAX_BINOMIAL_COEFFICIENTS[x_order]
            top, left = 2 - (y_order + 1) // 2, 2 - (x_order + 1) // 2
            planes.append(residual[..., top : top + images.shape[2], left : left + images.shape[3]])
        features = torch.cat(planes, 1).clamp_(-RESIDUAL_CLIP, RESIDUAL_CLIP)
        return features.contiguous(memory_format=torch.channels_last)


NETWORKS = {"cnn": ShallowDetector, "deep": DeepDetector}


def iter_pair_batches(pairs: list[Tensor], seed: int) -> Iterator[Tensor]:
    """Yield random crops `(PAIRS_PER_BATCH, 2, C, side, side)` of `(2, C, H, W)` pairs, endlessly.

    Both images of a pair get the same augmentation, and each crop contains a perturbed pixel.
    """
    rng = np.random.default_rng(seed)
    side = min(CROP_SIDE, *(min(pair.shape[2:]) for pair in pairs))
    while True:
        crops = []
        for index in rng.integers(len(pairs), size=PAIRS_PER_BATCH):
            pair = pairs[index]
            if max(pair.shape[2:]) > side:
                positions = (pair[0] != pair[1]).any(0).nonzero().numpy()
                position = rng.choice(positions) if len(positions) else np.zeros(2, int)
                max_offset = np.array(pair.shape[2:]) - side
                top, left = (position - rng.integers(side, size=2)).clip(0, max_offset)
                pair = pair[..., top : top + side, left : left + side]
            crops.append(pair.rot90(int(rng.integers(4)), (2, 3)))
        batch = torch.stack(crops)
        yield batch.flip(-1) if rng.random() < 0.5 else batch
