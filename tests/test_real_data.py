"""Real images and pretrained classifiers. Needs --real-data."""

import importlib

import numpy as np
import pytest
import torch
from helpers import read_records, read_summary, run_attack, run_command

from sparsegan import attacks as A
from sparsegan.distortion import health, load_distortion
from sparsegan.models import load_model

pytestmark = pytest.mark.real_data


@pytest.fixture
def referee(real_data_directory):
    return importlib.import_module("referee")


@pytest.mark.parametrize(
    ("workload", "attack", "success", "pixels"),
    [
        ("cifar", A.GreedyFool(), 1, 7.17 * 1.05),
        ("cifar@10", A.GreedyFool(eps=10), 1, 33.6),
        ("cifar", A.GreedySwap(budget=200), 1, 3.7),  # the mean varies by about 0.1 across CPUs
        ("cifar", A.OnePixelScan(), 0.28, 1),
        ("three-classes", A.GreedySwap(budget=200), 1, 31),
        ("mnist-stretched", A.GreedySwap(budget=200), 1, 7.5),
        ("pooled-jpeg", A.GreedySwap(budget=200), 1, 3.4),
    ],
    ids=["fool", "fool@10", "swap", "scan", "trim", "stretched", "jpeg"],
)
def test_strength_by_an_independent_scorer(referee, workload, attack, success, pixels):
    score = referee.score(referee.load(workload), lambda *args: attack(*args).images)
    assert score.success() >= success
    assert score.mean <= pixels
    assert score.passes <= (attack.budget or 150)


def test_shipped_weights_meet_their_quality_thresholds(real_data_directory, referee):
    cifar, labels = referee.arrays(real_data_directory / "data/cifar10_test.npz", 4000)
    for name, images in (
        ("cifar10", cifar[:200]),
        ("natural", referee.photos(real_data_directory / "data/photos", 299, 6)[0]),
    ):
        metrics = health(load_distortion(name)(images), images)
        assert metrics["spread"] >= 0.05
        assert metrics["texture_correlation"] <= -0.6
    model = load_model("cifar10-nin").eval().requires_grad_(False)
    assert (
        torch.cat([model(chunk) for chunk in cifar.split(50)]).argmax(1) == labels
    ).float().mean() >= 0.85


def test_mnist_run_succeeds_and_verifies(real_data_directory):
    run_directory = run_attack(
        real_data_directory / "data/mnist_test.npz",
        "run",
        "--limit",
        30,
        model=f"{real_data_directory}/victims.py:lenet",
    )
    assert read_summary(run_directory)["success_rate"] == 1
    assert np.array_equal(
        read_records(run_directory)["pixels"], read_records(run_directory)["values"], equal_nan=True
    )
    run_command("verify", run_directory)


def test_imagenet_directories_of_mixed_jpegs(real_data_directory):
    model = "timm:resnet18.a1_in1k"
    run_directory = run_attack(
        real_data_directory / "data/jpegs", "run", "--attack.budget", 6, model=model
    )
    assert read_summary(run_directory)["clean_accuracy"] >= 0.6
    assert read_summary(run_directory)["fooled"] > 0
    run_command("verify", run_directory)
