"""Regression gates for the default attack, on the tuning half of a small synthetic zoo."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

from benchmarks.zoo import models, run
from benchmarks.zoo.preprocessing import PREPROCESSORS
from benchmarks.zoo.regret import compute_regret
from sparsegan import attacks as A

# The odd seeds are reported in the manual, so no constant may be adjusted to pass on them.
TUNING_SEEDS = range(2 * len(PREPROCESSORS))[run.HALVES["tune"]]
# Each baseline, and the smallest size that it searches.
BASELINES = [(A.GreedyFool(steps=60), 1), (A.SigmaZero(steps=100), 1), (A.SparseRS(budget=200), 3)]


@pytest.fixture(scope="module")
def dataset():
    """400 noisy, smooth 16 x 16 patterns of five classes."""
    generator = torch.Generator().manual_seed(0)
    prototypes = torch.rand(5, 3, 4, 4, generator=generator)
    labels = torch.arange(400) % 5
    mixed = prototypes[labels].lerp(torch.rand(400, 3, 4, 4, generator=generator), 0.5)
    noise = 0.05 * torch.randn(400, 3, 16, 16, generator=generator)
    images = F.interpolate(mixed, 16, mode="bicubic") + noise
    return (images.clamp(0, 1) * 255).round().byte(), labels


@pytest.mark.parametrize("seed", TUNING_SEEDS, ids=PREPROCESSORS)
@pytest.mark.filterwarnings("ignore::sparsegan.engine.problem.flags.InconclusiveAttackWarning")
def test_default_attack_fools_all_images_with_low_regret(seed, dataset):
    spec = replace(models.sample_spec(seed, 5), steps=60)
    *training_data, images, labels = models.split_dataset(spec, *dataset, 40)
    network = models.train_network(spec, *training_data)
    indices = (network(images / 255).argmax(1) == labels).nonzero()[:6, 0]
    images, labels = images[indices], labels[indices]
    result = A.GreedySwap()(network, images, labels)
    assert (network(result.images / 255).argmax(1) != labels).all()
    best = result.pixels.float()
    for attack, min_size in BASELINES:
        if (can_improve := best > min_size).any():
            baseline = attack(network, images[can_improve], labels[can_improve])
            counts = baseline.pixels.float().where(baseline.success, torch.inf)
            best[can_improve] = best[can_improve].minimum(counts)
    regret, outlier_fraction = compute_regret(result.pixels.float(), best)
    assert regret <= 1.12
    assert outlier_fraction == 0


def test_command_prints_models_by_descending_regret(dataset, monkeypatch, capsys):
    images, labels = (x[:100] for x in dataset)
    np.savez("data.npz", x=images.permute(0, 2, 3, 1), y=labels)
    command = "zoo --data data.npz --out . --jobs 1 --images 1 --models 2"
    monkeypatch.setattr("sys.argv", command.split())
    sample_spec = models.sample_spec
    monkeypatch.setattr(models, "sample_spec", lambda *args: replace(sample_spec(*args), steps=30))
    monkeypatch.setattr(run, "BASELINES", {"GreedyFool": A.GreedyFool(steps=60)})
    monkeypatch.setitem(run.EVALUATED_ATTACKS, "Audit", A.Audit(budget=200))
    run.main()
    output, table = capsys.readouterr().out, pd.read_csv("regret.csv")
    assert table["default regret"].is_monotonic_decreasing
    assert (table[["default fooled", "Audit fooled"]] == 1).all(axis=None)
    assert output.index(table["model"][0]) < output.index(table["model"][1])
