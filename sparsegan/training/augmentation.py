"""Random crops, translations and horizontal flips, sampled independently for each image."""

import torch
from torch import Tensor


def _gather_pixels(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Index each image with its own `rows`, `(N, H)`, and `columns`, `(N, W)`."""
    batch_indices = torch.arange(len(images), device=images.device).view(-1, 1, 1)
    return images[batch_indices, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


def crop_randomly(images: Tensor, size: int, rng: torch.Generator) -> Tensor:
    """Return crops of at most `size` x `size` pixels."""
    if max(images.shape[2:]) <= size:
        return images

    def sample_indices(length: int) -> Tensor:
        crop_length, shape = min(size, length), (len(images), 1)
        starts = torch.randint(length - crop_length + 1, shape, generator=rng, device=images.device)
        return starts + torch.arange(crop_length, device=images.device)

    return _gather_pixels(images, *map(sample_indices, images.shape[2:]))


def shift_and_flip(images: Tensor, shift: int, flip: bool, generator: torch.Generator) -> Tensor:
    """Translate by up to `shift` pixels on each axis. With `flip`, flip with probability 0.5."""
    count, _, height, width = images.shape
    device = images.device
    offsets = torch.randint(-shift, shift + 1, (2, count, 1), generator=generator, device=device)
    rows = (torch.arange(height, device=device) + offsets[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=device) + offsets[1]).clamp(0, width - 1)
    is_flipped = torch.rand(count, 1, generator=generator, device=device) < (0.5 if flip else 0)
    return _gather_pixels(images, rows, torch.where(is_flipped, columns.flip(1), columns))
