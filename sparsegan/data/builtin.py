"""Datasets that are selected by name instead of by path."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from filelock import FileLock

from sparsegan.data.source import Source, convert_to_strings, make_index_ids
from sparsegan.data.splits import select_split
from sparsegan.utils.errors import reraise_as_user_error

BUILTIN_DATASETS = ("samples", "cifar10", "cifar100", "mnist")
# Photographs in scikit-image's wheel.
_SAMPLE_FILES = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png",
                 "camera.png", "coins.png", "brick.png")  # fmt: skip


def read_builtin_dataset(name: str, split: str | None, purpose: str) -> Source:
    if name == "samples":
        package = find_spec("skimage")
        assert package and package.origin
        directory = Path(package.origin).parent / "data"
        return Source(list(_SAMPLE_FILES), [directory / file for file in _SAMPLE_FILES])

    from torchvision import datasets

    split = select_split(["train", "test"], split or purpose, purpose, name)
    cache = Path(os.environ.get("SPARSEGAN_CACHE", "~/.cache/sparsegan")).expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    hint = f"Copy torchvision's files to {cache}, or pass a .npz or .parquet copy as --data."
    with FileLock(cache / f"{name}.lock"), reraise_as_user_error(f"Cannot download {name}", hint):
        dataset = getattr(datasets, name.upper())(cache, train=split == "train", download=True)
    images = np.asarray(dataset.data)
    items = list(images if images.ndim == 4 else images[..., None])
    columns = {"label": convert_to_strings(dataset.targets)}
    source = Source(make_index_ids(len(items)), items, columns, dataset.classes)
    source.record_split(split, ["train", "test"])
    return source
