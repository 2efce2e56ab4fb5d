import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import run_fixtures
import yaml
from helpers import ROOT, read_summary, run_command, run_expecting_error

import sparsegan
from sparsegan.api import grids
from sparsegan.config.commands import parse_command
from sparsegan.evaluation import task_loading
from sparsegan.jobs.grid_file import read_grid
from sparsegan.reporting.grid import Column, format_seed_statistics
from sparsegan.reporting.text import BoldCell
from sparsegan.runs.run import Run

FIXTURES_PATH = run_fixtures.__file__
SPECIAL_NAME = "\N{GREEK SMALL LETTER SIGMA}_50% <é&$>"


@pytest.fixture
def write_config():
    np.savez("d.npz", x=run_fixtures.make_indexed_images(4)[:, 0].numpy(), y=np.zeros(4, int))
    shared = {"data": "d.npz", "at": [1, 3], "wandb": {"mode": "disabled"}}

    def write_file(**options):
        contents = {
            **shared,
            "models": {"weak": f"{FIXTURES_PATH}:build_weak_model"},
            "attacks": ["GreedyFool"],
            **options,
        }
        Path("grid.yaml").write_text(yaml.safe_dump(contents, sort_keys=False))
        return "grid", "grid.yaml", "--out", "g"

    return write_file


def test_grid_resumes_after_signal_and_exports_compile(write_config, monkeypatch, capsys):
    arguments = write_config(
        models={
            "weak": f"{FIXTURES_PATH}:build_weak_model",
            SPECIAL_NAME: {"model": f"{FIXTURES_PATH}:build_strong_model", "without": "RS"},
        },
        attacks={"GreedyFool": None, "RS": {"attack": "SparseRS", "pixels": [2, 3], "budget": 60}},
        seeds=[0, 5],
    )
    load_calls, load, publish = [], task_loading.load_model, grids.publish_run
    monkeypatch.setattr(
        task_loading,
        "load_model",
        lambda *args, **kwargs: load_calls.append(args) or load(*args, **kwargs),
    )
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(
            grids, "publish_run", lambda *x: (os.kill(os.getpid(), signal.SIGTERM), publish(*x))
        )
        run_command(*arguments)
    assert capsys.readouterr().err.splitlines()[-1].count("--out g") == 1
    (first_summary,) = Path("g").rglob("summary.json")
    modified_time = first_summary.stat().st_mtime_ns
    run_command(*arguments)
    assert (first_summary.stat().st_mtime_ns, len(load_calls)) == (modified_time, 1 + 2)

    configs = [yaml.safe_load(path.read_text()) for path in Path("g").rglob("config.yaml")]
    assert len({x["wandb"]["group"] for x in configs}) == 1
    assert len({x["wandb"]["name"] for x in configs}) == len(pd.read_csv("g/runs.csv")) == 8
    assert {(x["seed"], x["attack"]["init_args"]["seed"]) for x in configs} == {(0, 0), (0, 5)}
    run_command("verify", "g/weak/RS/pixels-3-seed-5")
    assert (
        "| Attack | 1 | 2 | 3 |\n| --- | --- | --- | --- |\n"
        "| GreedyFool | 50.0 ± 0.0 | **25.0 ± 0.0** | **25.0 ± 0.0** |\n"
        "| RS | - | **25.0 ± 0.0** | **25.0 ± 0.0** |\n"
    ) in Path("g/tables.md").read_text()
    assert "| GreedyFool | 75.0 ± 0.0 | 50.0 ± 0.0 |\n" in Path("g/tables.md").read_text()
    assert "With these options" not in Path("g/tables.md").read_text()
    assert "<é" not in Path("g/grid.html").read_text()
    assert Path("g/passes.png").read_bytes().startswith(b"\x89PNG")
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    latex = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "grid.tex"]
    process = subprocess.run(latex, cwd="g", capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert "accuracy.pdf" in process.stdout
    assert "Overfull" not in process.stdout


def test_finished_runs_are_reused_and_gated(write_config, capsys, monkeypatch):
    monkeypatch.setattr(grids, "export_grid", lambda *_: None)
    arguments = write_config(then="transfer --through resize:1")
    run_command(*arguments)
    assert read_summary("g/weak/GreedyFool/seed-0")["robust_accuracy_at"] == {"1": 0.5, "3": 0.25}
    assert "resize:1" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="3"):
        run_command(*arguments, "--require", "robust_accuracy_at.3>0.25")
    with pytest.raises(SystemExit, match="3"):  # the bound is met, but has not converged
        run_command(*arguments, "--require", "robust_accuracy_at.3>=0.25")
    assert "resize:1" not in capsys.readouterr().err


def test_all_stale_runs_are_listed_and_redone_on_request(write_config, capsys, monkeypatch):
    monkeypatch.setattr(grids, "export_grid", lambda *_: None)
    shutil.copy(FIXTURES_PATH, "mine.py")
    models = {"first": "mine.py:build_weak_model", "second": "mine.py:build_strong_model"}
    arguments = write_config(models=models, then="verify")
    result = sparsegan.grid(yaml.safe_load(Path("grid.yaml").read_text()), "g")
    assert len(result.table) == 2 and "<table" in result._repr_html_()
    old_ids = {name: run.run.manifest["id"] for name, run in result.runs.items()}

    write_config(models=models, seeds=[0, 1])
    message = run_expecting_error(capsys, *arguments, "--limit", 2)
    assert all(name in message for name in (*old_ids, "limit", "--redo_stale"))
    assert not Path("g/first/GreedyFool/seed-1").exists() and not Path("g/.stale").exists()

    write_config(models=models)
    Path("mine.py").write_text(Path("mine.py").read_text().replace("1, 1, 2, 4", "1, 1, 2, 5"))
    message = run_expecting_error(capsys, *arguments)
    assert "weights" in message and "second" not in message
    run_command(*arguments, "--redo_stale")
    is_reused = [Run(Path("g", name)).manifest["id"] == old_id for name, old_id in old_ids.items()]
    assert is_reused == [False, True]
    (archived,) = Path("g/.stale").glob("first/GreedyFool/*")
    assert Run(archived).manifest["id"] == old_ids["first/GreedyFool/seed-0"]


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"attacks": {"a/b": "PGD0", "A b": "JSMA"}}, "a/b and A b"),
        ({"attacks": {"Mine": {"budget": 5}}}, "got 'Mine'"),
        ({"attacks": {"GreedyFool": {"budgett": 5}}}, "budgett"),
        ({"attacks": [{"GreedyFool": {"eps": 5}}]}, "`attacks`"),
        ({"models": None}, "`models`"),
        ({"models": {"m": {"attack.eps": 3}}}, "m: attack.eps"),
        ({"models": {"m": {"without": "Fool"}}}, "`without`"),
        ({"attack": "PGD0"}, "`attacks`"),
        ({"seeds": [1, 1]}, "[1, 1]"),
        ({"then": "train"}, "then: "),
        ({"then": "detect --step_count 5"}, "--step_count"),
    ],
)
def test_invalid_config_is_rejected_before_any_run(write_config, options, fragment, capsys):
    assert fragment in run_expecting_error(capsys, *write_config(**options))
    assert not Path("g").exists()


def test_duplicate_key_and_unrelated_directory_are_rejected(write_config, capsys):
    assert "--out" in run_expecting_error(capsys, *write_config()[:-1], ".")
    Path("grid.yaml").write_text(
        "models: [a]\nattacks:\n  PGD0: {pixels: 1}\n  PGD0: {pixels: 3}\n"
    )
    assert "duplicate key PGD0" in run_expecting_error(capsys, "grid", "grid.yaml", "--out", "g")


def test_cell_with_errors_is_marked_and_not_ranked(write_config, capsys, monkeypatch):
    monkeypatch.setattr("sparsegan.reporting.grid_exports.plot_grid_figures", lambda results: {})
    Path("partial.py").write_text(
        "from run_fixtures import ExactAttack\n"
        "class Partial(ExactAttack):\n"
        "    def __call__(self, model, images, *arguments):\n"
        "        result = super().__call__(model, images, *arguments)\n"
        "        result.error |= result.size > 1\n"
        "        result.success &= ~result.error\n"
        "        return result\n"
    )
    imperceptible = {"attack": "GreedySwap", "distortion": "sigma", "budget": 20}
    attacks = {
        "Partial": "partial.py:Partial",
        "A": "GreedyFool",
        "B": "GreedyFool",
        "Hidden": imperceptible,
    }
    run_command(*write_config(attacks=attacks))
    accuracy_section = Path("g/tables.md").read_text().split("\n## ")[0]
    assert (
        "| Partial | 0.0 to 50.0† | 0.0 to 50.0† |\n| A | **50.0** | **25.0** |" in accuracy_section
    )
    assert "Hidden" not in accuracy_section
    latex = "\n".join(x for x in Path("g/tables.tex").read_text().splitlines() if x[:1] != "%")
    assert r"Partial & 0.0 to 50.0\dag{}" in latex
    for output in (latex, Path("g/grid.html").read_text(), capsys.readouterr().out):
        assert "Partial on weak" in output and "2 of 4 images" in output
        assert "distortion map" in output


def test_overrides_apply_and_requirements_accumulate(write_config):
    write_config(require="errors==0", models={"m": {"model": "x", "require": "images>1"}})
    arguments = (
        "grid.yaml --require fooled>2 --attack.eps=8 --out g --trainer.num_nodes 2 --at null"
    )
    overrides = parse_command("grid", arguments.split())["overrides"]
    (cell,) = grids.build_cells(read_grid(Path("grid.yaml")), overrides)
    assert cell.settings.require == ["errors==0", "images>1", "fooled>2"]
    assert (cell.attack.eps, cell.trainer["num_nodes"], cell.settings.at) == (8, 2, None)


def test_cells_show_mean_and_deviation_with_best_in_bold():
    cells = format_seed_statistics(
        [[1, 2, 6], [2.96], [], [9, np.inf], [4, 4]], Column("", "", list, 1, True)
    )
    assert cells == ["3.0 ± 2.6", "3.0", "-", "∞", "4.0 ± 0.0"]
    assert [isinstance(cell, BoldCell) for cell in cells] == [True, True, False, False, False]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/papers/*.yaml")), ids=lambda x: x.stem)
def test_paper_configs_parse(path):
    grid = read_grid(path)
    assert grids.build_cells(grid)
    for options in (grid.shared | x for variants in grid.attacks.values() for x in variants):
        assert "attack.eps" in options or "attack.distortion" not in options


def test_then_keeps_backslashes(write_config):
    write_config(then=r"verify --model C:\nets\best.onnx")
    assert read_grid(Path("grid.yaml")).then == [["verify", "--model", "C:\\nets\\best.onnx"]]
