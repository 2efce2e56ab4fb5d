from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import make_images
from scipy.stats import binomtest
from skimage.metrics import peak_signal_noise_ratio
from torchmetrics.functional import classification

from sparsegan.evaluation import Outcomes, RobustnessMetrics
from sparsegan.evaluation.recall import compute_balanced_accuracy, count_confusions
from sparsegan.evaluation.statistics import (
    compute_macro_scores,
    compute_median,
    compute_wilson_interval,
)
from sparsegan.evaluation.stored_metrics import _compute_version_1_metrics
from sparsegan.evaluation.summary import summarize_records
from sparsegan.runs.migrations import upgrade_table
from sparsegan.runs.records import measure_rows
from sparsegan.runs.schema import COLUMNS


def make_records(outcomes, **columns):
    """Return a record for each pixel count (a fooled image) or status name in `outcomes`."""
    rows = [
        {"status": x} if isinstance(x, str) else {"status": "fooled", "pixels": x} for x in outcomes
    ]
    frame = pd.DataFrame(rows, columns=list(COLUMNS))
    clean_predictions = frame["status"].map(
        {"fooled": 0, "resisted": 0, "skipped": 0, "misclassified": 1}
    )
    defaults = {
        "label": 0,
        "clean_prediction": clean_predictions,
        "prediction": 0,
        "size": frame["pixels"],
    }
    return frame.assign(**{**defaults, **columns})


def test_rates_exclude_unreadable_images():
    summary = summarize_records(
        make_records(["misclassified"] * 2 + [1] * 4 + ["resisted"] * 4 + ["error"])
    )
    assert (summary["clean_accuracy"], summary["success_rate"], summary["robust_accuracy"]) == (
        0.8,
        0.5,
        0.4,
    )
    assert (
        summary["images"],
        summary["errors"],
        summary["accuracy_drop"],
        summary["median_pixels"],
    ) == (11, 1, 0.4, None)
    assert summary["success_interval"] == pytest.approx([0.2152, 0.7848], abs=1e-4)


def test_failure_counts_as_infinite_size():
    summary = summarize_records(make_records([1, 3, 7, "resisted"]))
    assert [summary["success_within"][k] for k in ("1", "3", "10")] == [0.25, 0.5, 0.75]
    assert (summary["median_pixels"], summary["mean_pixels"]) == (5, 11 / 3)


def test_median_interval_uses_binomial_order_statistics():
    assert summarize_records(make_records(range(1, 101)))["median_interval"] == [40, 61]
    assert summarize_records(make_records([1] * 5 + ["resisted"]))["median_interval"] == [1, None]
    assert summarize_records(make_records(range(1, 6)))["median_interval"] is None


def test_rate_over_no_images_is_null():
    summary = summarize_records(make_records(["misclassified"]))
    assert (summary["clean_accuracy"], summary["success_rate"], summary["mean_pixels"]) == (
        0,
        None,
        None,
    )
    assert summarize_records(make_records(["error"]))["clean_accuracy"] is None


def test_macro_scores():
    labels = [0, 0, 1, 1]
    summary = summarize_records(
        make_records(
            [1, "resisted", 1, "resisted"],
            label=labels,
            clean_prediction=labels,
            prediction=[1, 0, 900, 1],
        )
    )
    assert summary["f1_before"] == 1
    assert [summary[f"{x}_after"] for x in ("precision", "recall", "f1")] == pytest.approx(
        [0.75, 0.5, 7 / 12]
    )


@given(st.lists(st.integers(1, 9) | st.sampled_from(["resisted", "misclassified"]), min_size=2))
def test_batched_metrics_equal_summary(outcomes):
    metrics = RobustnessMetrics()
    for batch in (outcomes[:1], outcomes[1:]):
        metrics.update(Outcomes.of_table(make_records(batch)))
    computed, summary = metrics.compute(), summarize_records(make_records(outcomes))
    for name in ("images", "clean_accuracy", "robust_accuracy", "success_rate", "mean_size"):
        assert (
            computed[name].isnan()
            if summary[name] is None
            else computed[name] == pytest.approx(summary[name])
        )
    assert summary["robust_accuracy"] + summary["accuracy_drop"] == pytest.approx(
        summary["clean_accuracy"]
    )


def test_unevaluated_image_is_never_robust():
    rows = make_records(
        [1, "resisted", "error", "skipped", "misclassified"], clean_prediction=[0] * 4 + [1]
    )
    summary = summarize_records(rows)
    assert (summary["clean_accuracy"], summary["robust_accuracy"], summary["success_rate"]) == (
        0.8,
        1 / 3,
        1 / 3,
    )
    assert summary["recall_after"] == pytest.approx(1)
    inconclusive = summarize_records(rows[2:])
    assert (inconclusive["clean_accuracy"], inconclusive["robust_accuracy"]) == (2 / 3, None)
    assert summarize_records(rows[4:])["robust_accuracy"] == 0


@pytest.mark.parametrize("seed", range(5))
def test_classification_metrics_match_torchmetrics(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (60,), generator=generator)  # class 5 is only predicted
    predictions = torch.randint(1, 6, (60,), generator=generator)  # class 0 is never predicted
    expected = {
        name: function(predictions, labels, 6, average="none")[labels.unique()].mean().item()
        for name, function in (
            ("precision", classification.multiclass_precision),
            ("recall", classification.multiclass_recall),
            ("f1", classification.multiclass_f1_score),
        )
    }
    assert compute_macro_scores(predictions, labels) == pytest.approx(expected)
    balanced_accuracy = compute_balanced_accuracy((predictions == labels).numpy(), labels.numpy())
    assert balanced_accuracy == pytest.approx(expected["recall"])
    counts = count_confusions(labels.numpy(), predictions.numpy(), range(6))
    matrix = [[counts.get(row, {}).get(column, 0) for column in range(6)] for row in range(6)]
    assert matrix == classification.multiclass_confusion_matrix(predictions, labels, 6).tolist()


@given(st.lists(st.sampled_from([1.0, 2.0, 7.0, np.inf]), min_size=1))
def test_median_matches_numpy(values):
    assert compute_median(torch.tensor(values)) == np.median(values)


@given(st.integers(0, 200), st.integers(0, 200))
def test_wilson_interval_matches_scipy(count, remainder):
    total = max(count + remainder, 1)
    expected = binomtest(count, total).proportion_ci(method="wilson")
    assert compute_wilson_interval(count, total) == pytest.approx(list(expected), abs=1e-12)


def test_image_on_which_model_raised_is_attack_failure():
    rows = make_records([1, "error", "error"], checksum=["a", "b", None], forwards=[5, None, None])
    assert (summarize_records(rows)["attacked"], summarize_records(rows)["success_rate"]) == (
        2,
        0.5,
    )
    run = SimpleNamespace(results=rows, unit="pixels", reported_sizes=())
    assert _compute_version_1_metrics(run, labelled=True)["success_rate"] == 1


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("target", [None, 1])
def test_metric_name_depends_on_attack(target, hidden):
    metrics = RobustnessMetrics(at=[1], hidden=hidden)
    metrics.update(Outcomes.of_table(make_records([1, "resisted"], target=target)))
    name = "target_resistance" if target else "robust_accuracy"
    reported = {
        key: value
        for key, value in metrics.compute().items()
        if key.startswith(("robust", "target")) and not value.isnan()
    }
    assert reported == ({} if hidden else {name: 0.5, f"{name}_at/1": 0.5})


def test_format_1_excludes_error_rows_from_clean_accuracy():
    rows = make_records([1, "error", "misclassified"], clean_prediction=[0, 0, 1])
    assert [summarize_records(upgrade_table(rows, n))["clean_accuracy"] for n in (1, 2)] == [
        1 / 2,
        2 / 3,
    ]


def test_size_uses_unit_and_pixels_does_not():
    summary = summarize_records(
        make_records([12, 24, 36, 48, 60, 72], size=[1, 2, 3, 4, 5, 6]), "rows"
    )
    assert (summary["unit"], summary["median_size"], summary["mean_size"]) == ("rows", 3.5, 3.5)
    assert (summary["median_pixels"], summary["mean_pixels"]) == (42, 42)
    assert (summary["success_within"]["3"], summary["median_interval"]) == (0.5, [1, 6])


def test_unlabelled_data_has_no_accuracy():
    summary = summarize_records(make_records([1, "resisted"]), labelled=False)
    scores = [
        f"{x}_{stage}" for x in ("precision", "recall", "f1") for stage in ("before", "after")
    ]
    assert [summary[name] for name in ("clean_accuracy", *scores)] == [None] * 7
    assert summary["success_rate"] == 0.5


def test_perturbation_measurements():
    before = make_images(1, (3, 16, 16))
    after = before.clone()
    after[0, :2, 8, 8] += torch.tensor([30, 40], dtype=torch.uint8)
    (measurements,) = measure_rows(before, after)
    assert (measurements["pixels"], measurements["values"], measurements["linf"]) == (1, 2, 40)
    assert measurements["l2"] == pytest.approx(50 / 255)
    assert measurements["psnr"] == pytest.approx(
        peak_signal_noise_ratio(np.array(before), np.array(after))
    )
    assert 0.99 < measurements["ssim"] < 1
