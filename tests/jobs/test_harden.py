import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import model_fixtures
import numpy as np
import pytest
import torch
from helpers import (
    DISABLE_WANDB,
    SMALL_CNN_SPEC,
    make_train_arguments,
    read_summary,
    run_attack,
    run_command,
    run_expecting_error,
    save_npz,
)
from safetensors.torch import load_file

from sparsegan.config import ModelOptions
from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.data.images import to_pil_image
from sparsegan.evaluation.training_overlap import exclude_training_images, find_weights_file
from sparsegan.models import load_model
from sparsegan.runs.tracking import SafeWandbLogger
from sparsegan.training import AdversarialTraining
from sparsegan.utils.weights import hash_weights


def make_harden_arguments(data, *options, model=SMALL_CNN_SPEC):
    defaults = "--pixels 2 --batch_size 4 --trainer.max_steps 4 --attack.budget 10 --out run"
    defaults += " --check_budget 10 --trainer.val_check_interval 1"
    return ["harden", "--model", model, "--data", data, *defaults.split(), *DISABLE_WANDB, *options]


def build_columns(image_count, *accuracies):
    names = "accuracy", "robust_accuracy", "own_attack_accuracy"
    masks = (torch.arange(image_count) < accuracy * image_count for accuracy in accuracies)
    return dict(zip(names, masks, strict=True))


def run_until_step(step, arguments, monkeypatch):
    def send_sigterm(self, trainer, *_):
        if trainer.global_step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        target = "sparsegan.jobs.training_callbacks.TrainingProgress.on_train_batch_end"
        patch.setattr(target, send_sigterm)
        run_command(*arguments)
    assert torch.load("run/last.ckpt")["global_step"] == step


@pytest.fixture
def mock_checks(monkeypatch):
    """Replace the held-out attack. `robust_accuracy` and `weight_hashes` are keyed by step."""
    checks = SimpleNamespace(robust_accuracy={}, weight_hashes={})

    def evaluate_images(self, images, labels):
        checks.weight_hashes[self.global_step] = hash_weights(self.model.net)
        return build_columns(len(images), 1, checks.robust_accuracy.get(self.global_step, 0), 1)

    monkeypatch.setattr(AdversarialTraining, "evaluate_images", evaluate_images)
    return checks


def save_test_images(count, path="test.npz"):
    images, labels = model_fixtures.make_labelled_images(
        model_fixtures.build_small_cnn(), count, seed=5
    )
    np.savez(path, x=images.permute(0, 2, 3, 1).numpy(), y=labels.numpy())
    return path


def load_hardened_model(run_directory="run", model=SMALL_CNN_SPEC):
    return load_model(model, ModelOptions(weights=run_directory))


def test_best_checkpoint_is_exported_as_state_dict(data, mock_checks, capsys):
    mock_checks.robust_accuracy[2] = 1
    run_command(*make_harden_arguments(data))
    output = capsys.readouterr()
    assert "overfit" in output.out + output.err
    assert f"--model {SMALL_CNN_SPEC} --weights run" in output.out
    assert read_summary("run")["kept_step"] == 2
    assert read_summary("run")["training_passes"] == 4 * 4 * 5
    assert [row["size"] for row in read_summary("run")["before_and_after"]] == [0, 1, 2]
    user_model = model_fixtures.build_small_cnn()
    user_model.load_state_dict(load_file("run/weights.safetensors"))
    assert (
        hash_weights(user_model)
        == hash_weights(load_hardened_model().net)
        == mock_checks.weight_hashes[2]
        != mock_checks.weight_hashes[4]
    )
    assert "--weights run" in run_expecting_error(
        capsys, "attack", "--model", "run", "--data", data
    )


def test_original_weights_are_exported_without_improvement(data, mock_checks):
    mock_checks.robust_accuracy[0] = 1
    run_command(*make_harden_arguments(data))
    assert hash_weights(load_hardened_model().net) == hash_weights(model_fixtures.build_small_cnn())
    assert any("unchanged" in note for note in read_summary("run")["notes"])


def test_checkpoint_with_net_accuracy_loss_is_rejected(data, monkeypatch, capsys):
    def evaluate_images(self, images, labels):
        clean, robust = (0.25, 0.25) if self.global_step else (1, 0)
        return build_columns(len(images), clean, robust, robust)

    monkeypatch.setattr(AdversarialTraining, "evaluate_images", evaluate_images)
    run_command(*make_harden_arguments(data, "--held_out", 4))
    assert hash_weights(load_hardened_model().net) == hash_weights(model_fixtures.build_small_cnn())
    assert "--weights run" not in capsys.readouterr().out


def test_resume_restores_best_checkpoint(data, mock_checks, monkeypatch, capsys):
    mock_checks.robust_accuracy[1] = 1
    run_command(*make_harden_arguments(data, "--out", "uninterrupted"))
    final_hash = mock_checks.weight_hashes.pop(4)
    run_until_step(2, make_harden_arguments(data), monkeypatch)
    assert "lr was" in run_expecting_error(capsys, *make_harden_arguments(data, "--lr", 0.5))
    run_command(*make_harden_arguments(data))
    assert mock_checks.weight_hashes[4] == final_hash
    assert hash_weights(load_hardened_model()) == hash_weights(load_hardened_model("uninterrupted"))
    assert {**read_summary("run"), "weights": 0} == {**read_summary("uninterrupted"), "weights": 0}


def test_comparison_equals_attack_command(data):
    test_data = save_test_images(8)
    run_command(
        *make_harden_arguments(
            data, "--test_data", test_data, "--lr", 0.1, "--trainer.val_check_interval", 4
        )
    )
    rows = read_summary("run")["before_and_after"]
    for stage, weights_option in ("before", []), ("after", ["--weights", "run"]):
        options = ["--at", "[1,2]", "--attack.budget", "10", "--check_accuracy", "false"]
        run_attack(test_data, stage, *options, *weights_option)
        attack_summary = read_summary(stage)
        expected = [
            attack_summary["clean_accuracy"],
            *attack_summary["robust_accuracy_at"].values(),
        ]
        assert [row[stage] for row in rows] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("names", "options", "uses_test_split"),
    [
        (("x_test", "y_test"), (), True),
        (("x_test",), (), False),
        (("x_test", "y_test"), ("--split", "train"), False),
    ],
)
def test_labelled_test_split_is_default_test_data(
    data, mock_checks, names, options, uses_test_split, capsys
):
    arrays = list(np.load(data).values())
    test_data = dict(zip(names, (array[:5] for array in arrays), strict=False))
    np.savez("both.npz", x_train=arrays[0][5:], y_train=arrays[1][5:], **test_data)
    run_command(*make_harden_arguments("both.npz", *options))
    assert read_summary("run")["before_and_after"][0]["images"] == (5 if uses_test_split else 1)
    assert any("--test_data" in note for note in read_summary("run")["notes"]) != uses_test_split
    assert ("test split" in capsys.readouterr().err) == (len(names) == 1)


def test_invalid_input_is_rejected_before_writing(data, capsys):
    np.savez("unlabelled.npz", x=model_fixtures.make_images(12).numpy())
    Path("frozen.py").write_text("def build():\n    return lambda x: x.mean((2, 3)).repeat(1, 2)\n")
    cases = {
        "labelled --data": make_harden_arguments("unlabelled.npz"),
        "is the training data": make_harden_arguments(data, "--test_data", data),
        "--held_out": make_harden_arguments(data, "--held_out", 11),
        "--pixels must be in [1, 72]": make_harden_arguments(data, "--pixels", 100),
        "no trainable": make_harden_arguments(data, model="frozen.py:build"),
        "max_recall_drop must be in": make_harden_arguments(data, "--max_recall_drop", 10),
        "also training or held-out": make_harden_arguments(
            data, "--test_data", save_npz("copies.npz", 8)
        ),
        "--trainer.precision": make_harden_arguments(data, "--trainer.precision", "bf16-true"),
    }
    for message, case in cases.items():
        assert message in run_expecting_error(capsys, *case)
    assert not Path("run").exists()


def test_checkpoint_with_minority_recall_drop_is_rejected(mock_checks, monkeypatch):
    images, labels = model_fixtures.make_labelled_images(model_fixtures.build_small_cnn(), 400)
    is_kept = (labels != 3) | ((labels == 3).cumsum(0) <= 16)
    np.savez("d.npz", x=images[is_kept].permute(0, 2, 3, 1).numpy(), y=labels[is_kept].numpy())
    mock_checks.robust_accuracy.update({1: 0.5, 3: 1})

    def suppress_class(self, *_):
        if self.global_step == 2:
            self.model.net[-1].bias.data[3] -= 100

    monkeypatch.setattr(AdversarialTraining, "on_before_zero_grad", suppress_class)
    options = "--lr", 1e-6, "--trainer.max_steps", 3, "--held_out", 12, "--test_limit", 4
    run_command(*make_harden_arguments("d.npz", *options))
    assert read_summary("run")["kept_step"] == 1
    assert any(re.search("class 3 .*100%.* 0%", note) for note in read_summary("run")["notes"])
    run_command(
        *make_harden_arguments("d.npz", *options, "--max_recall_drop", 1, "--out", "lenient")
    )
    assert read_summary("lenient")["kept_step"] == 3


def test_summary_report_and_checksums_cover_the_classes_and_images(data, mock_checks):
    Path("classes.txt").write_text("<b>\nsecond\nthird\nfourth\n")
    run_command(*make_harden_arguments(data, "--test_limit", 4, "--classes", "classes.txt"))
    summary = read_summary("run")
    for stage in ("before", "after"):
        classes = summary["per_class"].values()
        totals = [
            sum(x["images"] * x[stage]["clean_accuracy"] for x in classes),
            sum(x["images"] * x[stage]["robust_accuracy_at"]["2"] for x in classes),
            sum(row.get(name, 0) for name, row in summary["confusion"][stage].items()),
        ]
        rows = summary["before_and_after"]
        assert totals == pytest.approx([4 * rows[index][stage] for index in (0, 2, 0)])
    report = Path("run/report.html").read_text()
    assert "<b>" not in report
    assert all(name.replace("<b>", "&lt;b&gt;") in report for name in summary["per_class"])
    images = ImageSet(open_source(str(data)), range(12), Preprocess())
    assert len(exclude_training_images(find_weights_file(SMALL_CNN_SPEC, "run"), images)) == 4
    run_command(
        *make_harden_arguments(
            save_test_images(12), "--weights", "run", "--out", "twice", "--lr", 1e-6
        )
    )
    assert len(exclude_training_images(find_weights_file(SMALL_CNN_SPEC, "twice"), images)) == 4


def test_weak_attack_is_followed_by_the_check_attack(data, mock_checks):
    options = "--test_data", save_test_images(8), "--at", 2, "--check_budget", 60
    run_command(*make_harden_arguments(data, *options, "--attack.budget", 60, "--out", "strong"))
    run_command(*make_harden_arguments(data, *options, "--attack.kappa", 1000))
    assert read_summary("strong")["attacks"] == ["GreedySwap"]
    assert len(read_summary("run")["attacks"]) == 2
    assert read_summary("run")["before_and_after"] == read_summary("strong")["before_and_after"]
    assert read_summary("run")["before_and_after"][1]["before"] < 1


def test_unreadable_test_images_are_reported(data, mock_checks):
    images, labels = model_fixtures.make_labelled_images(
        model_fixtures.build_small_cnn(), 9, seed=5
    )
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"test/{label}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(path := Path(f"test/{label}/{index}.png"))
    path.write_bytes(path.read_bytes()[:60])
    run_command(*make_harden_arguments(data, "--test_data", "test"))
    assert read_summary("run")["before_and_after"][0]["images"] == 8
    assert read_summary("run")["test_errors"] == {"unreadable": 1, "before": 0, "after": 0}
    assert any(
        "cannot be read" in note and "8.png" in note for note in read_summary("run")["notes"]
    )


def test_test_labels_are_mapped_like_the_training_labels_and_checked(mock_checks, capsys):
    (x, y), (test_x, test_y) = (
        model_fixtures.make_labelled_images(model_fixtures.build_small_cnn(), 40, seed=seed)
        for seed in (0, 5)
    )
    training = {"x_train": x.numpy(), "y_train": y.numpy() + 1}
    np.savez("d.npz", **training, x_test=test_x[test_y < 3], y_test=test_y[test_y < 3] + 1)
    run_command(*make_harden_arguments("d.npz", "--test_limit", 6))
    assert read_summary("run")["before_and_after"][0]["before"] == 1
    np.savez("d.npz", **training, x_test=test_x, y_test=(test_y + 1) % 4 + 1)
    message = run_expecting_error(capsys, *make_harden_arguments("d.npz", "--out", "invalid"))
    assert "test images" in message and " 0%" in message


def test_resume_is_rejected_after_model_code_change(data, mock_checks, monkeypatch, capsys):
    code = "from model_fixtures import WrappedModel, build_small_cnn\n"
    code += "def build():\n    return WrappedModel(build_small_cnn(), lambda z: {} * z)\n"
    Path("first.py").write_text(code.format(1))
    Path("second.py").write_text(code.format(2))
    run_until_step(2, make_harden_arguments(data, model="first.py:build"), monkeypatch)
    message = run_expecting_error(capsys, *make_harden_arguments(data, model="second.py:build"))
    assert "model" in message and "--out" in message


def test_unstratified_run_is_rejected_and_unchanged(data, mock_checks, monkeypatch, capsys):
    run_until_step(2, make_harden_arguments(data), monkeypatch)
    manifest = json.loads(Path("run/manifest.json").read_text())
    manifest["identity"]["stratified"] = False
    Path("run/manifest.json").write_text(json.dumps(manifest))
    contents = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "unstratified" in run_expecting_error(capsys, *make_harden_arguments(data))
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == contents


def test_saved_adapter_weights_load_into_the_users_model(data, mock_checks):
    spec = f"{Path(model_fixtures.__file__).with_name('mode_fixtures.py')}:build_adapter_model"
    run_command(*make_harden_arguments(data, "--lr", 0.02, model=spec))
    original, trained = (
        load_model(spec).net.train()[-1],
        load_hardened_model(model=spec).net.train()[-1],
    )
    assert read_summary("run")["kept_step"] == 4
    assert not trained.up.allclose(original.up)
    torch.testing.assert_close(trained.layer.weight, original.layer.weight)


@pytest.mark.parametrize(
    ("command", "requested", "expected"),
    [("harden", None, []), ("harden", True, ["weights"]), ("map", None, ["generator"]),
     ("map", False, []), ("classifier", None, [])],
)  # fmt: skip
def test_weights_are_uploaded_only_on_request(
    data, mock_checks, command, requested, expected, monkeypatch
):
    names = []
    wandb_run = Mock(log_artifact=lambda artifact, aliases: names.append(artifact.name))
    monkeypatch.setattr(SafeWandbLogger, "call_safely", lambda _, action: action(wandb_run))
    arguments = {
        "harden": make_harden_arguments(data),
        "map": make_train_arguments(data),
        "classifier": ["train", "--data", data, "--model=ImageClassifier", "--model.width=0.05"],
    }[command]
    options = () if requested is None else ("--wandb.weights", requested)
    run_command(*arguments, "--trainer.max_steps", 1, *DISABLE_WANDB, *options)
    assert names == expected
