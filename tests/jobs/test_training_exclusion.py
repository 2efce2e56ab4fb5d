"""Attack, harden, attack and compare, on data without splits."""

import re
import shutil
from contextlib import chdir
from pathlib import Path

import model_fixtures
import numpy as np
import pytest
import torch
from helpers import (
    DISABLE_WANDB,
    SMALL_CNN_SPEC,
    make_attack_arguments,
    read_records,
    read_summary,
    run_attack,
    run_command,
    run_expecting_error,
    save_npz,
)
from PIL import Image

import sparsegan
from sparsegan.analysis import detect
from sparsegan.attacks import GreedySwap
from sparsegan.cli.harden import list_model_arguments
from sparsegan.config import HardenSettings
from sparsegan.reporting.compare import compare_runs
from sparsegan.runs.run import Run
from sparsegan.utils.weights import read_weights_metadata, save_weights

IMAGE_COUNT, TEST_COUNT = 30, 12
OPTIONS = ("--at", 1, "--attack.budget", 20)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("exclusion")):
        data = save_npz(directory / "data.npz", IMAGE_COUNT)
        run_attack(data, "before", *OPTIONS)
        options = (
            "--pixels 1 --batch_size 4 --trainer.max_steps 2 --attack.budget 10 --out hardened"
        )
        options += f" --check_budget 10 --held_out 4 --test_limit {TEST_COUNT}"
        run_command(
            "harden", "--model", SMALL_CNN_SPEC, "--data", data, *options.split(), *DISABLE_WANDB
        )
        run_attack(data, "after", *OPTIONS, "--weights", "hardened")
    return directory


@pytest.fixture(autouse=True)
def copy_runs(template_directory, tmp_path):
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)


def get_ids(run_directory):
    return read_records(run_directory)["id"].astype(int).tolist()


def test_compare_pairs_runs_on_unseen_images(capsys):
    assert read_summary("after")["images"] == TEST_COUNT
    assert "18 of 30" in " ".join(read_summary("after")["warnings"])
    assert "shuffle" not in read_summary("after")["preflight"]["inferred_settings"]
    (pair,) = compare_runs([Run("before"), Run("after")]).model_pairs
    common_records = read_records("before").iloc[get_ids("after")]
    assert [row["images"] for row in pair.rows] == [TEST_COUNT] * 2
    assert pair.rows[1]["before"] == pytest.approx((common_records["size"] != 1).mean())
    assert pair.rows[1]["after"] == pytest.approx(read_summary("after")["robust_accuracy_at"]["1"])
    class_counts = {int(name): rows[0]["images"] for name, rows in pair.class_rows.items()}
    assert class_counts == common_records["label"].value_counts().to_dict()
    (reversed_pair,) = compare_runs([Run("after"), Run("before")]).model_pairs
    assert reversed_pair.rows[1]["after"] == pair.rows[1]["before"]
    run_command("compare", "before", "after", "--out", "tables")
    output = " ".join(capsys.readouterr().out.split())
    assert "12 images in both runs" in output
    assert "not merged" not in output


def test_gate_detects_accuracy_drop_on_shared_images(capsys):
    model, path = model_fixtures.build_small_cnn(), Path("hardened/weights.safetensors")
    with torch.no_grad():
        model[-1].weight.neg_(), model[-1].bias.neg_()
    save_weights(path, model, read_weights_metadata(path))
    run_attack("data.npz", "degraded", *OPTIONS, "--weights", "hardened", "--check_accuracy", False)
    with pytest.raises(SystemExit, match="3"):
        run_command("compare", "before", "degraded", "--fail_on_fall")
    output = capsys.readouterr()
    assert re.search("degraded.*before.*clean", output.out + output.err)


@pytest.mark.parametrize("change", ["pixels", "labels", "limit"])
def test_gate_rejects_other_differences_in_images(change, capsys):
    arrays, index = dict(np.load("data.npz")), get_ids("after")[0]
    arrays["x"][index] += change == "pixels"
    arrays["y"][index] = (arrays["y"][index] + (change == "labels")) % 4
    np.savez("changed.npz", **arrays)
    limit = ("--limit", 25) if change == "limit" else ()
    run_attack("changed.npz", "changed", *OPTIONS, "--weights", "hardened", *limit)
    assert "images must be the same" in run_expecting_error(
        capsys, "compare", "before", "changed", "--fail_on_fall"
    )


def test_limit_counts_unseen_images(capsys):
    skip = min(set(range(IMAGE_COUNT)) - set(get_ids("after")))  # a training image
    options = (*OPTIONS, "--skip", skip, "--limit", 1, "--shuffle", False)
    run_attack("data.npz", "first", *options)
    run_attack("data.npz", "second", *options, "--weights", "hardened")
    assert get_ids("second") == [next(index for index in get_ids("after") if index > skip)]
    assert "share no image" in run_expecting_error(
        capsys, "compare", "first", "second", "--fail_on_fall"
    )
    run_command("verify", "second")


def test_runs_with_per_image_masks_are_paired():
    Path("masks").mkdir()
    for index in range(IMAGE_COUNT):
        Image.new("L", (12, 12), 200 + index).save(f"masks/{index}.png")
    run_attack("data.npz", "first", *OPTIONS, "--mask", "masks")
    run_attack("data.npz", "second", *OPTIONS, "--mask", "masks", "--weights", "hardened")
    assert (
        compare_runs([Run("first"), Run("second")]).model_pairs[0].rows[0]["images"] == TEST_COUNT
    )
    assert not compare_runs([Run("before"), Run("second")]).model_pairs


def test_stored_run_reopens_its_own_images(capsys):
    run_command("verify", "after")
    assert f"{TEST_COUNT} images" in capsys.readouterr().out
    run_command("transfer", "after", "--model", SMALL_CNN_SPEC)
    run_command("transfer", "after", "--through", "jpeg:90")
    fooled_count = read_summary("after")["fooled"]
    assert [result["images"] for result in Run("after").read_analysis_results("transfer")] == [
        fooled_count
    ] * 2


def test_detect_needs_no_weights(monkeypatch):
    monkeypatch.setattr(detect, "MIN_PAIRS", 1)
    shutil.rmtree("hardened")
    stored_run = Run("after")
    stored_run.config["weights"] = "missing"
    image_pairs = detect.load_cover_stego_pairs(stored_run, IMAGE_COUNT, False, 0, None)
    assert len(image_pairs) == read_summary("after")["fooled"] > 0


def test_evaluate_and_grid_exclude_training_images():
    attack = GreedySwap(budget=20)
    results = sparsegan.evaluate(
        model_fixtures.build_small_cnn(), "data.npz", attack, weights="hardened"
    ).results
    assert results["id"].astype(int).tolist() == get_ids("after")
    Path("grid.yaml").write_text(
        f"data: data.npz\nmodels:\n  Hard: {{model: '{SMALL_CNN_SPEC}', weights: hardened}}\n"
        "attacks:\n  Swap: {attack: GreedySwap, budget: 20}\n"
    )
    run_command("grid", "grid.yaml", "--out", "grid", *DISABLE_WANDB)
    (run_directory,) = Path("grid").glob("*/*/seed-*")
    assert get_ids(run_directory) == get_ids("after")


def test_attack_stops_if_all_images_were_trained_on(capsys):
    arrays = {name: np.delete(x, get_ids("after"), 0) for name, x in np.load("data.npz").items()}
    np.savez("training.npz", **arrays)
    arguments = make_attack_arguments("training.npz", "run", "--weights", "hardened")
    assert "18 selected images" in run_expecting_error(capsys, *arguments)


def test_printed_command_keeps_explicit_false():
    settings = HardenSettings(model="torchvision:googlenet", transform_input=False, label_offset=0)
    expected = "--model torchvision:googlenet --weights hardened --transform_input false"
    assert (
        " ".join(list_model_arguments(settings, Path("hardened"))) == f"{expected} --label_offset 0"
    )
