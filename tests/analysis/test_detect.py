from functools import partial

import model_fixtures
import numpy as np
import pytest
import sealwatch
import torch
from helpers import run_command

import sparsegan
from sparsegan.analysis.detect import DETECTORS, detect, load_cover_stego_pairs, train_detector
from sparsegan.analysis.steganalysis import extract_features
from sparsegan.attacks import IFGSM
from sparsegan.data import Preprocess, open_source
from sparsegan.runs.run import Run
from sparsegan.utils.errors import DataError


@pytest.fixture(scope="module")
def dense_run(tmp_path_factory):
    """I-FGSM at eps 4 on 300 patches of the sample photos."""
    directory = tmp_path_factory.mktemp("dense")
    photos = [Preprocess((160, 160), channels=3)(x) for x in open_source("samples").items[:4]]
    patches = torch.stack(photos).unfold(2, 16, 9).unfold(3, 16, 9).movedim(1, -1).flatten(0, 2)
    order = torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))
    np.savez(directory / "data.npz", x=patches[order[:300]])
    model, out = model_fixtures.build_small_cnn(), directory / "run"
    sparsegan.evaluate(model, directory / "data.npz", IFGSM(eps=4), out=out, save_images=False)
    return Run(out)


@pytest.mark.parametrize("detector", ["cnn", "deep", "spam"])
def test_detector_finds_dense_noise_and_control_is_at_chance(dense_run, detector, monkeypatch):
    small_trainer = partial(sealwatch.ensemble_classifier.FldEnsembleTrainer, L=51, d_sub=40)
    monkeypatch.setattr(sealwatch.ensemble_classifier, "FldEnsembleTrainer", small_trainer)
    assert detect(dense_run, detector, limit=150, steps=150)["accuracy"] > 0.8
    low, high = detect(dense_run, detector, limit=100, steps=50, control=True)["interval"]
    assert low < 0.5 < high


def test_pairs_have_unique_cover_images(dense_run):
    pairs = load_cover_stego_pairs(dense_run, 5000, False, 0, None)
    assert len({pair[0].numpy().tobytes() for pair in pairs}) == len(pairs)
    assert all(0 < (pair[0].float() - pair[1]).abs().max() <= 4 for pair in pairs)


def test_detect_command_updates_the_report(dense_run):
    run_command("detect", dense_run.directory, "--detector", "CNN", "--steps", 20, "--limit", 100)
    assert "70 / 30" in (dense_run.directory / "report.html").read_text()
    assert dense_run.strongest_detection["detector"] in DETECTORS


def test_too_few_pairs_are_rejected(dense_run):
    with pytest.raises(DataError, match="100 pairs, got 12"):
        detect(dense_run, limit=12)


def test_training_stops_when_auc_plateaus(monkeypatch):
    monkeypatch.setattr("sparsegan.analysis.detect.FIRST_CYCLE_STEPS", 10)
    identical_pairs = [torch.stack([image, image]) for image in model_fixtures.make_images(40)]
    assert train_detector("cnn", identical_pairs, None, 0)[1] == 10 + 20
    assert train_detector("cnn", identical_pairs, 15, 0)[1] == 10


@pytest.mark.parametrize("name", ["srm", "srmq1"])
def test_features_equal_those_of_sealwatch(name):
    plane = model_fixtures.make_images(1, (1, 14, 20))[0, 0].numpy() // 20
    expected = sealwatch.tools.flatten(getattr(sealwatch, name).extract(plane))
    np.testing.assert_allclose(extract_features(plane, name), expected, atol=1e-6)
