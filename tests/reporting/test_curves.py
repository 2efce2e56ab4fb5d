import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from sparsegan.attacks.sizes import ANY_SIZE, make_single_size_range
from sparsegan.reporting.curves import count_robust_images, plot_accuracy_curves
from sparsegan.runs.schema import COLUMNS

OUTCOMES = st.integers(1, 30) | st.sampled_from(["resisted", "misclassified", "error"])


def make_records(outcomes):
    """Each outcome is the size of a successful perturbation, or a status."""
    rows = [
        {"status": "fooled", "size": x} if isinstance(x, int) else {"status": x} for x in outcomes
    ]
    return pd.DataFrame(rows, columns=list(COLUMNS)).assign(label=0).astype({"size": "Int64"})


@given(st.lists(OUTCOMES, min_size=1, max_size=12), st.integers(1, 30))
def test_robust_count_includes_resisted_and_larger_perturbations(outcomes, size):
    expected_count = sum(x == "resisted" or (isinstance(x, int) and x > size) for x in outcomes)
    (count,), total = count_robust_images(make_records(outcomes), [size])
    assert (count, total) == (expected_count, len(outcomes) - outcomes.count("error"))


def test_accuracy_curve_covers_only_tested_sizes():
    records = make_records([2, 7, 9, "resisted"])
    runs = {"from 5": (records, ANY_SIZE[4:]), "fixed": (records, make_single_size_range(7))}
    step_line, point_line = plot_accuracy_curves(runs, "pixels").axes[0].lines
    assert step_line.get_xydata()[0].tolist() == [5, 0.75]
    assert point_line.get_xydata().tolist() == [[7, 0.5]]
