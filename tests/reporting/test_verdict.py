import re
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    make_attack_arguments,
    read_summary,
    run_attack,
    run_command,
    run_expecting_error,
)
from run_fixtures import create_run

from sparsegan.attacks import GreedyFool, GreedySwap, SparseRS
from sparsegan.reporting import text, verdict
from sparsegan.runs.gallery import load_gallery


def test_verdict_on_known_sizes():
    min_sizes, labels = [0, 0, 1, 2, 2, 2, 3, 6, 7, 8, 8, 9], [0] * 2 + [1] * 5 + [0] * 5
    run = create_run(min_sizes, "run", labels=labels)
    assert run.summary["robust_accuracy_at"] == {"1": 9 / 12, "3": 5 / 12, "5": 5 / 12, "10": 0}
    assert text.build_accuracy_table(run)[1][:2] == [
        ["Clean", "83.3% (55.2% to 95.3%)", ""],
        ["At 1 pixel", "75.0% (46.8% to 91.1%)", "NO"],
    ]
    assert run.summary["median_size"] == 4.5
    assert "100.0% of 10" in verdict.format_headline(run)
    assert dict(text.build_metric_table(run)[1])["Median pixels"] == "4.5 (2 to 8)"
    page = Path("run/report.html").read_text()
    assert re.findall(r"median\D{,12}([\d.]+) pixels", page) == ["4.5"]
    findings = verdict.collect_findings(run)
    assert re.findall(r"class (\d)", findings["Vulnerable classes"]) == ["1", "0"]
    assert "significant" not in findings["Vulnerable classes"]
    assert "10 images, against 50.0%" in findings["Random defects"]
    assert run.summary["random_defects"]["median_size"] > run.summary["median_size"]
    assert findings["Visibility"].startswith("High")
    assert (len(run.list_passes_to_size(2)), len(run.list_passes_to_size(9))) == (4, 10)
    for example in load_gallery(run):
        (_, original), (_, adversarial) = example.render_zoomed_crops()
        assert np.asarray(adversarial).max() > 100 > np.asarray(original).max()


def test_low_visibility_and_insignificant_class_differences():
    run = create_run([0.51] * 9 + [0.53], "run", GreedyFool(eps=3), [0, 1] * 5)
    findings = verdict.collect_findings(run)
    assert findings["Visibility"].startswith("Low")
    assert "not statistically significant" in findings["Vulnerable classes"]


def test_fixed_size_attack_reports_only_its_size():
    run = create_run([1, 40], "run", SparseRS(pixels=4, budget=30), at=[1, 4, 5])
    assert run.summary["robust_accuracy_at"] == {"4": 0.5}
    assert "1 and 5 pixels" in run.summary["warnings"][0]
    assert "4 pixels" in verdict.collect_caveats(run)["Tested sizes"]
    names = [name for name, _ in text.build_metric_table(run)[1]]
    assert "Median pixels" not in names and not any("within" in name for name in names)


def test_median_is_upper_bound_when_attack_stops_early():
    run = create_run([2, 3, 3], "run", GreedySwap(budget=40), at=5)
    metrics = dict(text.build_metric_table(run)[1])
    assert metrics["Median pixels"] == f"at most {run.summary['median_size']:g}"
    assert f"{metrics['Median pixels']} pixels" in verdict.format_headline(run)
    assert "5 pixels" in verdict.collect_caveats(run)["Tested sizes"]
    assert "Success rate within 10 / 100 pixels" in metrics


def test_class_with_zero_recall_is_reported():
    run = create_run([0] * 5 + [2] * 5, "run", labels=[1] * 5 + [0] * 5)
    assert re.findall(r"class (\d)", verdict.collect_caveats(run)["Zero recall"]) == ["1"]


def test_requirement_sets_exit_status(data, capsys):
    run_attack(data, "passed", "--require", "robust_accuracy_at.7<=100%,clean_accuracy==1")
    assert "7" in read_summary("passed")["robust_accuracy_at"]
    with pytest.raises(SystemExit, match="3"):
        run_attack(data, "failed", "--require", "robust_accuracy_at.20>=0.9")
    assert "robust_accuracy_at.20>=0.9" in capsys.readouterr().err
    (outcome,) = read_summary("failed")["requirements"]
    assert not outcome["holds"] and outcome["value"] < 0.9
    run_command("verify", "failed")
    with pytest.raises(AssertionError, match="median_size>1"):
        create_run([1], "python", require="median_size>1")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--require robust_acuracy_at.5>=0.4", "robust_accuracy_at.5"),
        ("--require robust_accuracy_at.5>=40", "40%"),
        ("--require robust_accuracy_at.5", "quote"),
        ("--require robust_accuracy_at.5>0 --attack SparseRS --attack.pixels 3", "5 pixels"),
        ("--require median_size>=4 --at 5", "robust_accuracy_at.K"),
        ("--at [0,1]", "[0, 1]"),
    ],
)
def test_invalid_requirement_is_rejected_before_attack(data, capsys, arguments, expected):
    command = make_attack_arguments(data, "run", *arguments.split())
    assert expected in run_expecting_error(capsys, *command)
    assert not Path("run").exists()
