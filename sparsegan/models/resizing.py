"""Differentiable preprocessing, with which --resize_inside perturbs full-resolution images."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from sparsegan.data import Preprocess
from sparsegan.models.outputs import attach_surrogate_gradient, is_graph_required

_PROBE_LOW, _PROBE_HIGH = 48, 208  # a filter's overshoot is not clipped at these intensities
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_FILTER_RADIUS = 4  # in output pixels


class Resize(nn.Module):
    """Returns the exact 8-bit result of `preprocess`, with the gradient of a linear surrogate."""

    def __init__(self, preprocess: Preprocess) -> None:
        super().__init__()
        self.preprocess = preprocess

    def forward(self, images: Tensor) -> Tensor:
        arrays = images.detach().float().permute(0, 2, 3, 1).numpy(force=True)
        arrays = np.rint(arrays * 255).clip(0, 255).astype(np.uint8)
        with torch.autocast(images.device.type, enabled=False):
            resized = np.stack([self.preprocess(array).numpy() for array in arrays])
            values = torch.from_numpy(resized / np.float32(255)).to(images)
            if not is_graph_required(images):
                return values
            matrices = (_measure_weights(self.preprocess, *images.shape[2:], x) for x in (0, 1))
            row_weights, column_weights = (torch.from_numpy(x).to(images) for x in matrices)
            if values.shape[1] < images.shape[1]:
                luma_weights = images.new_tensor(_LUMA_WEIGHTS).view(3, 1, 1)
                images = (images * luma_weights).sum(1, keepdim=True)
            return attach_surrogate_gradient(row_weights @ images @ column_weights.T, values)


@lru_cache(maxsize=64)
def _measure_weights(preprocess: Preprocess, height: int, width: int, axis: int) -> np.ndarray:
    """Return the resampling matrix (output length, input length) of any filter along `axis`.

    The response to a ramp locates the center of each output's support. Each impulse train, whose
    period exceeds the filter's width, then measures one weight per output.
    """
    length = (height, width)[axis]

    def compute_response(signal: np.ndarray) -> np.ndarray:
        image = np.broadcast_to(np.expand_dims(signal, 1 - axis), (height, width))
        output = preprocess(np.rint(image).astype(np.uint8)[..., None]).numpy()[0]
        return output.take(output.shape[1 - axis] // 2, 1 - axis).astype(np.float32)

    indices, baseline = np.arange(length), compute_response(np.full(length, _PROBE_LOW))
    centers = compute_response(np.linspace(0, 255, length)) / 255 * (length - 1)
    # Padding increases the stride, and quantization shifts the centers by up to length / 255.
    stride = max(np.ptp(centers) / max(len(centers) - 1, 1), length / len(centers), 1)
    period = min(math.ceil(2 * (_MAX_FILTER_RADIUS * stride + length / 255)), length)
    weights = np.zeros((len(centers), length), np.float32)
    for phase in range(period):
        impulses = indices[phase::period]
        nearest = impulses[np.abs(impulses - centers[:, None]).argmin(1)]
        response = compute_response(np.where(indices % period == phase, _PROBE_HIGH, _PROBE_LOW))
        weights[np.arange(len(centers)), nearest] = response - baseline
    return weights / (_PROBE_HIGH - _PROBE_LOW)
