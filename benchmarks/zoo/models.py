"""Derive a classifier's architecture, data and training from a seed."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.zoo.preprocessing import OUTLIER_FILTERS, PREPROCESSORS, apply_box_blur

ACTIVATIONS = ("ReLU", "ReLU", "ReLU", "LeakyReLU", "ReLU6", "GELU", "SiLU", "Hardswish", "Tanh")
BATCH_SIZE = 32


@dataclass(frozen=True)
class ModelSpec:
    seed: int
    preprocessing: str
    classes: int
    body: str  # the downsampling of a CNN (max, average, stride), or attention
    head: str  # mean, max or flat
    activation: str
    norm: str
    blurred: bool
    steps: int
    hardened: bool = False

    @property
    def is_defended(self) -> bool:
        return self.hardened or self.preprocessing in OUTLIER_FILTERS

    def __str__(self) -> str:
        parts = [
            self.preprocessing,
            f"{self.classes} classes",
            self.body,
            self.head,
            self.activation,
        ]
        parts.append(f"{self.norm} norm")
        return ", ".join(parts + [name for name in ("blurred", "hardened") if getattr(self, name)])


def sample_spec(seed: int, max_classes: int = 10) -> ModelSpec:
    """Odd and even seeds have the same preprocessing. Seeds 50-59 are defended."""
    choose = random.Random(seed).choice
    names = [*PREPROCESSORS, *["plain"] * 5, *OUTLIER_FILTERS, "hardened", "hardened"]
    name = names[seed // 2 % len(names)]
    return ModelSpec(
        seed,
        preprocessing="plain" if name == "hardened" else name,
        classes=min(choose((2, 2, 3, 3, 5, 10, 10)), max_classes),
        body=choose(("max", "max", "max", "average", "stride", "attention")),
        head=choose(("mean", "mean", "max", "flat")),
        activation=choose(ACTIVATIONS),
        norm=choose(("batch", "batch", "group", "no")),
        blurred=choose((False, False, True)),
        steps=choose((100, 200, 400)),
        hardened=name == "hardened",
    )


class Attention(nn.Module):
    """One transformer block over 4 x 4 patches."""

    def __init__(self, channels: int, activation: nn.Module) -> None:
        super().__init__()
        self.patches = nn.Conv2d(channels, 24, 4, 4)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(1, 24, 8, 8))
        self.block = nn.TransformerEncoderLayer(
            24, 2, 48, 0.0, activation.forward, batch_first=True, norm_first=True
        )

    def forward(self, images: Tensor) -> Tensor:
        planes = self.patches(images)
        tokens = (planes + F.interpolate(self.position_embedding, planes.shape[2:])).flatten(2).mT
        return self.block(tokens).mT.reshape(planes.shape)


class Network(nn.Module):
    def __init__(self, spec: ModelSpec, example: Tensor) -> None:
        super().__init__()
        self.preprocessing = (PREPROCESSORS | OUTLIER_FILTERS)[spec.preprocessing]
        activation = getattr(nn, spec.activation)
        channels = example.shape[1]
        self.body = nn.Sequential()
        if spec.body == "attention":
            self.body.append(Attention(channels, activation()))
        for width in () if spec.body == "attention" else (8, 16, 24):
            self.body.append(nn.Conv2d(channels, width, 3, 1 + (spec.body == "stride"), 1))
            norms = {"batch": nn.BatchNorm2d(width), "group": nn.GroupNorm(2, width)}
            pools = {"max": nn.MaxPool2d(2), "average": nn.AvgPool2d(2)}
            self.body.extend([norms.get(spec.norm, nn.Identity()), activation()])
            self.body.append(pools.get(spec.body, nn.Identity()))
            channels = width
        heads = {"mean": nn.AdaptiveAvgPool2d(1), "max": nn.AdaptiveMaxPool2d(1)}
        self.body.extend([heads.get(spec.head, nn.Identity()), nn.Flatten()])
        self.body.append(nn.Linear(self.body(self.preprocessing(example)).shape[1], spec.classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.body((self.preprocessing(images) - 0.5) / 0.25)


def split_dataset(spec: ModelSpec, images: Tensor, labels: Tensor, test_count: int) -> list[Tensor]:
    """Return the uint8 training images and labels of the spec's classes, then the test ones."""
    generator = torch.Generator().manual_seed(spec.seed)
    all_classes = labels.unique()
    classes = all_classes[torch.randperm(len(all_classes), generator=generator)[: spec.classes]]
    indices, labels = (labels[:, None] == classes).nonzero().T
    order = torch.randperm(len(indices), generator=generator)[: 2000 + test_count]
    images, labels = images[indices[order]], labels[order]
    if spec.blurred:
        images = apply_box_blur(images.float()).round().byte()
    split_index = min(test_count, len(images) // 2)
    return [images[split_index:], labels[split_index:], images[:split_index], labels[:split_index]]


def build_network(spec: ModelSpec, example: Tensor) -> Network:
    with torch.random.fork_rng([]):
        torch.manual_seed(spec.seed)
        return Network(spec, example[:2] / 255)


def perturb_inputs(body: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Move the 3% of the pixels with the largest gain to their bounds, which are -2 and 2."""
    inputs = inputs.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(body(inputs), labels), inputs)
    corners, inputs = 2 * gradient.sign(), inputs.detach()
    gains = ((corners - inputs) * gradient).sum(1, keepdim=True)
    return corners.where(gains > gains.flatten(1).quantile(0.97, 1).view(-1, 1, 1, 1), inputs)


def train_network(spec: ModelSpec, images: Tensor, labels: Tensor) -> Network:
    network, generator = build_network(spec, images), torch.Generator().manual_seed(spec.seed)
    inputs = (network.preprocessing(images / 255) - 0.5) / 0.25
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, spec.steps)
    for batch in torch.randint(len(images), (spec.steps, BATCH_SIZE), generator=generator):
        x, y = inputs[batch], labels[batch]
        if spec.hardened:
            x, y = torch.cat([x, perturb_inputs(network.body, x, y)]), y.repeat(2)
        optimizer.zero_grad()
        F.cross_entropy(network.body(x), y).backward()
        optimizer.step()
        schedule.step()
    return network.eval().requires_grad_(False)
