"""The adapter for semantic segmentation."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.config import ModelOptions, Task
from sparsegan.data.geometry import compute_geometry
from sparsegan.models.adapters.base import TaskAdapter, compute_log_probabilities, invert_sigmoid
from sparsegan.utils.errors import ConfigError

_OUTPUT_NAMES = ("logits", "out", "output")


class Segmenter(TaskAdapter):
    """Returns logits `(N, classes, H, W)` at the images' size.

    A network with a single channel has two classes, of which 0 is the background.
    """

    task = Task.SEGMENTATION

    def configure(self, options: ModelOptions) -> None:
        self.disable_cropping()

    def forward(self, images: Tensor) -> Tensor:
        size, input_size = images.shape[2:], self._get_input_size(images)
        scores = self.select_output(
            self.call_network(images), _is_score_map, _OUTPUT_NAMES, "scores of N x classes x H x W"
        )
        if scores.ndim == 3:
            scores = scores[:, None]
        elif scores.shape[2:] != input_size and (
            scores.shape[1:3] == input_size or getattr(self.net, "channels_last", None) is True
        ):
            scores = scores.permute(0, 3, 1, 2)
        are_probabilities = self.are_probabilities(scores, images)
        if scores.shape[2:] != size:
            scores = F.interpolate(scores, size, mode="bilinear", align_corners=False)
        if scores.shape[1] > 1:
            return compute_log_probabilities(scores) if are_probabilities else scores
        logits = invert_sigmoid(scores) if are_probabilities else scores
        return torch.cat([torch.zeros_like(logits), logits], 1)

    def _get_input_size(self, images: Tensor) -> tuple[int, ...]:
        if self.resize is None:
            return images.shape[2:]
        geometry = compute_geometry(self.resize.preprocess, *images.shape[2:])
        if not geometry.is_resize_only:
            raise ConfigError(
                "With --resize_inside, a segmenter's preprocessing must not crop or pad. Pass "
                "--size, without --crop and --transform."
            )
        return geometry.size


def _is_score_map(tensor: Tensor) -> bool:
    return tensor.ndim in (3, 4) and tensor.shape[2:].numel() > 1
