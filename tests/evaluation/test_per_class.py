import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from run_fixtures import create_run
from torchmetrics.functional.classification import multiclass_confusion_matrix

from sparsegan.evaluation.per_class import (
    MAX_CONFUSION_CELLS,
    compute_confusion_matrices,
    compute_per_class_metrics,
    make_class_keys,
)
from sparsegan.reporting.classes import build_class_table, build_confusion_matrices
from sparsegan.runs.schema import COLUMNS


def test_known_accuracy_by_class():
    result = create_run([0, 1, 4, 4, 1, 2], "run", labels=[0, 0, 0, 0, 1, 1], at=[1, 3])
    accuracies = {
        name: [metrics["clean_accuracy"], *metrics["robust_accuracy_at"].values()]
        for name, metrics in result.summary["per_class"].items()
    }
    assert accuracies == {"0": [0.75, 0.5, 0.5], "1": [1, 0.5, 0]}
    assert result.summary["confusion_matrix"]["clean"]["counts"] == {
        "0": {"0": 3, "1": 1},
        "1": {"1": 2},
    }
    assert build_class_table(result, 1)[1] == [["1", "2", "100.0%", "50.0%", "0.0%"]]
    assert build_confusion_matrices(result)[1].rows == [("0", [0, 4]), ("1", [2, 0])]
    assert "Confusion matrices" in Path("run/report.html").read_text()


def test_metrics_of_1000_classes_are_bounded():
    labels, predictions = np.random.default_rng(0).integers(1000, size=(2, 20_000))
    table = pd.DataFrame({"label": labels, "clean_prediction": predictions}, columns=list(COLUMNS))
    status = np.where(labels == predictions, "resisted", "misclassified")
    table = table.assign(status=status, prediction=predictions)
    names = [f"class no. {index}" for index in range(1000)]
    matrices = compute_confusion_matrices(table, names)
    expected = multiclass_confusion_matrix(torch.tensor(predictions), torch.tensor(labels), 1000)
    cells = {
        (int(label.split()[-1]), int(prediction.split()[-1])): count
        for label, row in matrices["clean"]["counts"].items()
        for prediction, count in row.items()
    }
    assert all(expected[cell] == count for cell, count in cells.items())
    assert len(cells) == MAX_CONFUSION_CELLS + expected.diagonal().count_nonzero()
    assert sum(cells.values()) + matrices["clean"]["omitted_images"] == len(table)
    per_class = compute_per_class_metrics(table, names, True, [1, 3, 5])
    assert len(per_class) == 1000
    assert len(json.dumps([per_class, matrices])) < 300_000


def test_class_keys_are_unique():
    assert len(set(make_class_keys(["a", "a", "a (1)"]))) == 3
