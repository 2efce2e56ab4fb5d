"""Grad-CAM (Selvaraju et al., ICCV 2017) for convolutional networks and vision transformers."""

import math
from collections import deque
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.utils.errors import ConfigError


def _convert_to_planes(module: nn.Module, activation: Tensor, shape: torch.Size) -> Tensor | None:
    """Return `activation` as (N, channels, h, w), or None if it has no spatial layout."""
    aspect_ratio = shape[1] / shape[2]
    if activation.ndim == 3 and isinstance(module, nn.LayerNorm):
        token_count = activation.shape[1]  # any class and register tokens come before the patches
        height = math.isqrt(int(token_count * aspect_ratio))
        width = round(height / aspect_ratio)
        if height > 1 and 0 <= token_count - height * width <= 8:
            return activation[:, -height * width :].mT.unflatten(2, (height, width))
    elif activation.ndim == 4 and not isinstance(module, nn.Dropout | nn.Identity | nn.Softmax):
        for planes in (activation, activation.permute(0, 3, 1, 2)):
            height, width = planes.shape[2:]
            if min(height, width) > 1 and abs(height - aspect_ratio * width) < 1 + aspect_ratio:
                return planes
    return None


def grad_cam(
    victim: VictimModel, images: Tensor, classes: Tensor, layer: str | None = None
) -> tuple[Tensor, bool]:
    """Return the maps of one chunk, (N, H, W) in [0, 1], and whether a backward pass was run.

    If `layer` is None, it is the last spatial layer that the logit depends on. Without such a
    layer, the map is the magnitude of the input gradient.
    """
    modules = dict(victim.model.named_modules()) if isinstance(victim.model, nn.Module) else {}
    image_count = len(images)
    images, classes = victim.batching.pad_batch(images), victim.batching.pad_batch(classes)
    if layer:
        matches = [name for name in (layer, f"net.{layer}") if name in modules]
        if not matches:
            raise ConfigError(
                f"The model has no layer {layer!r}. Its last layers are {list(modules)[-6:]}."
            )
        modules = {layer: modules[matches[0]]}
    activations: deque[tuple[nn.Module, Tensor]] = deque(maxlen=6)

    def record_activation(module: nn.Module, _: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if not (isinstance(output, Tensor) and output.requires_grad and output.ndim > 2):
            return
        if (
            len(output) == len(images)
            and _convert_to_planes(module, output, victim.shape) is not None
        ):
            activations.append((module, output))

    with ExitStack() as hooks, torch.enable_grad():
        for module in modules.values():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(record_activation))
        images = images.detach().requires_grad_()
        logits = victim(images)
        class_logits = logits.gather(1, classes[:, None])[:, 0]
        # Softmax is invariant to a common offset of the logits, so subtract their mean.
        objective = (class_logits - logits.mean(1)).sum()
    if not activations and layer:
        raise ConfigError(f"The output of layer {layer!r} has no spatial layout.")
    if not objective.requires_grad:
        return images.new_ones(image_count, *victim.shape[1:]), False
    inputs = [images, *(activation for _, activation in activations)]
    gradient, *layer_gradients = victim.backpropagate(objective, inputs)
    layers = list(zip(activations, layer_gradients, strict=True))

    cam = gradient.view(-1, *victim.shape).abs().sum(1, keepdim=True)
    for (module, activation), layer_gradient in reversed(layers):
        planes = _convert_to_planes(module, activation.detach(), victim.shape)
        weights = _convert_to_planes(module, layer_gradient, victim.shape)
        assert planes is not None and weights is not None
        if layer or weights.any():
            cam = (weights.mean((2, 3), keepdim=True) * planes).sum(1, keepdim=True).float().relu()
            break
    cam = F.interpolate(cam.nan_to_num(0), victim.shape[1:], mode="bilinear")[:, 0]
    cam = cam - cam.amin((1, 2), keepdim=True)
    maximum = cam.amax((1, 2), keepdim=True)
    return torch.where(maximum > 0, cam / maximum, 1.0)[:image_count], True
