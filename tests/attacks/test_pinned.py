"""The attacks reproduce their released seeded results bit for bit."""

import pytest
import torch

from sparsegan import attacks as A

IMAGES = (torch.arange(6 * 108) ** 2 % 251).view(6, 3, 6, 6).byte()


def compute_integer_logits(images):
    """A linear model with integer weights, whose result is the same on every processor."""
    weights = (torch.arange(3 * 108) ** 2 % 97 - 48).view(3, 108).double()
    return ((images.double() * 255).flatten(1) @ weights.T / 1024).float()


@pytest.mark.parametrize(
    ("attack", "pixels", "passes", "checksum"),
    [
        (A.GreedySwap(budget=200), [1, 1, 1, 1, 3, 2], 423, 4158974),
        (A.GreedySwap(budget=200, eps=40), [1, 1, 3, 1, 15, 6], 617, 4138076),
        (A.GreedySwap(budget=200, unit="values"), [1, 1, 2, 1, 6, 2], 617, 4203986),
        (A.GreedyFool(reduce=False), [1, 1, 1, 1, 4, 3], 46, 4177835),
        (A.ATOA(budget=100), [1, 1, 1, 1, 0, 0], 286, 4078533),
        (A.OnePixelScan(budget=100), [1, 1, 1, 1, 0, 0], 278, 4122393),
        (A.OnePixel(pixels=3, budget=200, population=20), [3, 2, 3, 2, 0, 0], 518, 4166231),
        (A.SparseRS(budget=100), [3, 3, 3, 3, 0, 3], 147, 4152183),
        (A.JSMA(), [1, 1, 2, 1, 6, 3], 92, 4273741),
        (A.SparseFool(), [1, 3, 7, 1, 23, 10], 66, 4152061),
        (A.PGD0(pixels=3), [3, 3, 3, 3, 0, 3], 246, 4078522),
        (A.SigmaPGD0(reach=2), [36, 35, 36, 36, 36, 36], 46, 3344017),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, A.Attack) else "",
)
def test_seeded_results(attack, pixels, passes, checksum):
    result = attack(compute_integer_logits, IMAGES, compute_integer_logits(IMAGES / 255).argmax(1))
    assert result.pixels.tolist() == pixels
    assert (result.forwards + result.backwards).sum() == passes
    assert (result.images.long() * torch.arange(108).view(3, 6, 6)).sum() == checksum
