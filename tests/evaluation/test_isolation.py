"""Exceptions of the model, the attack and the engine during a run."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import (
    DISABLE_WANDB,
    SMALL_CNN_SPEC,
    make_attack_arguments,
    read_records,
    run_attack,
    run_command,
    run_expecting_error,
    start_command,
    wait_for_exit,
)

from sparsegan.engine.problem.verification import Verifier

MODEL_SOURCE = """
from model_fixtures import WrappedModel, build_small_cnn, make_images
def build_raising_model(should_raise):
    def validate(images):
        if should_raise(images):
            raise ValueError("no face found")
        return images
    return WrappedModel(build_small_cnn(), preprocess=validate)
IMAGE = make_images(12)[5] / 255
def fail_on_clean_image():
    return build_raising_model(lambda images: (images == IMAGE).flatten(1).all(1).any())
def fail_on_perturbed_image():
    def is_perturbed(images):
        counts = (images != IMAGE).flatten(1).sum(1)
        return ((0 < counts) & (counts < 300)).any()
    return build_raising_model(is_perturbed)
def fail_permanently():
    batch_sizes = set()
    return build_raising_model(lambda images: batch_sizes.add(len(images)) or 3 in batch_sizes)
"""
ATTACK_SOURCE = """
import os
def fail_on_rank_one(model, images, labels):
    if os.environ.get("LOCAL_RANK") == "1":
        raise KeyError("injected attack bug")
    return images
"""


@pytest.mark.parametrize(
    ("name", "labelled"),
    [
        ("fail_on_clean_image", True),
        ("fail_on_clean_image", False),
        ("fail_on_perturbed_image", True),
    ],
)
def test_model_error_affects_only_its_image(data, name, labelled):
    Path("models.py").write_text(MODEL_SOURCE)
    if not labelled:
        np.savez(data, x=np.load(data)["x"])
    options = "--skip", 4, "--limit", 4, "--shuffle", False, "--at", 1
    rows = read_records(run_attack(data, "run", *options, model=f"models.py:{name}"))
    assert rows["status"].tolist() == ["fooled", "error", "fooled", "fooled"]
    assert rows["note"][1] == "the model raised ValueError: no face found, at models.py:6"
    run_command("verify", "run")


def test_permanent_model_failure_aborts_run(data, capsys):
    Path("models.py").write_text(MODEL_SOURCE)
    model = "models.py:fail_permanently"
    arguments = make_attack_arguments(data, "run", "--batch_size", 3, model=model)
    assert "ValueError: no face found, at models.py:6" in run_expecting_error(capsys, *arguments)
    assert not list(Path("run").glob("parts/*"))


@pytest.mark.parametrize("error_type", [IndexError, RuntimeError, ValueError])
def test_engine_exception_propagates_without_error_rows(data, error_type, monkeypatch):
    error = error_type("injected engine bug")
    # A function defined here would count as the user's code in the traceback; a Mock does not.
    monkeypatch.setattr(Verifier, "verify_results", Mock(side_effect=error))
    with pytest.raises(error_type) as raised:
        run_attack(data)
    assert raised.value is error
    assert Path("run/manifest.json").exists()
    assert not list(Path("run").rglob("*.parquet"))


def test_attack_error_on_one_of_two_ranks_prints_one_message(data):
    Path("attacks.py").write_text(ATTACK_SOURCE)
    arguments = ["attack", "--model", SMALL_CNN_SPEC, "--attack", "attacks.py:fail_on_rank_one"]
    arguments += ["--data", data, "--limit", 2, "--batch_size", 1, "--check_accuracy", False]
    arguments += ["--trainer.devices", 2, "--trainer.accelerator", "cpu", *DISABLE_WANDB]
    output = wait_for_exit(start_command(*arguments), 2)
    assert (output.count("injected attack bug"), output.count("Traceback")) == (1, 0), output
