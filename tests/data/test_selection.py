"""Selecting images with --limit, --skip and --shuffle."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from sparsegan.config import Selection
from sparsegan.data import Source, select_indices
from sparsegan.data.user_dataset import read_dataset


def make_source(labels):
    return Source([""] * len(labels), [], {"label": [str(label) for label in labels]})


@given(st.integers(1, 30), st.integers(0, 99), st.sampled_from([True, None]))
def test_larger_limit_selects_superset(limit, seed, shuffle):
    source = make_source(np.arange(40) // 7)
    small_subset, large_subset = (
        select_indices(source, Selection(limit=count, skip=5, shuffle=shuffle, seed=seed))
        for count in (limit, limit + 3)
    )
    assert len(set(small_subset)) == limit
    assert set(small_subset) < set(large_subset)


@given(st.lists(st.integers(4, 30), min_size=2, max_size=6), st.integers(1, 8), st.integers(0, 99))
def test_stratify_sorted_data(sizes, limit, seed):
    labels = np.repeat(np.arange(len(sizes))[::-1], sizes)
    indices = select_indices(make_source(labels), Selection(limit=limit, seed=seed))
    counts = Counter(labels[indices])
    for label, size in Counter(labels).items():
        assert abs(counts[label] - limit * size / len(labels)) < 2
    if limit < len(labels):
        remaining_indices = select_indices(make_source(labels), Selection(skip=limit, seed=seed))
        assert sorted(indices + remaining_indices) == list(range(len(labels)))


@pytest.mark.parametrize(
    "labels",
    [np.arange(60) // 20, np.arange(60) // 10 % 3, [*[0] * 19, 2, *[1] * 20, *[2] * 19, 0]],
    ids=["sorted", "sorted twice", "nearly sorted"],
)
def test_sample_all_sorted_classes(labels):
    subsets = [
        select_indices(make_source(labels), Selection(limit=6, seed=seed)) for seed in (0, 0, 1)
    ]
    assert Counter(labels[index] for index in subsets[0]) == {0: 2, 1: 2, 2: 2}
    assert subsets[0] == subsets[1] != subsets[2]
    assert select_indices(make_source(labels), Selection(limit=6, shuffle=False)) == list(range(6))


@pytest.mark.parametrize(
    "labels", [np.arange(60) % 3, np.random.default_rng(0).integers(0, 1000, 60), [7] * 60]
)
def test_select_first_images_of_shuffled_data(labels):
    assert select_indices(make_source(labels), Selection(limit=4, skip=1)) == [1, 2, 3, 4]


def test_sample_labels_of_large_dataset():
    class CountingDataset(TensorDataset):
        read_count = 0

        def __getitem__(self, index):
            self.read_count += 1
            return super().__getitem__(index)

    dataset = CountingDataset(torch.zeros(4000, 1, 2, 2), torch.arange(4000) // 1000)
    indices = select_indices(read_dataset(dataset)[0], Selection(limit=8))
    assert {index // 1000 for index in indices} == {0, 1, 2, 3}
    assert dataset.read_count < 400
