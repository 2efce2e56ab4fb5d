"""The papers' victim networks for CIFAR-sized images. `width` multiplies all channel counts."""

from collections.abc import Callable

from torch import Tensor, nn


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def _build_layers(
    channels: int, width: float, spec: str, pool_size: int = 2
) -> tuple[list[nn.Module], int]:
    """Return the layers of a `spec` such as "96x5 pool" (channels x kernel), and their channels."""
    layers: list[nn.Module] = []
    for token in spec.split():
        if token == "pool":
            layers.append(nn.MaxPool2d(pool_size, 2, pool_size // 3, ceil_mode=pool_size == 2))
        else:
            base_channels, kernel_size = map(int, token.split("x"))
            out_channels = max(round(base_channels * width), 4)
            layers += build_conv_block(channels, out_channels, kernel_size)
            channels = out_channels
    return layers, channels


def _add_pooling_head(layers: list[nn.Module], channels: int, class_count: int) -> nn.Module:
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, class_count)]
    return nn.Sequential(*layers, *head)


def _build_nin(channels: int, class_count: int, width: float) -> nn.Module:
    """Network in Network (Lin, Chen and Yan, ICLR 2014)."""
    spec = "128x5 128x1 96x1 pool 192x5 192x1 192x1 pool 384x3 384x1 384x1"
    return _add_pooling_head(*_build_layers(channels, width, spec, 3), class_count)


def _build_alexnet(channels: int, class_count: int, width: float) -> nn.Module:
    """AlexNet (Krizhevsky, Sutskever and Hinton, NeurIPS 2012)."""
    layers, channels = _build_layers(channels, width, "64x5 pool 192x5 pool 384x3 256x3 256x3 pool")
    features = max(round(1024 * width), 4)
    layers += [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * channels, features), nn.ReLU()]
    layers += [nn.Linear(features, features), nn.ReLU(), nn.Linear(features, class_count)]
    return nn.Sequential(*layers)


def _build_vgg16(channels: int, class_count: int, width: float) -> nn.Module:
    """VGG-16 (Simonyan and Zisserman, ICLR 2015)."""
    stages = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
    spec = " pool ".join(f"{size}x3 " * depth for size, depth in stages)
    return _add_pooling_head(*_build_layers(channels, width, spec), class_count)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        first_block = build_conv_block(in_channels, out_channels, 3, stride)
        self.body = nn.Sequential(*first_block, *build_conv_block(out_channels, out_channels)[:2])
        # Built even if unused, because its initialization advances the seeded generator.
        projection = build_conv_block(in_channels, out_channels, 1, stride)[:2]
        self.skip = nn.Sequential(*(projection if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def _build_resnet18(channels: int, class_count: int, width: float) -> nn.Module:
    """ResNet-18 (He et al., CVPR 2016)."""
    layers, channels = _build_layers(channels, width, "64x3")
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        layers.append(_ResidualBlock(channels, channels * stride, stride))
        channels *= stride
    return _add_pooling_head(layers, channels, class_count)


NETWORKS: dict[str, Callable[[int, int, float], nn.Module]] = {
    "nin": _build_nin,
    "alexnet": _build_alexnet,
    "vgg16": _build_vgg16,
    "resnet18": _build_resnet18,
}
