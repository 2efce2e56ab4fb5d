"""Runs in which each image has a known minimum perturbation size."""

import torch
from torch import nn

import sparsegan
from sparsegan.attacks import Attack
from sparsegan.runs.run import Run


class KnownSizeModel(nn.Module):
    """An image's top row encodes its index. It is fooled once the other rows sum to its size."""

    def __init__(self, min_sizes, labels=None):
        super().__init__()
        self.register_buffer("min_sizes", torch.tensor(min_sizes))
        self.register_buffer("labels", torch.tensor(labels or [0] * len(min_sizes)))

    def forward(self, images):
        indices = (255 * images[:, 0, 0].median(1).values).round().long()
        indices = indices.clamp(max=len(self.min_sizes) - 1)
        margin = self.min_sizes[indices] - 0.5 - images[:, 0, 1:].sum((1, 2))
        return margin[:, None] * (2 * nn.functional.one_hot(self.labels[indices], 2) - 1)


class ExactAttack(Attack):
    """Finds the minimum sizes of `KnownSizeModel`, by setting one pixel after another to 255."""

    white_box = False

    def search(self, problem):
        images = problem.clean.clone()
        for pixel in range(12, 144):
            images[..., pixel] = 255
            if len(indices := problem.get_active_indices(within=pixel - 11)):
                problem.evaluate(indices, images[indices])


def make_indexed_images(count):
    images = torch.zeros(count, 1, 12, 12, dtype=torch.uint8)
    images[:, 0, 0] = torch.arange(count)[:, None]
    return images


def create_run(min_sizes, out, attack=None, labels=None, **options):
    """Return a finished run. An entry of 0 in `min_sizes` is a misclassified image."""
    model = KnownSizeModel(min_sizes, labels)
    dataset = torch.utils.data.TensorDataset(make_indexed_images(len(min_sizes)), model.labels)
    attack = attack or ExactAttack()
    sparsegan.evaluate(model, dataset, attack, out=out, check_accuracy=False, **options)
    return Run(out)


def build_weak_model():
    return KnownSizeModel([1, 1, 2, 4])


def build_strong_model():
    return KnownSizeModel([0, 2, 4, 4])
