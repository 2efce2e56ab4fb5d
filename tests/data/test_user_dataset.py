"""Reading a user's Dataset."""

import numpy as np
import pytest
import torch
from data_fixtures import make_noise, save_image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from sparsegan.config import Layout
from sparsegan.data.user_dataset import Normalization, read_dataset
from sparsegan.utils.errors import DataError

IMAGES = make_noise(2, 5, 6, 3)
FLOATS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
NORMALIZATION = Normalization([0.5, 0.25, 0.75], [0.25, 0.5, 0.125])


@pytest.mark.parametrize(
    ("dataset", "layout"),
    [
        (TensorDataset(FLOATS, torch.tensor([1, 0])), Layout()),
        (TensorDataset(FLOATS, torch.tensor([[0.0, 1], [1, 0]])), Layout()),
        ([("a", IMAGES[0], np.array([1])), ("b", IMAGES[1], np.array([0]))], Layout()),
        ([{"pixel_values": x, "labels": 1 - index} for index, x in enumerate(FLOATS)], Layout()),
        (
            [{"scan": x, "dx": 1 - index} for index, x in enumerate(IMAGES)],
            Layout(image_column="scan", label_column="dx"),
        ),
    ],
)
def test_read_item_formats(dataset, layout):
    source, normalization = read_dataset(dataset, layout)
    assert np.array_equal([source.items[0], source.items[1]], IMAGES)
    assert ([source.columns["label"][index] for index in (0, 1)], normalization) == (
        ["1", "0"],
        None,
    )


def test_reject_multi_label_items():
    source, _ = read_dataset(TensorDataset(FLOATS, torch.ones(2, 3)))
    with pytest.raises(DataError, match="multi-label"):
        source.sample_labels()


@pytest.mark.parametrize(
    "transform",
    [
        transforms.Compose([transforms.ToTensor(), transforms.Normalize(*NORMALIZATION)]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*NORMALIZATION)]),
    ],
)
def test_invert_normalization_in_transforms(transform):
    save_image("d/a/1.png", (128, 70, 200))  # which stays within [0, 1] when normalized
    source, normalization = read_dataset(Subset(ImageFolder("d", transform), [0]))
    assert (source.items[0][0, 0].tolist(), normalization) == ([128, 70, 200], NORMALIZATION)
    assert source.class_names == ["a"]


def test_require_declared_normalization():
    dataset = TensorDataset(transforms.Normalize(*NORMALIZATION)(FLOATS))
    with pytest.raises(DataError, match="mean= and std="):
        read_dataset(dataset)
    with pytest.raises(DataError, match=r"mean=\[0.5\], std=\[0.5\]"):
        read_dataset(dataset, declared=Normalization([0.5], [0.5]))
    source, normalization = read_dataset(dataset, declared=NORMALIZATION)
    assert np.array_equal(source.items[1], IMAGES[1])
    assert normalization == NORMALIZATION


def test_reject_random_transforms():
    torch.manual_seed(0)
    save_image("d/a/1.png")
    with pytest.raises(DataError, match="random"):
        read_dataset(ImageFolder("d", transforms.ColorJitter(0.5)))
