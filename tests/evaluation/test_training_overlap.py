from pathlib import Path

import numpy as np
import pytest
from model_fixtures import build_small_cnn, make_images

from sparsegan.config import Selection
from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.data.images import to_pil_image
from sparsegan.evaluation import training_overlap
from sparsegan.evaluation.training_overlap import exclude_training_images, find_weights_file
from sparsegan.utils.errors import DataError
from sparsegan.utils.weights import save_weights

IMAGES = make_images(6)


def open_images(spec, **preprocessing):
    source = open_source(spec)
    count = len(source.ids)
    return ImageSet(source, range(count), Preprocess(**preprocessing), list(range(count)))


@pytest.fixture
def weights_path():
    """Weights that were trained on the first four of `IMAGES`."""
    np.savez("training.npz", x=IMAGES[:4].numpy())
    checksums = training_overlap.compute_image_checksums(open_images("training.npz"))
    metadata = {training_overlap.CHECKSUMS_KEY: training_overlap.encode_checksums(checksums)}
    save_weights(
        Path("run/weights.safetensors"),
        build_small_cnn(),
        {"kind": "weights", **metadata},
    )
    return find_weights_file("mine.py:build", "run")


def test_training_images_are_excluded_in_another_format_and_size(weights_path):
    Path("photos").mkdir()
    for index, image in enumerate(IMAGES):
        to_pil_image(image).save(f"photos/{index}.png")
    Path("photos/6.png").write_text("truncated")
    images = exclude_training_images(weights_path, open_images("photos", size=(8, 8)))
    assert list(images.positions) == images.labels == [4, 5, 6]
    assert "4 of 7 images are excluded" in images.source.warnings[-1]


@pytest.mark.parametrize(("limit", "expected"), [(1, [4]), (2, [4, 5]), (5, [4, 5])])
def test_limit_counts_the_remaining_images(weights_path, limit, expected):
    np.savez("all.npz", x=IMAGES.numpy())
    images = ImageSet(open_source("all.npz"), range(limit), Preprocess())
    assert (
        exclude_training_images(weights_path, images, Selection(limit=limit)).positions == expected
    )


def test_only_training_images_raise_data_error(weights_path):
    with pytest.raises(DataError, match="was trained on all 4 selected images"):
        exclude_training_images(weights_path, open_images("training.npz"))


@pytest.mark.parametrize(
    "model", ["cifar10-nin", "timm:resnet18", "mine.py:build", build_small_cnn()]
)
def test_model_without_checksums_keeps_all_images(weights_path, model):
    images = open_images("training.npz")
    assert exclude_training_images(find_weights_file(model, None), images) is images
