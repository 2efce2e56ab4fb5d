"""Settings that select and read a dataset."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class DataSpec:
    """The dataset to load.

    Args:
        data: A directory, a label file, .npz, .npy, .parquet, samples, cifar10, cifar100 or mnist.
    """

    data: str = "samples"


@dataclass(kw_only=True)
class Layout:
    """Options for data whose layout is ambiguous.

    Args:
        root: The base directory of the paths in a label file.
        split: Such as train, val, test or all.
        image_column: The column or array with the images.
        label_column: The column with the labels; A,B,C if one-hot; or none.
        bits: The significant bits of 16-bit images, such as 12.
    """

    root: str | None = None
    split: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    bits: int | None = None


@dataclass(kw_only=True)
class Selection(Layout, DataSpec):
    """The subset of images to use.

    Args:
        limit: Maximum image count: the first images, or a stratified sample of sorted data.
        skip: Exclude the images that this --limit selects.
        shuffle: true samples at random; false takes the first images.
        seed: Seeds all random choices.
    """

    limit: int | None = None
    skip: int = 0
    shuffle: bool | None = None
    seed: int = 0
