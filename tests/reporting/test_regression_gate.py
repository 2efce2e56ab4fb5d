import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from run_fixtures import create_run

from sparsegan.attacks import GreedySwap
from sparsegan.reporting import text, verdict
from sparsegan.reporting.compare import compare_runs
from sparsegan.reporting.exports import render_latex
from sparsegan.reporting.regression_gate import list_regressions
from sparsegan.runs.run import Run
from sparsegan.runs.schema import SCHEMA
from sparsegan.utils.errors import ConfigError


@pytest.fixture(scope="module")
def make_run(tmp_path_factory):
    """Return a function that copies one real run, and replaces its records and settings."""
    template = tmp_path_factory.mktemp("template") / "run"
    create_run([1, 9], str(template), GreedySwap(budget=20), at=[3, 5], save_images=False)

    def copy_run(name, sizes, labels=None, passes=500, attack="GreedySwap", **options):
        """A size of 0 is a misclassified image, "nan" and "no_gradient" are errors.

        "nan" has NaN logits, and "no_gradient" has a clean prediction.
        """
        directory = Path(shutil.copytree(template, name))
        rows = []
        for index, (size, label) in enumerate(zip(sizes, labels or [0] * len(sizes), strict=True)):
            row = {"index": index, "checksum": str(index), "label": label, "status": "error"}
            row |= {"forwards": passes, "backwards": 0, "target": options.get("targets")}
            if size != "nan":
                row["clean_prediction"] = row["prediction"] = 1 - label if size == 0 else label
            if size == 0:
                row["status"] = "misclassified"
            elif isinstance(size, int):
                row |= {"status": "fooled", "prediction": 1 - label, "size": size, "pixels": size}
                row |= {"improved_at": [5], "improved_to": [size]}
            rows.append(row)
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), directory / "records.parquet")
        files = {"config.yaml": yaml.safe_load((template / "config.yaml").read_text())}
        files |= {
            x: json.loads((template / x).read_text()) for x in ("summary.json", "manifest.json")
        }
        del files["summary.json"]["metrics_version"]  # so that the metrics are computed on reading
        files["summary.json"]["attack"] = attack
        files["config.yaml"]["targets"] = options.pop("targets", None)
        files["manifest.json"]["identity"]["weights"] = name
        files["manifest.json"]["identity"]["attack"] |= options
        for file_name, content in files.items():
            (directory / file_name).write_text(json.dumps(content))
        return Run(directory)

    return copy_run


def run_gate(*runs, at=()):
    return " ".join(list_regressions({run.directory.name: run for run in runs}, at))


def test_equal_or_better_model_passes(make_run):
    baseline = make_run("baseline", [9] * 15 + [2] * 15)
    later_runs = make_run("equal", [9] * 15 + [2] * 15), make_run("better", [9] * 30)
    assert run_gate(baseline, *later_runs) == ""


@pytest.mark.parametrize(
    ("before", "after", "options", "pattern"),
    [
        ([9] * 30, [9] * 20 + [4] * 10, {}, "less accurate.* at 5 pixels"),
        ([9] * 30, [9] * 10 + ["nan"] * 20, {}, "clean images.* 3 and 5 pixels"),
        ([9] * 30, [9] * 10 + ["no_gradient"] * 20, {}, "less accurate.* 20 images"),
        ([9] * 10 + ["nan"] * 20, [9] * 10 + ["nan"] * 20, {}, "less accurate"),
        ([9] * 10 + ["no_gradient"] * 20, [9] * 10 + [2] * 20, {}, "less accurate"),
        ([9] * 4, [1] * 4, {}, "Too few images"),
        ([9] * 4 + [0] * 26, [1] * 4 + [0] * 26, {}, "Too few images"),
        ([9] * 4 + ["nan"] * 26, [9] * 30, {}, "Too few images"),
        ([9] * 6 + [1] * 4, [1] * 10, {}, "Too few images"),
        ([9] * 30, [9] * 30, {"passes": 20}, "not converged.* 20 passes"),
        ([9] * 30, [9] * 30, {"attack": "RandomPixels"}, "not converged.* --attack Audit"),
        ([9] * 30, [9] * 30, {"attack": "JSMA"}, "JSMA.* --attack Audit"),
    ],
)
def test_gate_fails_closed(make_run, before, after, options, pattern):
    runs = make_run("old", before, **options), make_run("new", after, **options)
    assert re.search(pattern, run_gate(*runs))


def test_regression_in_rare_class_fails_despite_overall_gain(make_run):
    labels = [0] * 40 + [1] * 10
    runs = (
        make_run("old", [0] * 20 + [9] * 30, labels),
        make_run("new", [9] * 40 + [0] * 10, labels),
    )
    assert run_gate(*runs).endswith("old on class 1.")
    _, rows = compare_runs(runs).tables["Accuracy by class, from old to new"]
    assert rows[0][:3] == ["1", "10", "100.0% to 0.0% (worse)"]


def test_collapse_of_a_class_too_rare_for_significance_fails(make_run):
    labels = [0] * 40 + [1] * 4
    runs = (
        make_run("old", [0] * 20 + [9] * 24, labels),
        make_run("new", [9] * 40 + [0] * 4, labels),
    )
    assert run_gate(*runs).endswith("class 1.")
    assert compare_runs(runs).model_pairs[0].format_verdict().endswith("class 1.")


def test_every_run_is_tested_against_first(make_run):
    baseline = make_run("baseline", [9] * 30, budget=999)
    with pytest.raises(ConfigError, match=r"a against baseline.*budget.*999"):
        run_gate(baseline, make_run("a", [1] * 30), make_run("b", [1] * 30))


@pytest.mark.parametrize(
    ("options", "at", "option"),
    [
        ({"targets": 1}, (), "--targets"),
        ({"hidden": True}, (), "--attack.distortion"),
        ({}, (1, 3), "--at 1,3"),
    ],
)
def test_untestable_runs_are_rejected(make_run, options, at, option):
    runs = [make_run(name, [9] * 30, **options) for name in ("old", "new")]
    assert "Runs" in compare_runs(runs, at).tables
    with pytest.raises(ConfigError, match=option):
        run_gate(*runs, at=at)


def test_only_requested_sizes_are_compared(make_run):
    runs = make_run("old", [9] * 30), make_run("new", [4] * 30)
    assert [row["size"] for row in compare_runs(runs, [1]).model_pairs[0].rows] == [0]
    assert run_gate(*runs, at=[3]) == ""
    assert "at 4 pixels" in run_gate(*runs, at=[4])


def test_error_rows_count_as_attack_failures(make_run):
    run = make_run("partial", [2] * 10 + ["no_gradient"] * 20)
    assert "33.3%" in verdict.format_headline(run)
    assert "20 of 30 images" in verdict.format_headline(run)
    assert text.build_accuracy_table(run)[1][1][:2] == ["At 3 pixels", "0.0% to 66.7%†"]
    comparison = compare_runs([run])
    assert comparison.tables["Robust accuracy"][1][0][2] == "0.0% to 66.7%†*"
    assert "\n\\dag{} partial could not evaluate 20 of 30 images." in render_latex(comparison)
