from types import SimpleNamespace

import model_fixtures
import pytest
import torch
from helpers import save_npz

from sparsegan.attacks import GreedySwap
from sparsegan.config import AttackSettings
from sparsegan.evaluation.task_loading import load_task
from sparsegan.jobs import batch_size


@pytest.mark.parametrize(
    ("seconds_per_image", "world_size", "expected"),
    [(1e-6, 1, 64), (1e-6, 2, 32), (0.05, 1, 8), (0.05, 3, 8), (0.25, 1, 2), (10, 1, 1)],
)
def test_batch_size_fits_time_limit(seconds_per_image, world_size, expected, monkeypatch):
    """At 100 passes per image, a batch may last 60 seconds of the fake clock."""
    model = model_fixtures.CountingModel(model_fixtures.build_small_cnn())
    clock = SimpleNamespace(perf_counter=lambda: model.forwards * seconds_per_image)
    monkeypatch.setattr(batch_size, "time", clock)
    settings = AttackSettings(data=save_npz("data.npz", 64))
    task = load_task(settings, torch.device("cpu"), model)
    assert batch_size.choose_batch_size(task, GreedySwap(budget=100), world_size) == expected


def test_batch_size_fits_memory_limit(monkeypatch):
    model = model_fixtures.CountingModel(model_fixtures.build_small_cnn())
    clock = SimpleNamespace(perf_counter=lambda: model.forwards * 1e-6)
    monkeypatch.setattr(batch_size, "time", clock)
    bytes_per_image = batch_size._STATE_BYTES_PER_PIXEL * 12 * 12
    monkeypatch.setattr(batch_size, "_HOST_STATE_BYTES", 5 * bytes_per_image)
    task = load_task(AttackSettings(data=save_npz("data.npz", 64)), torch.device("cpu"), model)
    assert batch_size.choose_batch_size(task, GreedySwap(budget=100), 1) == 4
