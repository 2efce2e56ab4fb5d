import numpy as np
import pytest
import torch
from helpers import create_silent_trainer
from torch import nn

from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.data.crops import CropBatches
from sparsegan.training import AdversarialTraining


def test_balanced_epoch_has_each_class_equally_often():
    labels = [0] * 50 + [2] * 8 + [3] * 2
    np.savez("d.npz", x=np.arange(60, dtype=np.uint8).repeat(64).reshape(60, 8, 8))
    images = ImageSet(open_source("d.npz"), range(60), Preprocess(), labels)
    batch, batch_labels = CropBatches(images, None, 60, 0, balance_classes=True)[0]
    indices = batch[:, 0, 0, 0].tolist()
    assert batch_labels.tolist() == [labels[index] for index in indices]
    assert batch_labels.bincount().tolist() == [20, 0, 20, 20]
    assert len(set(indices)) == 20 + 8 + 2


def train_threshold_model(minority_fraction, reference_recalls=None, **options):
    """Train on two classes with overlapping intensity distributions, and return the recalls."""
    generator = torch.Generator().manual_seed(0)
    labels = (torch.arange(400) < 400 * minority_fraction).long()
    intensities = 110 + 36 * labels + 24 * torch.randn(400, generator=generator)
    images = intensities.clamp(0, 255).byte().view(-1, 1, 1, 1).expand(-1, 1, 2, 2)
    model = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(1, 1))
    model[2].weight.requires_grad_(False).fill_(16)
    model[2].bias.data.fill_(-8)
    module = AdversarialTraining(model, 1, lr=0.01, tradeoff=0, fast=False, **options)
    module.reference_recalls = reference_recalls
    create_silent_trainer(max_steps=80).fit(module, iter([(images, labels)] * 80))
    is_correct = module(images).argmax(1) == labels
    return [is_correct[labels == label].float().mean().item() for label in (0, 1)]


def test_class_weights_preserve_minority_recall():
    assert train_threshold_model(0.1, balance_classes=False)[1] < 0.4
    assert train_threshold_model(0.1)[1] > 0.65


def test_logit_offsets_preserve_reference_recalls():
    recalls = train_threshold_model(0.5, torch.tensor([0.93, 0.5]), balance_classes=False)
    assert recalls == pytest.approx([0.93, 0.5], abs=0.08)
