from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    MODEL_FIXTURES_PATH,
    make_attack_arguments,
    run_expecting_error,
    save_npz,
)
from model_fixtures import WrappedModel, build_small_cnn, make_images

import sparsegan
from sparsegan.attacks import GreedyFool
from sparsegan.utils.errors import ConfigError, ModelError, ModelSetupError


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("build_normalized_input_cnn", [], "--mean [0.485,0.456,0.406]"),
        (
            "build_small_cnn",
            ["--mean", "[0.485,0.456,0.406]", "--std", "[0.229,0.224,0.225]"],
            "remove --mean and --std",
        ),
        ("build_noisy_cnn", [], "dropout"),
        ("build_small_cnn", ["--channels", 1], "(1, 12, 12)"),
        ("build_small_cnn", ["--attack", "Nonexistent"], "Nonexistent"),
        ("build_small_cnn", ["--attack.eps", 0], "eps"),
        ("build_small_cnn", ["--attack.epsilon", 3], "epsilon"),
        ("build_small_cnn", ["--targets", "absent_column"], "--targets"),
        ("build_small_cnn", ["--trainer.precision", "bf16-true"], "--attack.precision"),
    ],
)
def test_invalid_configuration_fails_before_writing(capsys, model, options, message):
    arguments = make_attack_arguments(
        save_npz("images.npz", 100), "run", *options, model=f"{MODEL_FIXTURES_PATH}:{model}"
    )
    assert message in run_expecting_error(capsys, *arguments)
    assert not Path("run").exists()


def test_detect_incorrect_labels(capsys):
    arrays = dict(np.load(save_npz("images.npz", 100, shift=1)))
    evaluation = sparsegan.evaluate(build_small_cnn(), "images.npz", GreedyFool(), limit=9)
    assert evaluation.summary["clean_accuracy"] == 1
    np.savez("images.npz", x=arrays["x"][arrays["y"] < 4], y=arrays["y"][arrays["y"] < 4])
    assert "--label_offset -1" in run_expecting_error(
        capsys, *make_attack_arguments("images.npz", "run")
    )
    np.savez("images.npz", x=arrays["x"], y=np.arange(100) % 4)
    assert "near chance" in run_expecting_error(capsys, *make_attack_arguments("images.npz", "run"))


def test_detect_missing_normalization_with_small_limit(capsys):
    arguments = make_attack_arguments(
        save_npz("many.npz", 100),
        "run",
        "--skip",
        1,
        "--limit",
        3,
        model=f"{MODEL_FIXTURES_PATH}:build_normalized_input_cnn",
    )
    assert "--mean [0.485,0.456,0.406]" in run_expecting_error(capsys, *arguments)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build_small_cnn(channels=4), "1 or 3 channels"),
        (
            WrappedModel(build_small_cnn(), lambda z: z.sigmoid().mean(1)),
            "probability",
        ),
        (
            WrappedModel(build_small_cnn(), preprocess=lambda x: torch.tensor(x.numpy())),
            "no gradients",
        ),
    ],
)
def test_reject_models_with_spurious_robustness(model, message):
    with pytest.raises((ModelError, ModelSetupError), match=message):
        sparsegan.evaluate(model, make_images(12), sparsegan.attacks.GreedyFool())


class IntensityClassifier(torch.nn.Module):
    """Predicts the index of the equal-width bin that contains an image's mean intensity."""

    def __init__(self, class_count):
        super().__init__()
        self.centers = (torch.arange(class_count) + 0.5) / class_count

    def forward(self, images):
        return -40 * (images.mean((1, 2, 3))[:, None] - self.centers).abs()


def make_constant_images(labels, class_count):
    intensities = ((np.asarray(labels) + 0.5) / class_count * 255).astype(np.uint8)
    return np.broadcast_to(intensities[:, None, None, None], (len(intensities), 2, 2, 3))


@pytest.mark.parametrize(
    ("true_labels", "stored_labels", "message", "options"),
    [
        (range(1, 12), range(11), "--label_offset 1", {"label_offset": 1}),
        (range(11), range(1, 12), "--label_offset -1", {"label_offset": -1}),
        (range(12), sorted(range(12), key=str), "--classes sorted", {"classes": "sorted"}),
        (range(12), [1, 0, *range(2, 12)], "--classes a file", {"classes": "order.txt"}),
    ],
)
def test_suggested_label_option_restores_accuracy(true_labels, stored_labels, message, options):
    np.savez(
        "images.npz", x=make_constant_images(list(true_labels) * 20, 12), y=list(stored_labels) * 20
    )
    Path("order.txt").write_text("\n".join(map(str, stored_labels)))
    with pytest.raises(ConfigError, match=message):
        sparsegan.evaluate(IntensityClassifier(12), "images.npz", GreedyFool(), limit=3)
    evaluation = sparsegan.evaluate(
        IntensityClassifier(12), "images.npz", GreedyFool(), limit=3, **options
    )
    assert evaluation.summary["clean_accuracy"] == 1


def test_detect_incorrect_normalization_at_high_accuracy():
    labels = np.where(np.arange(200) % 8, 4, 1)  # class 4 stays correct without normalisation
    np.savez("images.npz", x=make_constant_images(labels, 5), y=labels)
    model = WrappedModel(IntensityClassifier(5), preprocess=lambda x: (x + 1) / 2)
    with pytest.raises(ConfigError, match=r"is 8\d%.*--mean \[0.5\] --std \[0.5\].*100%"):
        sparsegan.evaluate(model, "images.npz", limit=2)


def test_accept_low_accuracy_above_chance():
    labels = np.arange(400) % 4
    noisy_labels = np.where(
        np.random.default_rng(0).random(400) < 0.5, np.arange(400) // 4 % 4, labels
    )
    np.savez("images.npz", x=make_constant_images(labels, 4), y=noisy_labels)
    accuracy = sparsegan.evaluate(IntensityClassifier(4), "images.npz", GreedyFool()).summary[
        "clean_accuracy"
    ]
    assert accuracy == pytest.approx((labels == noisy_labels).mean())


FAULTY_MODEL_SOURCE = """from model_fixtures import WrappedModel, build_small_cnn
def build_key_error_model():
    return WrappedModel(build_small_cnn(), postprocess=lambda z: {}["logit"])
def build_in_place_model():
    return WrappedModel(build_small_cnn(), preprocess=lambda x: x.exp().log_())
"""


def test_model_exception_reports_source_line(data, capsys):
    Path("bugs.py").write_text(FAULTY_MODEL_SOURCE)
    arguments = make_attack_arguments(data, "run", model="bugs.py:build_key_error_model")
    assert "KeyError: 'logit', at bugs.py:3" in run_expecting_error(capsys, *arguments)
    model = "bugs.py:build_in_place_model"
    arguments = make_attack_arguments(data, "run", "--attack", "ATOA", model=model)
    assert "modified by an inplace operation" in run_expecting_error(capsys, *arguments)
