import shutil
from pathlib import Path

import model_fixtures
import pandas as pd
import pytest
import torch
from helpers import FORMAT_1, run_command, run_expecting_error
from run_fixtures import ExactAttack, create_run

import sparsegan
from sparsegan.attacks import External, SparseRS
from sparsegan.reporting.compare import compare_runs
from sparsegan.runs.run import Run


def create_partial_run(fooled_indices, run_directory, model=None, image_count=4, unit="pixels"):
    """Return a run that fools only the images at `fooled_indices`."""

    def perturb_images(model, images, labels):
        images[fooled_indices, :, -1, -1] = 1
        return images

    images = model_fixtures.make_images(image_count) // 2
    dataset = torch.utils.data.TensorDataset(images, torch.zeros(image_count).long())
    attack = External(function=perturb_images, unit=unit)
    sparsegan.evaluate(model or model_fixtures.LastPixelModel(), dataset, attack, out=run_directory)
    return Run(run_directory)


def test_attacks_on_one_model_are_merged_per_image():
    comparison = compare_runs([create_partial_run([0, 1], "a"), create_partial_run([1, 2], "b")])
    assert [row["robust_accuracy"] for row in comparison.rows] == [0.5, 0.5, 0.25]
    assert comparison.tables["Paired differences"][1] == [
        ["b vs a", "+0.0 (-56.6 to +56.6)", "n/a", "1 / 2 / 1"]
    ]


def test_runs_with_different_images_or_models_are_not_merged():
    scaled_model = model_fixtures.WrappedModel(model_fixtures.LastPixelModel(), lambda z: 2 * z)
    runs = [
        create_partial_run([0], "base"),
        create_partial_run([0], "longer", image_count=5),
        create_partial_run([0], "scaled", scaled_model),
    ]
    comparison = compare_runs(runs)
    assert [row["run"] for row in comparison.rows] == ["base", "longer", "scaled"]
    (note,) = [note for note in comparison.notes if "not merged" in note]
    assert "longer" in note and "images" in note and "model" not in note
    assert [pair[:2] for pair in comparison.model_pairs] == [("base", "scaled")]


def test_runs_with_different_units_are_neither_merged_nor_paired():
    comparison = compare_runs(
        [create_partial_run([0, 1, 2], "a"), create_partial_run([0, 1, 2], "b", unit="values")]
    )
    medians = [(row["unit"], row["median_size"]) for row in comparison.rows]
    assert medians == [("pixels", 1), ("values", 3)]
    titles = ["Robust accuracy in pixels", "Robust accuracy in values", "Runs"]
    assert list(comparison.tables) == titles
    assert [row[8] for row in comparison.tables["Runs"][1]] == ["1 pixel", "3 values"]
    curve_names = {unit: list(runs) for unit, runs in comparison.curves.items()}
    assert curve_names == {"pixels": ["a"], "values": ["b"]}
    assert "not merged" in comparison.notes[0] and "unit" in comparison.notes[0]


def test_unevaluated_format_1_images_are_not_robust():
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    records = pd.read_parquet("plain/records.parquet")
    records.loc[:1, ["status", "pixels", "note"]] = "resisted", None, "gradient vanished"
    records.loc[2, ["status", "pixels"]] = "resisted", None
    records.astype({"pixels": "Int64"}).to_parquet("plain/records.parquet")
    assert Run("targeted").summary["robust_accuracy"] == 2 / 6
    rows = compare_runs([Run("plain"), Run("targeted")]).rows
    accuracies = [(row["clean_accuracy"], row["robust_accuracy"]) for row in rows]
    assert accuracies == [(5 / 6, 1 / 4), (5 / 6, None)]
    assert rows[1]["target_resistance"] == 0


def test_exports_escape_run_names(capsys):
    name = "=a|b_&<i>$x^$#"
    create_partial_run([0], name)
    create_partial_run([1], "plain")
    run_command("compare", name, "plain", "--out", "tables")
    assert name in capsys.readouterr().out
    assert r"=a\|b\_\&\<i\>\$x^\$\#" in Path("tables/comparison.md").read_text()
    assert r"=a\textbar{}b\_\&\textless{}i" in Path("tables/comparison.tex").read_text()
    assert "<i>" not in Path("tables/comparison.html").read_text()
    assert pd.read_csv("tables/comparison.csv")["run"][0] == f"'{name}"


def test_models_are_tested_at_each_size_and_regression_fails_gate(capsys):
    weak = create_run([1] * 7 + [4] * 3, "weak", at=[1, 3, 5])
    strong = create_run([1] + [4] * 9, "strong", at=[1, 3, 5])
    (pair,) = compare_runs([weak, strong], at=[3]).model_pairs
    clean_row, robust_row = pair.rows
    assert (clean_row["change"], robust_row["before"], robust_row["after"]) == (0, 0.3, 0.9)
    assert (robust_row["p"], robust_row["significant"]) == (2 / 2**6, True)
    assert "more accurate at 3 pixels" in pair.format_verdict()
    run_command("compare", "weak", "strong", "--at", "[3]")
    assert pair.format_verdict() in capsys.readouterr().out
    # p = 1/32 is not significant after Holm's correction for three sizes.
    (pair,) = compare_runs([strong, weak]).model_pairs
    assert not any(row["significant"] for row in pair.rows)
    assert "accurate" not in pair.format_verdict()
    with pytest.raises(SystemExit, match="3"):
        run_command("compare", "strong", "weak", "--at", 3, "--fail_on_fall", "--out", "tables")
    error_output = capsys.readouterr().err
    assert "less accurate" in error_output and "3 pixels" in error_output
    assert "-60.0 (" in Path("tables/comparison.html").read_text()


def test_incomparable_runs_are_not_paired_and_are_rejected_by_gate(capsys):
    runs = create_run([1, 2], "a"), create_run([2, 2], "b", ExactAttack(chunk=1, at=[1]))
    create_run([2] * 3, "c")
    comparison = compare_runs(runs)
    assert not comparison.model_pairs
    assert "None" in comparison.notes[0] and "[1]" in comparison.notes[0]
    for names, expected in ((["a", "b"], "[1]"), (["a", "c"], "images"), (["a"], "got 1 run")):
        assert expected in run_expecting_error(capsys, "compare", *names, "--fail_on_fall")


def test_fixed_size_attack_fills_only_its_column():
    runs = (
        create_run([1, 9], "a", at=[1, 3]),
        create_run([1, 9], "b", SparseRS(pixels=2, budget=200)),
    )
    header, rows = compare_runs(runs).tables["Robust accuracy"]
    assert header[2:] == ["At 1 pixel", "At 2 pixels", "At 3 pixels"]
    prefixes = [[cell[:3] for cell in row[2:]] for row in rows]
    assert prefixes == [["50."] * 3, ["-", "50.", "-"], ["50."] * 3]
