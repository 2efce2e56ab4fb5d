"""Runs with another criterion than Misclassification, on models with known minimum sizes."""

import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import task_fixtures
import torch
from helpers import DISABLE_WANDB, read_records, run_command, run_expecting_error
from run_fixtures import ExactAttack
from task_fixtures import MIN_SIZES, Detector, Overshoot, Regressor, Segmenter, save_task_data

import sparsegan
from sparsegan import criteria
from sparsegan.evaluation.stored_metrics import evaluate_stored_requirements
from sparsegan.jobs.attack import AttackJob
from sparsegan.reporting.compare import compare_runs
from sparsegan.reporting.dashboard import _build_summary
from sparsegan.runs.gallery import load_gallery
from sparsegan.utils.errors import UserError

FIXTURES = task_fixtures.__file__
DETECTION = {"criterion": "ObjectVanishing", "annotations": "coco.json", "classes": "classes.txt"}
ROBUST_ACCURACY = {"1": 0.75, "2": 0.5, "4": 0.0}


@pytest.fixture(autouse=True)
def task_data(isolate_working_directory):
    save_task_data()


def evaluate(model, out="run", data="images", attack=None, **options):
    attack = attack or ExactAttack()
    return sparsegan.evaluate(model, data, attack, at=[1, 2, 4], out=out, **options)


def evaluate_gate(run, requirement):
    (outcome,) = evaluate_stored_requirements(run, requirement)
    return outcome


def test_detection_run():
    evaluation = evaluate(f"{FIXTURES}:Detector", **DETECTION)
    summary, results = evaluation
    assert results["size"].tolist() == MIN_SIZES
    assert results["clean_margin"].tolist() == pytest.approx([0.5, 1.5, 3.5, 3.5], abs=1e-4)
    assert (summary["clean_accuracy"], summary["robust_accuracy_at"]) == (1, ROBUST_ACCURACY)
    # One pixel removes every dog, also where it is too few to meet the criterion. COCO samples
    # precision at 101 recall values.
    expected = {"1": 76 / 101 / 2, "2": 51 / 101 / 2, "4": 0}
    assert (summary["clean_map"], summary["map_at"]) == (1, pytest.approx(expected, abs=1e-6))
    assert _build_summary(evaluation.run)["map_at/2"] == summary["map_at"]["2"]
    example = load_gallery(evaluation.run)[-1]
    assert (example.original_caption, example.adversarial_caption) == (
        "<b>cat, dog",
        "no detections",
    )
    is_colored = (example.overlays[..., 0] != example.overlays[..., 2]).any((1, 2))
    assert is_colored.tolist() == [True, False]
    page = Path("run/report.html").read_text()
    assert "miss every annotated object" in page and "&lt;b&gt;cat" in page
    assert "<b>cat" not in page and "Confusion" not in page
    assert sparsegan.verify("run")

    with pytest.raises(UserError, match="transfer supports only classifiers"):
        sparsegan.transfer("run", through="jpeg:90")
    Path("coco.json").write_text(Path("coco.json").read_text().replace("6, 6, 5, 5", "0, 6, 5, 5"))
    mismatches = "\n".join(sparsegan.verify("run").mismatches)
    assert "the annotations have changed" in mismatches and "clean_map is 1.0" in mismatches


def test_segmentation_run_from_the_command_line(capsys):
    arguments = "--data images --annotations maps --at [1,2,4] --out run --attack.budget 100"
    criterion = "--criterion", "SegmentationError", "--criterion.fraction", 0.4
    model = f"{FIXTURES}:Segmenter"
    run_command("attack", "--model", model, *criterion, *arguments.split(), *DISABLE_WANDB)
    assert "make 40% of the pixels wrong" in capsys.readouterr().out
    run = sparsegan.load_run("run").run
    assert run.summary["robust_accuracy_at"] == ROBUST_ACCURACY
    # With a fraction f of the images fooled, the classes have the IoUs 1 / (1 + f) and 1 - f.
    expected = {k: (1 / (2 - x) + x) / 2 for k, x in ROBUST_ACCURACY.items()}
    assert run.summary["miou_at"] == pytest.approx(expected)
    run_command("verify", "run")
    assert "Verified: 4 images, 4 fooled." in capsys.readouterr().out
    assert "the metric is 0.25" in evaluate_gate(run, "miou_at.4>=0.3")["reason"]
    assert evaluate_gate(run, "clean_miou>=0.99")["holds"]
    assert "Audit" in evaluate_gate(run, "miou_at.4>=0.2")["reason"]  # the budget is reduced
    assert "Misclassification" in evaluate_gate(run, "per_class.0.clean_accuracy>0.5")["reason"]


@pytest.mark.parametrize(
    ("model", "criterion", "options", "caption"),
    [
        ("Embedder", criteria.EmbeddingDistance(), {}, "margin 0.5"),
        ("Tagger", criteria.MultiLabelError(), {"label_column": "wet,torn"}, "wet"),
        ("Regressor", criteria.RegressionError(tolerance=1), {"label_column": "angle"}, "0"),
    ],
)
def test_vector_runs(model, criterion, options, caption):
    data = "columns.csv" if options else "images"
    evaluation = evaluate(f"{FIXTURES}:{model}", data=data, criterion=criterion, **options)
    assert evaluation.summary["robust_accuracy_at"] == ROBUST_ACCURACY
    assert evaluation.summary["clean_accuracy"] == (1 if options else None)
    assert load_gallery(evaluation.run)[0].original_caption == caption
    assert sparsegan.verify("run")


def test_own_criterion_is_verified_and_compared():
    criterion = {"class_path": f"{FIXTURES}:Overshoot", "init_args": {"limit": 1}}
    first = evaluate(f"{FIXTURES}:Regressor", criterion=criterion)
    assert first.results["size"].tolist() == MIN_SIZES
    assert sparsegan.verify("run")
    assert sparsegan.verify("run", criterion=Overshoot()).mismatches == [
        "the criterion has changed"
    ]
    second = evaluate(Regressor(), "other", criterion=Overshoot(limit=3))
    comparison = compare_runs([first.run, second.run])
    assert [row["run"] for row in comparison.rows] == ["run", "other"]
    assert "the runs differ in criterion" in comparison.notes[0]

    table = pq.read_table("run/records.parquet")
    index = table.schema.get_field_index("to")
    pq.write_table(
        table.set_column(index, table.field(index), pa.array([b"\1"] * 4, pa.large_binary())),
        "run/records.parquet",
    )
    assert "does not meet the criterion" in "\n".join(sparsegan.verify("run").mismatches)


def test_resuming_needs_the_same_criterion_and_annotations(monkeypatch):
    options = {"criterion": "SegmentationError", "annotations": "maps", "batch_size": 2}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(AttackJob, "write_results", lambda *_: 1 / 0)
        evaluate(Segmenter(), **options)
    completed = pd.read_parquet("run/parts/0.parquet")["seconds"]
    Path("run/parts/1.parquet").unlink()
    with pytest.raises(UserError, match=r"criterion.fraction was 0.5, now 0.1"):
        evaluate(Segmenter(), **options | {"criterion": criteria.SegmentationError(fraction=0.1)})
    with pytest.raises(UserError, match="annotations was"):
        evaluate(Segmenter(), **options | {"annotations": None})
    shutil.move("maps", "moved")
    resumed = evaluate(Segmenter(), **options | {"annotations": "moved"})
    assert resumed.results["seconds"][:2].tolist() == completed.tolist()
    assert read_records("run")["size"].tolist() == MIN_SIZES
    assert resumed.summary["miou_at"]["4"] == 0.25


def test_gates_fail_for_images_that_were_not_evaluated():
    class PartialDetector(Detector):
        def forward(self, images):
            outputs = super().forward(images)
            is_last = (255 * images[:, 0, 0]).round().median(1).values == 3
            scores = outputs["scores"].masked_fill(is_last[:, None, None], torch.nan)
            return {**outputs, "scores": scores}

    Path("images/2.png").write_bytes(b"not an image")
    require = ["clean_map>=0.5", "clean_accuracy>=0.6", "clean_accuracy>=0.5"]
    with pytest.raises(AssertionError, match="could not be evaluated") as failure:
        evaluate(PartialDetector(), require=require, **DETECTION)
    summary, results = failure.value.result
    assert results["status"].tolist() == ["fooled", "fooled", "error", "error"]
    assert [outcome["holds"] for outcome in summary["requirements"]] == [False, False, True]
    assert sparsegan.verify("run", model=PartialDetector())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": None}, "takes its labels from --data"),
        ({"criterion": None, "annotations": None}, "pass --criterion ObjectVanishing"),
        ({"targets": "random"}, "--targets are classes"),
        ({"attack": "JSMA"}, "cannot use ObjectVanishing"),
        ({"require": "miou_at.2>=0.1"}, "no metric miou_at.2"),
        ({"require": "f1_after>=0.1"}, "needs one class per image"),
        ({"require": "clean_map>=0.1", "annotations": None}, "needs labelled data"),
    ],
)
def test_invalid_options_fail_before_the_run(options, message):
    with pytest.raises(UserError, match=message):
        evaluate(Detector(), **DETECTION | options)
    assert not Path("run").exists()


def test_options_of_a_criterion_must_be_storable():
    with pytest.raises(UserError, match="stores the option limit of Overshoot"):
        evaluate(Regressor(), criterion=Overshoot(limit=torch.ones(2, 2)))


def test_other_commands_reject_a_criterion(capsys):
    message = run_expecting_error(capsys, "harden", "--criterion", "ObjectVanishing")
    assert "supports only classifiers" in message
    with pytest.raises(UserError, match="supports only classifiers"):
        sparsegan.harden(Detector(), "images", criterion="ObjectVanishing")
    grid = {"models": {"m": "cifar10-nin"}, "attacks": {"GreedySwap": {}}}
    with pytest.raises(UserError, match="supports only classifiers"):
        sparsegan.grid(grid | {"criterion": "ObjectVanishing"}, "grid")
