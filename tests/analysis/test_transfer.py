import re
from pathlib import Path

import model_fixtures
import numpy as np
import pytest
import torch
from helpers import (
    MODEL_FIXTURES_PATH,
    SMALL_CNN_SPEC,
    read_records,
    run_attack,
    run_command,
    run_expecting_error,
    save_npz,
)

from sparsegan.analysis.transfer import transfer
from sparsegan.data import Preprocess
from sparsegan.runs.run import Run
from sparsegan.utils.errors import ConfigError, ModelSetupError


def test_fooling_rate_is_over_images_that_the_target_classifies_correctly():
    directory = run_attack(save_npz("data.npz", 40))
    target_spec = f"{MODEL_FIXTURES_PATH}:build_perturbed_cnn"
    run_command("transfer", directory, "--model", SMALL_CNN_SPEC, target_spec)
    results = {x["model"]: x for x in Run(directory).read_analysis_results("transfer")}
    images, labels = model_fixtures.make_labelled_images(model_fixtures.build_small_cnn(), 40)
    adversarial = torch.stack(
        [Preprocess()(directory / x) for x in read_records(directory)["file"]]
    )
    model = model_fixtures.build_perturbed_cnn()
    is_correct, is_robust = (model(x / 255).argmax(1) == labels for x in (images, adversarial))
    assert results[SMALL_CNN_SPEC]["fooling_rate"] == 1
    assert results[target_spec]["correct"] == is_correct.sum()
    assert results[target_spec]["fooled"] == (is_correct & ~is_robust).sum()
    assert "model_fixtures.py:build_perturbed_cnn" in (directory / "report.html").read_text()


def test_same_spec_inherits_preprocessing_and_other_specs_are_checked():
    spec = f"{MODEL_FIXTURES_PATH}:build_normalized_input_cnn"
    normalization = "--mean [0.485,0.456,0.406] --std [0.229,0.224,0.225]"
    options = "--limit", 4, *normalization.split()
    run = Run(run_attack(save_npz("data.npz", 100), "run", *options, model=spec))
    torch.save(model_fixtures.build_normalized_input_cnn().state_dict(), "copy.pt")
    run_command("transfer", run.directory, "--model", spec, "--weights", "copy.pt")
    (result,) = run.read_analysis_results("transfer")
    assert (result["correct"], result["fooling_rate"]) == (4, 1)
    with pytest.raises(ModelSetupError, match=re.escape(normalization)):
        transfer(run, "model_fixtures:build_normalized_input_cnn")
    with pytest.raises(ModelSetupError, match="deterministic"):
        transfer(run, f"{MODEL_FIXTURES_PATH}:build_noisy_cnn")


def test_fooling_rate_through_transforms(capsys):
    """The model reads only the last pixel, which each transform preserves, clamps or shifts."""
    images = torch.full((4, 1, 12, 12), 100, dtype=torch.uint8)
    images[:, 0, 0, 0] = torch.tensor([0, 0, 0, 255])
    np.savez("data.npz", x=images[:, 0].numpy(), y=np.zeros(4, int))
    Path("filters.py").write_text(
        "def clamp(x): return x.clamp(max=0.4).where(x[..., :1, :1] < 0.5, x)\n"
        "def shift(x): return x + 0.3\n"
        "def scale(x): return x * 255\n"
        "def subsample(x): return x[..., ::2]\n"
    )
    run = Run(run_attack("data.npz", model=f"{MODEL_FIXTURES_PATH}:LastPixelModel"))
    expected_counts = {
        "jpeg:100": (4, 4),
        "resize:1": (4, 4),
        "resize:0.2": (0, 4),
        "filters.py:clamp": (1, 4),
        "filters.py:shift": (0, 0),
    }
    run_command("transfer", run.directory, "--through", *expected_counts)
    results = run.read_analysis_results("transfer")
    assert {x["through"]: (x["fooled"], x["correct"]) for x in results} == expected_counts
    assert "filters.py:clamp" in (run.directory / "report.html").read_text()
    expected_errors = {
        "jpeg:0.9": "1 to 100",
        "resize:112": "(0, 4]",
        "blur": "file.py:function",
        "filters.py:scale": "[0, 1]",
        "filters.py:subsample": "(4, 1, 12, 6)",
    }
    for spec, expected in expected_errors.items():
        with pytest.raises(ConfigError, match=re.escape(expected)):
            transfer(run, through=[spec])
    assert "--through" in run_expecting_error(capsys, "transfer", run.directory)
