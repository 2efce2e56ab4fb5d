import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sparsegan.training import loader_defaults


@pytest.mark.parametrize(
    ("side", "image_count", "bytes_per_image", "expected"),
    [
        (32, 50_000, 2**20, 1024),
        (32, 2_000, 2**20, 128),
        (32, 100, 2**20, 64),
        (224, 50_000, 2**27, 64),
        (224, 50_000, 2**30, 8),
        (4096, 50_000, 2**40, 1),
    ],
)
def test_cuda_batch_size_fits_data_and_memory(side, image_count, bytes_per_image, expected):
    assert (
        loader_defaults.choose_cuda_batch_size(side**2, image_count, bytes_per_image, 2**34)
        == expected
    )


def test_activation_bytes_exclude_the_weights():
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 1000), nn.ReLU(), nn.Linear(1000, 2))
    actual = loader_defaults.measure_activation_bytes(model, torch.zeros(3, 2, 2).byte())
    assert actual == pytest.approx(4 * (12 + 1000), abs=40)


@pytest.mark.parametrize(
    ("device", "rank_count", "free_bytes", "expected"),
    [("cpu", 1, 2**40, 0), ("cuda", 1, 2**40, 12), ("cuda", 4, 2**40, 3), ("cuda", 1, 2**26, 2)],
)
def test_worker_count_fits_cores_and_shared_memory(
    device, rank_count, free_bytes, expected, monkeypatch, tmp_path
):
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(loader_defaults, "_SHARED_MEMORY_DIRECTORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    assert loader_defaults.choose_worker_count(torch.device(device), rank_count, 10**7) == expected
