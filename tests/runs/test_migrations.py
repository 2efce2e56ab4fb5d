"""Runs of earlier formats. The README.md in `tests/format-N` describes each of them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import DISABLE_WANDB, ROOT, read_summary, run_attack, run_command, run_expecting_error
from safetensors.torch import load_file

from sparsegan.analysis.stored import restore_settings, restore_task
from sparsegan.analysis.transfer import transfer
from sparsegan.analysis.verify import iter_mismatches
from sparsegan.distortion import load_distortion
from sparsegan.engine import Flag
from sparsegan.reporting.compare import compare_runs
from sparsegan.runs.identity import describe_fingerprint_mismatch
from sparsegan.runs.migrations import (
    upgrade_config,
    upgrade_flag_counts,
    upgrade_manifest,
    upgrade_record,
)
from sparsegan.runs.run import Run
from sparsegan.runs.run_directory import read_manifest
from sparsegan.utils.code import is_same_code
from sparsegan.utils.weights import find_weights, hash_weights

FORMAT_1_RUNS = ("plain", "targeted", "unlabelled")
FORMAT_2_RUNS = ("flagged", "mapped", "after")


def copy_stored_files(version):
    shutil.copytree(ROOT / f"tests/format-{version}", ".", dirs_exist_ok=True)


def list_mismatches(name):
    return list(iter_mismatches(Run(name), restore_task(Run(name))))


@pytest.mark.parametrize(
    ("version", "name"), [*((1, x) for x in FORMAT_1_RUNS), *((2, x) for x in FORMAT_2_RUNS)]
)
def test_stored_run_verifies_and_is_not_modified(version, name):
    copy_stored_files(version)
    contents = {path: path.read_bytes() for path in Path(name).rglob("*.*")}
    run_command("verify", name)  # raises SystemExit on a mismatch
    assert contents == {path: path.read_bytes() for path in Path(name).rglob("*.*")}


@pytest.mark.parametrize(("version", "name"), [(1, "plain"), (2, "flagged")])
def test_modified_metric_of_stored_run_is_a_mismatch(version, name):
    copy_stored_files(version)
    Path(name, "summary.json").write_text(json.dumps({**read_summary(name), "mean_pixels": 0.5}))
    assert any("mean_pixels" in message for message in list_mismatches(name))


@pytest.mark.parametrize("name", FORMAT_1_RUNS)
def test_format_1_sizes_are_pixels(name):
    copy_stored_files(1)
    run = Run(name)
    assert (run.unit, run.summary["mean_size"]) == ("pixels", read_summary(name)["mean_pixels"])
    assert run.results["size"].equals(run.results["pixels"])
    assert run.summary["clean_accuracy"] == (None if name == "unlabelled" else 5 / 6)


@pytest.mark.parametrize("case", ["split", "weights_key", "label_column", "output", "shuffle"])
def test_format_1_run_verifies_where_current_defaults_differ(case):
    copy_stored_files(1)
    arrays = dict(np.load("data.npz"))
    config = yaml.safe_load(Path("plain/config.yaml").read_text())
    if case == "split":
        arrays["split"] = ["train", "test"] * 3
    elif case == "weights_key":
        state = load_file("model.safetensors")
        torch.save({"ema": {k: 2 * v for k, v in state.items()}, "model": state}, "both.pt")
        config["weights"] = "both.pt"
    elif case == "label_column":
        arrays = {"x": arrays["x"], "coarse": (arrays["y"] + 1) % 3, "fine": arrays["y"]}
    elif case == "output":
        Path("heads.py").write_text(
            "import model\ndef build():\n    net = model.build()\n"
            "    net.register_forward_hook(lambda _, x, logits: (logits, -logits))\n    return net"
        )
        config["model"] = "heads.py:build"
    else:
        arrays = {key: x[[*range(6), *[0] * 40, *[1] * 40]] for key, x in arrays.items()}
        config["limit"] = 6
    np.savez("data.npz", **arrays)
    Path("plain/config.yaml").write_text(yaml.safe_dump(config))
    assert list_mismatches("plain") == []


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [
        (["0", "1", "2"], (None, 0)),
        (["1", "2", "5"], (None, None)),
        (["tench, Tinca tinca", *["other"] * 999], ("imagenet", 0)),
    ],
)
def test_format_1_label_mapping_becomes_explicit_options(class_names, expected):
    copy_stored_files(1)
    run = Run("plain")
    run.manifest["class_names"] = class_names
    settings = restore_settings(run)
    assert (settings.classes, settings.label_offset) == expected


def test_format_1_run_transfers_and_merges_with_new_run():
    copy_stored_files(1)
    run_command("transfer", "plain", "--model", "model.py:build", "--weights", "model.safetensors")
    assert Run("plain").read_analysis_results("transfer")[0]["fooling_rate"] == 1
    assert "model.py:build" in Path("plain/report.html").read_text()
    run_command("attack", "--config", "plain/config.yaml", "--out", "new")
    comparison = compare_runs([Run(name) for name in (*FORMAT_1_RUNS, "new")])
    names = ["plain", "new", "best of plain and new", "targeted", "unlabelled"]
    assert [row["run"] for row in comparison.rows] == names
    assert comparison.rows[0]["mean_size"] == read_summary("plain")["mean_pixels"]


def test_format_1_baseline_is_paired_with_new_model():
    copy_stored_files(1)
    state = load_file("model.safetensors")
    torch.save({name: 1.1 * value for name, value in state.items()}, "new.pt")
    options = "--weights", "new.pt", "--attack.percentiles", "null", "--check_accuracy", "false"
    run_command("attack", "--config", "plain/config.yaml", *options, "--out", "new")
    comparison = compare_runs([Run("plain"), Run("new")])
    assert [pair[:2] for pair in comparison.model_pairs] == [("plain", "new")]
    assert any("search differently" in note for note in comparison.notes)


def test_unfinished_format_1_attack_does_not_resume(capsys):
    copy_stored_files(1)
    Path("plain/summary.json").unlink()
    arguments = "attack", "--config", "plain/config.yaml", "--out", "plain", *DISABLE_WANDB
    assert "format_version >= 2, got 1" in run_expecting_error(capsys, *arguments)


def test_run_with_bytecode_hash_merges_with_new_run_and_pairs_with_hardened_model():
    copy_stored_files(2)
    run_command("attack", "--config", "flagged/config.yaml", "--out", "new")
    old, new = Run("flagged"), Run("new")
    assert old.manifest["model_code"].startswith("3.14:")
    assert new.manifest["model_code"].startswith("source-")
    assert len(compare_runs([old, new]).rows) == 3  # both runs, and their per-image best
    comparison = compare_runs([old, Run("after"), Run("mapped")])
    assert [pair[:2] for pair in comparison.model_pairs] == [("flagged", "after")]


def test_format_2_flags_map_and_hardened_weights_load():
    copy_stored_files(2)
    assert next(Run("flagged").iter_records({1}))["flags"] == [Flag.BUDGET_EXHAUSTED]
    assert next(Run("mapped").iter_records())["flags"] == [Flag.AMPLITUDE_RAISED]
    assert hash_weights(load_distortion("gan")) == Run("mapped").manifest["identity"]["map"]
    assert transfer(Run("after"))[0]["fooling_rate"] == 1
    run_command("attack", "--config", "mapped/config.yaml", "--weights", "hardened",
                "--check_accuracy", "false", "--out", "new")  # fmt: skip
    assert (
        Run("new").manifest["identity"]["weights"] == Run("after").manifest["identity"]["weights"]
    )


def test_format_2_harden_manifest_gains_the_missing_keys():
    manifest = read_manifest(ROOT / "tests/format-2/hardened")
    expected = {"pixels": 2, "pixel_factor": 3, "noise_pixels": 0, "check_budget": 500,
                "max_recall_drop": 0.1, "stratified": False}  # fmt: skip
    assert expected.items() <= manifest["identity"].items()
    fingerprint = read_manifest(ROOT / "tests/format-2/flagged")
    assert describe_fingerprint_mismatch(manifest, fingerprint) is None


def test_bytecode_hashes_compare_with_and_without_suffix():
    code_hash = upgrade_manifest({"identity": {}, "model_code": "3.14:aa+bb"})["model_code"]
    assert is_same_code("3.14:aa", code_hash) and not is_same_code("3.14:ab", code_hash)


def test_flag_sentences_are_upgraded_to_codes_and_free_text_is_kept():
    sentences = ["the steps ran out", "black-box search won", "a user's text"]
    expected = [Flag.STEPS_EXHAUSTED, Flag.IMPROVED_BY_QUERIES, "a user's text"]
    format_1_record = {"note": "; ".join(sentences), "pixels": 1, "status": "fooled"}
    assert upgrade_record(format_1_record, 1)["flags"] == expected
    assert upgrade_record({"flags": sentences}, 2)["flags"] == expected
    assert upgrade_record({"flags": expected}, 2)["flags"] == expected
    counts = upgrade_flag_counts({"the steps ran out": 2, "steps_exhausted": 3})
    assert counts == {Flag.STEPS_EXHAUSTED: 5}


def test_records_store_flag_codes_and_notes_describe_them(data):
    record = next(Run(run_attack(data, "run", "--attack.kappa", 1000, "--limit", 1)).iter_records())
    assert record["flags"] == ["budget_exhausted"]
    assert record["note"] == Flag.BUDGET_EXHAUSTED.description


@pytest.mark.parametrize(("version", "digest"), [(2, "04e267958fa0"), (3, "0f6d40c9f258")])
def test_bundled_model_name_resolves_to_the_weights_of_its_format(version, digest):
    config = upgrade_config({"model": "cifar10-hardened", "data": "images.npz"}, version)
    contents = find_weights(config["model"], "classifier").read_bytes()
    assert hashlib.sha256(contents).hexdigest().startswith(digest)
