"""Images and models for the GPU benchmark and tests. Nothing is downloaded."""

import torch
import torchvision
from torch import Tensor, nn

from sparsegan.config import Selection
from sparsegan.data import ImageSet, Preprocess, open_source, select_indices

_MIN_PHOTO_SIDE = 192


def create_crops(side: int, count: int) -> Tensor:
    """Return `count` distinct uint8 crops of the sample photos, shape (count, 3, side, side)."""
    photo_side, source = max(2 * side, _MIN_PHOTO_SIDE), open_source("samples", Selection(), "test")
    preprocess = Preprocess((photo_side, photo_side), channels=3)
    photo_set = ImageSet(source, select_indices(source, Selection()), preprocess)
    photos = [photo_set[index][1] for index in range(len(photo_set))]
    offset_count, generator = photo_side - side, torch.Generator().manual_seed(0)
    crops = []
    for code in torch.randperm(len(photos) * offset_count**2, generator=generator)[:count].tolist():
        top, left = divmod(code // len(photos), offset_count)
        crops.append(photos[code % len(photos)][:, top : top + side, left : left + side])
    return torch.stack(crops)


def build_random_resnet50(side: int = 224) -> nn.Module:
    """Return a seeded ResNet-50 that responds to perturbations like a trained one.

    Its residual branches are weak, or rounding would decide its predictions. Batch norm has the
    statistics of crops of `side` pixels, or the input would barely affect the logits.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = torchvision.models.resnet50()
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(parameter, 0.1)
    torch.optim.swa_utils.update_bn([create_crops(side, 16) / 255], model)
    return model.eval()
