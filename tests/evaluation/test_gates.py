from pathlib import Path

import pandas as pd
import pytest
from helpers import make_attack_arguments, read_summary, run_command, run_expecting_error
from run_fixtures import ExactAttack, create_run

from sparsegan.attacks import Attack, GreedySwap, RandomPixels
from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.cli.attack import parse_attack
from sparsegan.evaluation.gates import evaluate_requirement, validate_requirement
from sparsegan.evaluation.requirements import parse_requirements
from sparsegan.evaluation.summary import RunProtocol
from sparsegan.reporting import verdict
from sparsegan.runs import summary_schema
from sparsegan.runs.run import Run
from sparsegan.runs.schema import COLUMNS
from sparsegan.utils.errors import ConfigError

CLASS_NAMES = ["ok", "crack, v1.2 a/b>5", "unused"]
PROTOCOL = RunProtocol("GreedySwap", {}, "pixels", True, False, False, ANY_SIZE, (3,), CLASS_NAMES)
ROWS = {
    "robust": {"status": "resisted", "clean_prediction": 0, "prediction": 0},
    "fooled": {"status": "fooled", "clean_prediction": 0, "prediction": 1, "size": 2, "pixels": 2},
    "nan": {"status": "error"},
    "inconclusive": {"status": "error", "clean_prediction": 0, "prediction": 0},
    "crack": {"status": "misclassified", "label": 1, "clean_prediction": 0, "prediction": 0},
}


def evaluate_gate(text, protocol=PROTOCOL, passes=500, **counts):
    """Return the outcome of one requirement on `counts[kind]` copies of each row in `ROWS`."""
    defaults = {"label": 0, "forwards": passes, "backwards": 0}
    rows = [defaults | ROWS[kind] for kind, count in counts.items() for _ in range(count)]
    table = pd.DataFrame(rows, columns=list(COLUMNS))
    table["improved_at"] = [[5] if row["status"] == "fooled" else None for row in rows]
    table["improved_to"] = [[2] if row["status"] == "fooled" else None for row in rows]
    (requirement,) = parse_requirements(text)
    validate_requirement(requirement, protocol)
    return evaluate_requirement(requirement, table, protocol)


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [
        ("clean_accuracy>=0.9", 0.4),
        ("clean_accuracy==1", 0.4),
        ("recall_before>=0.9", 0.4),
        ("recall_after>=0.9", 0.4),
        ("robust_accuracy>=0.9", 0.4),
        ("robust_accuracy_at.3>=0.9", 0.4),
        ("per_class.ok.robust_accuracy_at.3>=0.9", 0.4),
        ("per_class.ok.clean_accuracy>=0.9", 0.4),
        ("success_rate<=0.1", 0.6),
        ("success_within.3<=0.1", 0.6),
        ("accuracy_drop<=0.1", 0.6),
        ("fooled<1", 6),
        ("median_size>=5", 1),
    ],
)
def test_error_rows_count_against_model(text, expected_value):
    assert evaluate_gate(text, robust=4)["holds"]
    outcome = evaluate_gate(text, robust=4, nan=6)
    assert (outcome["holds"], outcome["value"]) == (False, pytest.approx(expected_value))
    assert "6 images that could not be evaluated" in outcome["reason"]


def test_error_rows_count_against_attack_in_gate_on_attack():
    assert evaluate_gate("robust_accuracy_at.3<=0.1", fooled=4, inconclusive=6)["value"] == 0.6
    assert evaluate_gate("clean_accuracy==1", fooled=4, inconclusive=6)["holds"]
    assert evaluate_gate("errors==6", fooled=4, nan=6)["holds"]
    assert evaluate_gate("robust_accuracy_at.3>=0.8", robust=9, nan=1)["holds"]


@pytest.mark.parametrize(
    ("text", "claims_robustness"),
    [
        ("robust_accuracy_at.3>=0.4", True),
        ("robust_accuracy_interval_at.3.low>0.1", True),
        ("robust_accuracy==0.5", True),
        ("success_rate<=0.6", True),
        ("mean_pixels>1.5", True),
        ("f1_after>=0.1", True),
        ("per_class.0.robust_accuracy_at.3>=0.4", True),
        ("robust_accuracy_at.3>=0", False),
        ("robust_accuracy_at.3<=0.6", False),
        ("success_rate>=0.4", False),
        ("clean_accuracy>=0.9", False),
    ],
)
def test_only_robustness_claims_need_convergence(text, claims_robustness):
    assert evaluate_gate(text, robust=5, fooled=5)["holds"]
    outcome = evaluate_gate(text, passes=10, robust=5, fooled=5)
    assert outcome["holds"] != claims_robustness
    assert ("--attack Audit --attack.budget 2000" in str(outcome["reason"])) == claims_robustness


def test_gate_that_cannot_fail_does_not_pass():
    text = "robust_accuracy_interval_at.3.high>=0.4"
    assert "too few images" in evaluate_gate(text, robust=3)["reason"]
    assert evaluate_gate(text, robust=30)["holds"]


@pytest.mark.parametrize(
    "changes", [{"targeted": True}, {"hidden": True}, {"attack_options": {"distortion": "sigma"}}]
)
def test_targeted_or_hidden_attack_supports_no_robustness_claim(changes):
    protocol = PROTOCOL._replace(**changes)
    for metric in ("robust_accuracy_at.3>", "target_resistance>", "success_rate<", "mean_size>"):
        with pytest.raises(ConfigError, match="cannot support"):
            evaluate_gate(f"{metric}0.5", protocol, robust=9)
    assert evaluate_gate("clean_accuracy>=0.9", protocol, robust=9)["holds"]
    assert evaluate_gate("success_rate>=0.9", protocol, fooled=9)["holds"]


@pytest.mark.parametrize("name", ["crack, v1.2 a/b>5", "crack", "1"])
def test_class_requirement_accepts_name_or_index(name):
    outcome = evaluate_gate(f"per_class.{name}.clean_accuracy>=0.5", robust=9, crack=1)
    assert (outcome["holds"], outcome["value"]) == (False, 0)


def test_absent_class_fails():
    assert not evaluate_gate("per_class.unused.clean_accuracy>=0", robust=9)["holds"]
    with pytest.raises(ConfigError, match="such as 'ok'"):
        evaluate_gate("per_class.okk.clean_accuracy>=0", robust=9)


@pytest.mark.parametrize("text", ["", "errors<1,", "errors<1 images>2", "per_class.ok>=1,,"])
def test_malformed_requirement_is_rejected(text):
    with pytest.raises(ConfigError, match="Expected a requirement"):
        parse_requirements(text)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--require a>1 --require=b>2 --require+ c>3", ["a>1", "b>2", "c>3"]),
        ("--require a>1 --config none.yaml", ["a>1"]),
        ("--config gate.yaml --require [a>1,b>2] --config none.yaml", ["z>0", "a>1", "b>2"]),
        ("--config gate.yaml --require null --require a>1", ["a>1"]),
        ("--config gate.yaml --require null", None),
    ],
)
def test_require_options_accumulate(arguments, expected):
    Path("gate.yaml").write_text("require: z>0")
    Path("none.yaml").write_text("require: null")
    assert parse_attack(arguments.split()).settings.require == expected


def test_unsupported_gate_is_rejected_before_attack(data, capsys):
    for options, message in {
        "--targets 1 --require robust_accuracy_at.3>=0.5": "--targets",
        "--attack.distortion sigma --require success_rate<=0.5": "--attack.distortion",
        "--require per_class.9.clean_accuracy>=0.5": "exactly one class",
        "--require per_class.0.clean_acuracy>=0.5": "Did you mean clean_accuracy",
    }.items():
        assert message in run_expecting_error(
            capsys, *make_attack_arguments(data, "run", *options.split())
        )
    assert not Path("run").exists()


class StalledAttack(Attack):
    """Converges after 110 passes on a perturbation that cannot succeed."""

    white_box = False

    def search(self, problem):
        images = problem.clean.clone()
        images[..., -1] = 10
        indices = problem.attackable_mask.nonzero()[:, 0]
        for _ in range(110):
            problem.evaluate(indices, images[indices])


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (StalledAttack(), "too weak with these options: the default attack on 4 images"),
        (RandomPixels(budget=4), "does not optimize"),
        (GreedySwap(budget=4), "could not be evaluated"),
    ],
    ids=["stalled", "random", "small budget"],
)
def test_weak_attack_does_not_pass_gate(attack, message):
    with pytest.raises(AssertionError, match=message):
        create_run([9] * 4, "run", attack, require="robust_accuracy_at.10>=0.5")


def test_true_claim_passes_with_default_or_checked_attack():
    options = {"at": 3, "require": "robust_accuracy_at.3>=0.5"}
    default = create_run([2, 9, 9, 9], "default", GreedySwap(), **options)
    assert default.summary["converged"]
    assert "has converged" in verdict.collect_findings(default)["Convergence"]
    create_run([2, 9, 9, 9], "checked", StalledAttack(), **options)
    (outcome,) = read_summary("checked")["requirements"]
    assert outcome["reference_check"] == {"images": 4, "value": 0.75, "holds": True}


def test_nonconvergence_is_reported_in_summary_terminal_and_html(data, capsys):
    run_command(*make_attack_arguments(data, "run", "--attack.budget", 8, "--attack.eps", 20))
    assert read_summary("run")["converged"] is False
    for output in (capsys.readouterr().out, Path("run/report.html").read_text()):
        assert "has not converged" in output


def test_targeted_run_reports_target_resistance():
    targeted = create_run([1, 4], "run", ExactAttack(), targets=1, at=3)
    metrics = targeted.summary
    assert (metrics["robust_accuracy"], metrics["robust_accuracy_at"]) == (None, {})
    assert metrics["target_resistance_at"] == {"3": 0.5}
    assert metrics["per_class"]["0"]["target_resistance_at"] == {"3": 0.5}
    assert "reach the target class 1" in verdict.format_headline(Run("run"))
    assert "Robust accuracy" not in Path("run/report.html").read_text()


@pytest.mark.parametrize("targets", [None, 1])
def test_summary_matches_schema(targets):
    create_run([1, 4], "run", ExactAttack(), targets=targets, at=3, require="errors<1")
    summary = read_summary("run")
    (outcome,) = summary["requirements"]
    for schema, value in (
        (summary_schema.RunSummary, summary),
        (summary_schema.PreflightReport, summary["preflight"]),
        (summary_schema.ConvergenceResult, summary["convergence"]),
        (summary_schema.ClassMetrics, summary["per_class"]["0"]),
        (summary_schema.RandomBaseline, summary["random_defects"]),
        (summary_schema.RequirementOutcome, outcome),
    ):
        assert schema.__required_keys__ <= value.keys() <= schema.__annotations__.keys()
