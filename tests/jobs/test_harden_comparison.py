import numpy as np
import pytest

from sparsegan.data import ImageSet, Preprocess, Source
from sparsegan.evaluation.recall import find_recall_drops
from sparsegan.jobs.harden_comparison import compare_results


@pytest.mark.parametrize(
    ("image_count", "misclassified_count", "expected"),
    [(400, 96, [1]), (400, 44, []), (4, 1, []), (8, 8, [1])],
)
def test_recall_drop_must_exceed_the_limit_beyond_sampling_error(
    image_count, misclassified_count, expected
):
    labels = np.repeat([1, 0], [image_count, 1000])
    was_correct, is_correct = (
        np.ones(len(labels), bool),
        np.arange(len(labels)) >= misclassified_count,
    )
    assert [x.label for x in find_recall_drops(labels, was_correct, is_correct, 0.1)] == expected


def test_unevaluated_images_never_improve_hardened_accuracy():
    images = ImageSet(Source(["a", "b", "c"], []), range(3), Preprocess())
    common_columns = {
        "index": np.arange(3),
        "label": np.zeros(3, int),
        "prediction": np.zeros(3, int),
    }
    before, after = (
        {**common_columns, "size": np.array(sizes), "error": np.array(sizes) == 0.5}
        for sizes in ([0.5, np.inf, np.inf], [np.inf, 0.5, np.inf])
    )
    comparison = compare_results(
        images, before, after, at=[1], class_names=["ok"], max_recall_drop=1
    )
    row = comparison.entries["before_and_after"][1]
    assert (row["images"], row["before"], row["after"]) == (2, 1, 0.5)
    assert len(comparison.notes) == 2
