import html
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    MODEL_FIXTURES_PATH,
    SMALL_CNN_SPEC,
    make_attack_arguments,
    read_records,
    read_summary,
    read_wandb_view,
    run_attack,
    run_command,
    run_expecting_error,
    save_npz,
    start_command,
    wait_for_exit,
)
from model_fixtures import build_small_cnn, make_labelled_images
from PIL import Image

import sparsegan
from sparsegan.attacks import GreedyFool
from sparsegan.data.images import to_pil_image
from sparsegan.reporting.verdict import format_headline
from sparsegan.runs.run import Run


def test_run_verifies_in_new_process(data):
    run_directory = run_attack(data, "run", "--batch_size", 5)
    output = wait_for_exit(start_command("verify", run_directory.resolve(), cwd="/"))
    assert "Verified: 12 images, 12 fooled" in output and "leaked" not in output
    table, originals = pd.read_csv(run_directory / "results.csv"), np.load(data)["x"]
    for row in table.itertuples():
        image = np.array(Image.open(run_directory / row.file))
        assert (image != originals[row.id]).any(2).sum() == row.pixels
        assert (
            build_small_cnn()(torch.tensor(image).permute(2, 0, 1)[None] / 255).argmax()
            == row.prediction
            != row.label
        )
    assert read_summary(run_directory)["median_pixels"] == table["pixels"].median()
    assert not (run_directory / "parts").exists()


def test_stored_config_reproduces_run(data):
    run_attack(
        data,
        "first",
        "--attack=GREEDYFOOL",
        "--attack.eps",
        90,
        "--targets",
        "random",
        "--limit",
        7,
        "--shuffle",
        True,
    )
    text = Path("first/config.yaml").read_text()
    Path("saved.yaml").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    run_command("attack", "--config", "saved.yaml", "--out", "second")
    pd.testing.assert_frame_equal(read_records("first"), read_records("second"))
    assert (read_records("first")["target"] != read_records("first")["label"]).all()


def test_saved_images_can_be_evaluated_again(data):
    run_attack(data, "first", "--size", 10, "--crop", 0.8, "--check_accuracy", False)
    for index, saved_images in enumerate(("first/results.csv", "first/images")):
        run_directory = run_attack(saved_images, f"reevaluated{index}", "--size", 10, "--crop", 0.8)
        assert read_summary(run_directory)["images"] == read_summary("first")["fooled"] > 0
        assert read_summary(run_directory)["clean_accuracy"] == 0


def test_special_names_mixed_sizes_and_truncated_file(capsys):
    names = ["a/1.png", "b/1.png", "b/1.bmp", "=cmd()/é<script>.png"]
    rows = ["file,label"]
    for index, name in enumerate(names):
        image, label = make_labelled_images(
            build_small_cnn(), 1, (3, 12, 12 + index // 2), seed=index
        )
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(image[0]).save(Path("d", name))
        rows.append(f"{name},{int(label)}")
    Path("d/truncated.png").write_bytes(Path("d/a/1.png").read_bytes()[:90])
    Path("d/labels.csv").write_text("\n".join([*rows, "truncated.png,0"]))
    run_directory = run_attack("d", "run", "--workers", 1)
    table = pd.read_csv(run_directory / "results.csv")
    assert table["status"].tolist() == ["fooled"] * 4 + ["error"]
    assert len(list(run_directory.glob("images/*/*.png"))) == 4
    assert table["id"][3] == "'=cmd()/é<script>.png"
    assert "é&lt;script&gt;" in (run_directory / "report.html").read_text()
    assert "truncated.png" in read_summary(run_directory)["warnings"][0]
    run_command("verify", run_directory)


@pytest.mark.parametrize("rule", ["2", "least-likely", "target_class"])
def test_targets(tmp_path, rule):
    images, labels = make_labelled_images(build_small_cnn(), 12)
    expected = {
        "2": [2] * 12,
        "target_class": [0, 1, 3] * 4,
        "least-likely": build_small_cnn()(images / 255).argmin(1).tolist(),
    }
    run_directory = run_attack(
        save_npz("d.npz", 12, target_class=expected["target_class"]),
        "run",
        "--targets",
        rule,
        "--save_images",
        False,
    )
    table = read_records(run_directory)
    assert table["target"].tolist() == expected[rule]
    assert read_summary(run_directory)["attacked"] == (labels.numpy() != expected[rule]).sum()
    assert (table["prediction"] == table["target"])[table["status"] == "fooled"].all()
    assert (table["status"] == "skipped").tolist() == (labels.numpy() == expected[rule]).tolist()
    assert read_summary(run_directory)["target_resistance"] == pytest.approx(
        1 - read_summary(run_directory)["success_rate"]
    )
    assert not (run_directory / "images").exists()
    run_command("verify", run_directory)


def test_mask_with_unlabelled_data(data):
    np.savez("unlabelled.npz", x=np.load(data)["x"])
    Image.fromarray(np.uint8([[255] * 12] * 6 + [[0] * 12] * 6)).save("mask.png")
    run_directory = run_attack("unlabelled.npz", "run", "--mask", "mask.png")
    assert not read_summary(run_directory)["labelled"]
    assert (
        read_summary(run_directory)["clean_accuracy"]
        is read_summary(run_directory)["f1_before"]
        is None
    )
    assert read_records(run_directory)["label"].tolist() == np.load(data)["y"].tolist()
    assert all(
        (np.frombuffer(indices, "<u4") % 144 < 72).all()
        for indices in read_records(run_directory)["where"].dropna()
    )
    run_command("verify", run_directory)


class PartiallyFailingAttack(GreedyFool):
    """Reports an error and two flags for images whose first value is odd."""

    def __call__(self, model, images, *arguments):
        result, is_odd = super().__call__(model, images, *arguments), images[:, 0, 0, 0] % 2 == 1
        result.success &= ~is_odd
        result.error |= is_odd
        result.flags = {"odd; very": is_odd, "odd": torch.ones_like(is_odd)}
        return result

    def collect_warnings(self, counts, fooled):
        return [json.dumps([counts, fooled])]


def test_flags_are_counted_and_unevaluated_images_are_not_robust(data):
    is_odd = np.load(data)["x"][:, 0, 0, 0] % 2 == 1
    summary, table = sparsegan.evaluate(
        build_small_cnn(), data, PartiallyFailingAttack(), batch_size=5
    )
    assert 0 < is_odd.sum() == summary["errors"] < 12
    assert json.loads(summary["warnings"][0]) == [
        {"odd; very": is_odd.sum(), "odd": 12},
        (~is_odd).sum(),
    ]
    assert set(table["note"][is_odd]) == {"odd; very; odd"}
    assert (summary["clean_accuracy"], summary["robust_accuracy"], summary["success_rate"]) == (
        1,
        0,
        (~is_odd).mean(),
    )


def test_low_accuracy_on_small_sample_warns():
    images, labels = make_labelled_images(build_small_cnn(), 4)
    np.savez("few.npz", x=images.permute(0, 2, 3, 1), y=(labels.numpy() + np.arange(4)) % 4)
    run_directory = run_attack("few.npz")
    assert read_summary(run_directory)["clean_accuracy"] == 0.25
    assert "3 of 4" in read_summary(run_directory)["warnings"][0]


def test_run_without_evaluated_images_fails(data, capsys):
    arguments = make_attack_arguments(data, "run", "--attack", "GreedyFool")
    np.savez(data, x=np.load(data)["x"], y=np.zeros(12, int))
    Path("constant.py").write_text(
        "import torch\n"
        "from model_fixtures import WrappedModel, build_small_cnn\n"
        "model = WrappedModel(build_small_cnn(), lambda z: 0 * z + torch.tensor([1.0, 0, 0, 0]))\n"
    )
    assert "No image could be evaluated" in run_expecting_error(
        capsys, *arguments, "--model", "constant.py:model"
    )
    summary = read_summary("run")
    assert (summary["clean_accuracy"], summary["robust_accuracy"], summary["errors"]) == (
        1,
        None,
        12,
    )
    assert re.search(
        "gradient.* 12 images|12 images.*gradient", summary["warnings"][0], re.IGNORECASE
    )
    assert format_headline(Run("run")) in html.unescape(Path("run/report.html").read_text())
    run_command("verify", "run")


@pytest.mark.parametrize(
    ("unit", "unit_name", "count_units"),
    [
        ("values", "values", lambda mask: mask.sum()),
        ("rows", "rows", lambda mask: mask.any((1, 2)).sum()),
        ("tiles:4", "4x4 tiles", lambda mask: mask.reshape(3, 4, 3, -1).any((1, 3)).sum()),
    ],
)
def test_unit_propagates_to_every_output(data, unit, unit_name, count_units, capsys):
    run_directory = run_attack(data, "run", "--attack.unit", unit, "--wandb.mode", "offline")
    table, summary = (
        pd.read_csv(run_directory / "results.csv").dropna(subset="file"),
        read_summary(run_directory),
    )
    perturbed_masks = [
        np.array(Image.open(run_directory / row.file)) != np.load(data)["x"][row.id]
        for row in table.itertuples()
    ]
    assert table["size"].tolist() == [count_units(mask) for mask in perturbed_masks] != []
    assert table["pixels"].tolist() == [mask.any(2).sum() for mask in perturbed_masks]
    assert (summary["unit"], summary["mean_size"]) == (unit, pytest.approx(table["size"].mean()))
    assert summary["mean_pixels"] == pytest.approx(table["pixels"].mean())
    assert summary["success_within"]["3"] == (table["size"] <= 3).sum() / 12
    assert unit_name in capsys.readouterr().out
    page = (run_directory / "report.html").read_text()
    caption_sizes = [int(index) for index in re.findall(rf"<figcaption>(\d+) \w+ {unit[:3]}", page)]
    assert caption_sizes == sorted(caption_sizes)
    assert (caption_sizes[0], caption_sizes[-1]) == (table["size"].min(), table["size"].max())
    assert f"curve/{unit.replace(':', '_')}" in read_wandb_view(
        "history --keys curve/*", run_directory
    )
    run_command("verify", run_directory)
    stored = pd.read_parquet(run_directory / "records.parquet")
    stored.assign(size=stored["size"] + 1).to_parquet(run_directory / "records.parquet")
    with pytest.raises(SystemExit, match="Verification failed"):
        run_command("verify", run_directory)
    assert re.search(r": .*\bsize\b", capsys.readouterr().out)


def test_custom_function_or_class_as_attack(data):
    Path("mine.py").write_text(
        "from sparsegan.attacks import GreedyFool\nclass Mine(GreedyFool): pass\n"
    )
    for index, name in enumerate((f"{MODEL_FIXTURES_PATH}:take_sign_step", "mine.py:Mine")):
        run_command(
            "attack",
            "--model",
            SMALL_CNN_SPEC,
            "--data",
            data,
            "--attack",
            name,
            "--out",
            f"first{index}",
            "--wandb.mode=disabled",
        )
        run_command("attack", "--config", f"first{index}/config.yaml", "--out", f"second{index}")
        assert (
            read_summary(f"first{index}")["fooled"] == read_summary(f"second{index}")["fooled"] > 0
        )


def test_nothing_is_overwritten(data, capsys):
    summary_path = run_attack(data, "run", "--limit", 2) / "summary.json"
    original = summary_path.read_bytes()
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    for out in ("run", "mine"):
        assert "--out" in run_expecting_error(capsys, *make_attack_arguments(data, out))
    assert summary_path.read_bytes() == original
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]


def test_transparent_mask_is_empty_and_warns(data):
    Image.new("RGBA", (12, 12)).save("mask.png")
    summary = read_summary(run_attack(data, "run", "--mask", "mask.png"))
    assert summary["fooled"] == 0
    assert "mask" in summary["warnings"][0] and "12 images" in summary["warnings"][0]
