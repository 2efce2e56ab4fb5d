"""The network of the stored runs. Its weights are in model.safetensors."""

from torch import nn

INPUT_RANGE = [0.0, 1.0]


class Network(nn.Sequential):
    def __init__(self):
        layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(3), nn.Flatten()
        super().__init__(*layers, nn.Linear(36, 3))

    def forward(self, images):
        return super().forward(images.clamp(*INPUT_RANGE))
