"""Apply --limit, --skip and --shuffle."""

import logging
from itertools import pairwise

import numpy as np

from sparsegan.config import Selection
from sparsegan.data.names import parse_integer
from sparsegan.data.source import Source
from sparsegan.utils.errors import ConfigError

log = logging.getLogger("sparsegan")


def select_indices(source: Source, selection: Selection, *, verbose: bool = True) -> list[int]:
    """Return the sorted indices of the selected images. A larger `limit` selects a superset.

    Args:
        source: The data.
        selection: Its `limit`, `skip`, `shuffle` and `seed` are used.
        verbose: Log a message if the data is sorted by class, and so is sampled by class.
    """
    count, limit, skip = len(source.ids), selection.limit, selection.skip
    if limit is not None and limit < 1:
        raise ConfigError(f"limit must be at least 1, got {limit}.")
    if not 0 <= skip < count:
        raise ConfigError(f"skip must be in [0, {count}) for {count} images, got {skip}.")
    if not 0 <= selection.seed < 2**32:
        raise ConfigError(f"seed must be in [0, 2^32), got {selection.seed}.")
    indices, generator = np.arange(skip, count), np.random.default_rng(selection.seed)
    if selection.shuffle:
        indices = generator.permutation(indices)
    elif selection.shuffle is None and len(indices[:limit]) < count:
        sampled_indices, labels = source.sample_labels()
        if _is_sorted_by_class(labels):
            if verbose:
                log.info("The data is sorted by class. Using a stratified sample.")
            # An image whose label was not sampled is assigned the preceding sampled label.
            preceding = (np.searchsorted(sampled_indices, np.arange(count), "right") - 1).clip(0)
            class_indices = {label: index for index, label in enumerate(dict.fromkeys(labels))}
            classes = np.array([class_indices[label] for label in labels])[preceding]
            indices = _shuffle_stratified(classes, generator)[skip:]
    return sorted(indices[:limit].tolist())


def _is_sorted_by_class(labels: list[str]) -> bool:
    """Return whether the labels ascend, or change at most half as often as shuffled ones would."""
    counts = np.unique(labels, return_counts=True)[1]
    if len(counts) < 2:
        return False
    integers = [parse_integer(label) or 0 for label in dict.fromkeys(labels)]
    change_count = sum(a != b for a, b in pairwise(labels))
    is_ascending = labels == sorted(labels) or integers == sorted(set(integers))
    expected_count = len(labels) - (counts**2).sum() / len(labels)
    return bool(change_count <= expected_count / 2 or (is_ascending and change_count < len(counts)))


def _shuffle_stratified(classes: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return a random permutation in which every prefix has the overall class proportions."""
    sizes = np.bincount(classes)
    order = np.lexsort((generator.random(len(classes)), classes))
    sorted_classes = classes[order]
    ranks = np.arange(len(classes)) - (sizes.cumsum() - sizes)[sorted_classes]
    quantiles = (ranks + generator.random(len(sizes))[sorted_classes]) / sizes[sorted_classes]
    return order[np.argsort(quantiles, kind="stable")]
