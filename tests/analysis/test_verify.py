import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import (
    MODEL_FIXTURES_PATH,
    read_summary,
    run_attack,
    run_command,
    run_expecting_error,
    save_npz,
)
from PIL import Image

from sparsegan.analysis import stored
from sparsegan.analysis.stored import restore_task
from sparsegan.analysis.verify import PERTURBATION_COLUMNS, iter_mismatches
from sparsegan.evaluation.summary import summarize_records
from sparsegan.runs.run import Run
from sparsegan.runs.schema import SCHEMA
from sparsegan.utils.files import hash_file, read_json, write_json

RUN = Path("my run")


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Contains a relocatable run on 12 images, of which the first is misclassified."""
    with chdir(tmp_path_factory.mktemp("template")):
        save_npz("data.npz", 12)
        arrays = dict(np.load("data.npz"))
        np.savez("data.npz", x=arrays["x"], y=(arrays["y"] + (np.arange(12) == 0)) % 4)
        path = run_attack("data.npz", RUN) / "manifest.json"
        write_json(path, read_json(path) | {"directory": "."})
        assert list_mismatches() == []
        return Path.cwd()


@pytest.fixture(autouse=True)
def copy_template(template_directory, tmp_path):
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)


def list_mismatches(**overrides):
    return list(iter_mismatches(Run(RUN), restore_task(Run(RUN), **overrides)))


@pytest.mark.parametrize(
    ("component", "expected"),
    [
        ("png", ".png"),
        ("csv", "results.csv"),
        ("summary", "success_rate"),
        ("records", "records.parquet"),
        ("data", "original image"),
        ("model", "weights"),
    ],
)
def test_modified_component_is_a_mismatch(component, expected):
    overrides = {}
    if component == "png":
        Image.new("RGB", (12, 12)).save(next(RUN.glob("images/*/*.png")))
    elif component == "csv":
        pd.read_csv(RUN / "results.csv").assign(pixels=1).to_csv(RUN / "results.csv", index=False)
    elif component == "summary":
        write_json(RUN / "summary.json", read_summary(RUN) | {"success_rate": 0.5})
    elif component == "records":
        table = pd.read_parquet(RUN / "records.parquet")
        table.assign(where=b"", to=b"").to_parquet(RUN / "records.parquet")
    elif component == "data":
        arrays = dict(np.load("data.npz"))
        np.savez("data.npz", x=arrays["x"] // 2, y=arrays["y"])
    else:
        overrides = {"model": f"{MODEL_FIXTURES_PATH}:build_perturbed_cnn"}
    assert any(expected in message for message in list_mismatches(**overrides))


def test_mismatch_exits_with_status_1():
    (RUN / "results.csv").write_text("")
    with pytest.raises(SystemExit) as exit_info:
        run_command("verify", RUN)
    assert exit_info.value.code == 1 or isinstance(exit_info.value.code, str)


def modify_record(status, changes):
    """Modify the first record with `status`, and make the run's other files consistent with it."""
    path = RUN / "records.parquet"
    rows = pq.read_table(path).to_pylist()
    row = next(row for row in rows if row["status"] == status)
    row |= {name: row.get(value, value) for name, value in changes.items()}
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), path)
    run = Run(RUN)
    summary = read_summary(RUN) | summarize_records(run.results, at=run.reported_sizes)
    (RUN / "summary.json").write_text(json.dumps(summary | {"records_digest": hash_file(path)}))
    (RUN / "results.csv").write_text(run.format_csv())


@pytest.mark.parametrize(
    ("status", "changes", "expected"),
    [
        ("fooled", {"status": "resisted"}, "is resisted, but records a perturbation"),
        ("fooled", {"status": "error"}, "is error, but records a perturbation"),
        (
            "fooled",
            {"status": "resisted", "prediction": "label", **dict.fromkeys(PERTURBATION_COLUMNS)},
            "no fooled row",
        ),
        ("fooled", {"visibility": None}, "visibility is"),
        ("misclassified", {"status": "error"}, "misclassifies"),
        ("misclassified", {"status": "error", "checksum": None}, "unreadable"),
        ("misclassified", {"status": "resisted"}, "cannot be resisted"),
        ("misclassified", {"clean_confidence": 0.01}, "clean confidence"),
    ],
)
def test_consistently_modified_record_is_a_mismatch(status, changes, expected):
    modify_record(status, changes)
    assert expected in "\n".join(list_mismatches())


def test_unverified_claims_are_printed(capsys):
    directory = run_attack("data.npz", "run", "--attack.eps", 1, "--attack", "GreedyFool")
    resisted_count = (Run(directory).results["status"] == "resisted").sum()
    run_command("verify", directory)
    output = " ".join(capsys.readouterr().out.split())
    assert f"{resisted_count} resisted images" in output
    assert "passes and seconds" in output


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory")])
def test_out_of_memory_is_not_a_mismatch(error, monkeypatch, capsys):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("sparsegan.analysis.verify.measure_rows", raise_error)
    assert "out of memory" in run_expecting_error(capsys, "verify", RUN).lower()


def test_out_of_memory_on_one_image_is_not_a_mismatch(monkeypatch, capsys):
    task = restore_task(Run(RUN))

    def raise_on_other_images(module, inputs):
        if not (255 * inputs[0]).round().eq(task.first_image).all():
            raise torch.OutOfMemoryError("CUDA out of memory")

    task.model.net.register_forward_pre_hook(raise_on_other_images)
    monkeypatch.setattr(stored, "build_task", lambda *_: task)
    assert "out of memory" in run_expecting_error(capsys, "verify", RUN).lower()


def test_commands_run_on_the_requested_device(monkeypatch, capsys):
    monkeypatch.setattr(stored, "get_default_device", lambda: torch.device("cuda:99"))
    run_command("verify", RUN, "--device", "cpu")
    run_command("transfer", RUN, "--through", "jpeg:90", "--device", "cpu")
    for command, *options in (["verify"], ["transfer", "--through", "jpeg:90"], ["detect"]):
        for device in ("cuda:99", "invalid"):
            message = run_expecting_error(capsys, command, RUN, *options, "--device", device)
            assert f"device='{device}'" in message


def test_truncated_file_is_named_without_traceback(capsys):
    for path in (RUN / "gallery.npz", RUN / "config.yaml"):
        content = path.read_bytes()
        for length in (0, 3, len(content) // 2, len(content) - 12):
            path.write_bytes(content[:length])
            message = run_expecting_error(capsys, "transfer", RUN, "--through", "jpeg:90")
            assert f"Cannot read {path}" in message
    (RUN / "summary.json").unlink()
    assert "--out 'my run'" in run_expecting_error(capsys, "verify", RUN)
