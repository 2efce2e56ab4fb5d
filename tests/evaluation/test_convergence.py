import pandas as pd
import pytest

from sparsegan.evaluation.convergence import compute_convergence
from sparsegan.runs.schema import COLUMNS


def make_records(success_passes, survivor_passes):
    """Return images that reach size 3 after `success_passes`, and others that stay at size 9."""
    fooled = [
        {"size": 3, "forwards": passes, "improved_at": [2, passes], "improved_to": [9, 3]}
        for passes in success_passes
    ]
    survivors = [
        {"size": 9, "forwards": passes, "improved_at": [2], "improved_to": [9]}
        for passes in survivor_passes
    ]
    table = pd.DataFrame(fooled + survivors, columns=[*COLUMNS, "improved_at", "improved_to"])
    return table.assign(status="fooled", label=0, clean_prediction=0, backwards=0)


@pytest.mark.parametrize(
    ("success_passes", "survivor_passes", "expected_reason"),
    [
        ([20] * 50, [200] * 50, None),
        ([20] * 47 + [150] * 3, [200] * 50, None),
        ([20] * 38 + [150] * 12, [200] * 50, "still_falling"),
        ([20] * 4700 + [150] * 500, [200] * 4800, "still_falling"),
        ([150] * 2, [200] * 4, None),
        ([], [60] * 50, "too_few_passes"),
        ([5] * 50, [], None),
        ([], [], "not_evaluated"),
        # The images that were fooled late had received more passes than most survivors.
        ([20] * 38 + [300] * 12, [200] * 45 + [1000] * 5, None),
        # One survivor with many passes does not hide that the others were still falling.
        ([20] * 38 + [150] * 12, [200] * 49 + [4000], "still_falling"),
    ],
)
def test_convergence_rule(success_passes, survivor_passes, expected_reason):
    table = make_records(success_passes, survivor_passes)
    result = compute_convergence(table, [3], "AnyAttack")["3"]
    assert (result["reason"], result["converged"]) == (expected_reason, expected_reason is None)


def test_projected_drop_is_nelson_aalen_estimate():
    table = make_records([50, 120, 180], [200] * 7)
    results = compute_convergence(table, [1, 3], "AnyAttack")
    assert results["3"]["projected_drop"] == pytest.approx(7 * (1 / 9 + 1 / 8) / 10)
    assert (results["1"]["projected_drop"], results["1"]["survivors"]) == (0, 10)


def test_inconclusive_attack_has_not_converged():
    table = make_records([20], [200] * 29)
    table.loc[1:, ["status", "size", "improved_at", "improved_to"]] = "error", None, None, None
    assert compute_convergence(table, [3], "SparseRS")["3"]["reason"] == "not_evaluated"


def test_random_draws_and_missing_history_never_converge():
    table = make_records([20] * 5, [1000] * 5)
    assert compute_convergence(table, [3], "RandomPixels")["3"]["reason"] == "no_optimization"
    assert compute_convergence(table[list(COLUMNS)], [3], "Audit")["3"]["reason"] == "no_history"
