import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, multinomial, norm

from sparsegan.evaluation.paired import compute_paired_accuracy, compute_paired_class_accuracy
from sparsegan.evaluation.statistics import compute_mcnemar_p_value, compute_paired_interval

SIZES = st.sampled_from([0, 1, 3, 8, math.inf, math.nan])


def test_known_contingency_table():
    before = [2] * 10 + [9] * 2 + [0, math.inf, math.nan]
    after = [9] * 10 + [2] * 2 + [1, math.inf, 9]
    clean, at_five = compute_paired_accuracy(before, after, [5])
    assert (clean["images"], clean["before"], clean["after"]) == (14, 13 / 14, 1)
    assert (at_five["before"], at_five["after"], at_five["gained"], at_five["lost"]) == (
        3 / 14,
        11 / 14,
        10,
        2,
    )
    assert at_five["p"] == pytest.approx(binomtest(2, 12).pvalue)
    assert at_five["significant"]
    assert not compute_paired_accuracy(before, after, [5, 20])[1][
        "significant"
    ]  # after Holm's correction for two sizes


@given(st.lists(st.tuples(SIZES, SIZES)))
def test_swapping_arguments_swaps_discordant_counts(pairs):
    before, after = np.array(pairs).reshape(-1, 2).T
    rows = compute_paired_accuracy(before, after, [1, 5])
    json.dumps(rows, allow_nan=False)
    for row, swapped in zip(rows, compute_paired_accuracy(after, before, [1, 5]), strict=True):
        assert (row["p"], row["gained"]) == (swapped["p"], swapped["lost"])
        assert not row["images"] or row["interval"][0] <= row["change"] <= row["interval"][1]


def test_false_positive_rate_is_at_most_significance_level():
    draws = np.random.default_rng(0).geometric(0.2, (200, 2, 100))
    false_positives = [
        any(x["significant"] for x in compute_paired_accuracy(*pair, [1, 3, 5, 10]))
        for pair in draws
    ]
    assert np.mean(false_positives) <= 0.05


@given(st.integers(0, 60), st.integers(0, 60))
def test_mcnemar_p_value_matches_scipy(gained, lost):
    expected = binomtest(gained, gained + lost).pvalue if gained + lost else 1
    assert compute_mcnemar_p_value(gained, lost) == pytest.approx(expected)


def test_paired_interval_is_wald_interval_of_smoothed_counts():
    """Agresti and Min add 0.5 to each cell of the 2 x 2 table."""
    counts, contrast = np.array([10.5, 2.5, 39]), np.array([1, -1, 0])
    total = 52
    distribution = multinomial(total, counts / total)
    standard_error = np.sqrt(contrast @ distribution.cov() @ contrast) / total
    expected = norm.interval(0.95, contrast @ counts / total, standard_error)
    assert compute_paired_interval(10, 2, 50) == pytest.approx(expected, abs=1e-5)


def test_class_p_values_are_corrected_over_classes_and_sizes():
    rows = compute_paired_class_accuracy([9] * 16, [9] * 8 + [0] * 8, [0] * 8 + [1] * 8, [1, 5])
    p_value = binomtest(0, 8).pvalue
    assert [row["corrected_p"] for row in rows[0]] == [1, 1, 1]
    assert [row["corrected_p"] / p_value for row in rows[1]] == pytest.approx([2, 4, 4])
