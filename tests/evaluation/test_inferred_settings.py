"""The inferred settings, warnings and errors of preflight."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import save_npz
from model_fixtures import WrappedModel, build_small_cnn, make_images, make_labelled_images
from PIL import ImageFilter, ImageOps
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import sparsegan
from sparsegan.attacks import GreedySwap
from sparsegan.config import AttackSettings
from sparsegan.data.images import to_pil_image
from sparsegan.evaluation import task_loading
from sparsegan.evaluation.preflight import run_preflight
from sparsegan.evaluation.targets import draw_random_targets
from sparsegan.evaluation.task_loading import load_task
from sparsegan.utils.errors import UserError

CPU = torch.device("cpu")


def load_and_check(model, data, dataset=None, **options):
    """Return the preflight report, and the warnings as one string."""
    task = load_task(AttackSettings(data=str(data), **options), CPU, model, dataset)
    return run_preflight(task, GreedySwap()), " ".join(task.images.source.warnings)


def save_images(images, **columns):
    np.savez("images.npz", x=images.permute(0, 2, 3, 1).numpy(), **columns)
    return "images.npz"


def test_list_inferred_settings_in_summary():
    arrays = np.load(save_npz("source.npz", 40, shift=1))
    np.savez("data.npz", x_train=arrays["x"][:2], x_val=arrays["x"], y_val=arrays["y"])
    model = WrappedModel(build_small_cnn(), lambda z: {"features": z[:, :2], "logits": z})
    summary = sparsegan.evaluate(model, "data.npz", GreedySwap(budget=5), limit=2).summary
    assert summary["preflight"]["inferred_settings"] == {
        "size": [12, 12],
        "channels": 3,
        "mean": [0],
        "std": [1],
        "output": "logits",
        "split": "val",
        "image_column": "x",
        "label_column": "y",
        "label_offset": -1,
        "classes": "labels are class indices",
    }


def test_omit_explicit_options_from_inferred_settings(data):
    options = {"size": 12, "mean": [0.0], "label_column": "y", "label_offset": 0}
    inferred = load_and_check(build_small_cnn(), data, **options)[0]["inferred_settings"]
    assert "channels" in inferred
    assert inferred.keys().isdisjoint(options)


def test_reject_sole_column_of_unknown_meaning():
    path = save_images(make_images(4), site=[0, 1, 0, 1])
    with pytest.raises(UserError, match="--label_column"):
        load_and_check(build_small_cnn(), path)


def create_collapsed_model():
    """Return a model that predicts class 1 for all inputs in [0, 1], and class 0 for others."""
    return lambda x: torch.stack([(x - 0.5).abs().amax((1, 2, 3)), 0.5 + 0 * x[:, 0, 0, 0]], 1)


def test_diagnose_collapse_instead_of_normalization():
    path = save_images(make_images(100), y=np.arange(100) % 5 == 0)
    with pytest.raises(UserError, match=r"same class, 1, for 100 of 100.*collapsed") as error:
        load_and_check(create_collapsed_model(), path)
    assert "Normalisation" not in str(error.value)


@pytest.mark.parametrize(
    ("columns", "options", "is_expected"),
    [
        ({}, {}, True),
        ({}, {"limit": 2}, True),
        ({"y": np.arange(50) % 10 > 0}, {}, True),
        ({"y": np.ones(50, int)}, {}, False),
    ],
)
def test_warn_of_constant_prediction(columns, options, is_expected):
    path = save_images(make_images(50), **columns)
    warnings = load_and_check(create_collapsed_model(), path, **options)[1]
    assert ("same class" in warnings) == is_expected


def test_use_three_batch_sizes_in_preflight():
    images, labels = make_labelled_images(build_small_cnn(), 256)
    labels[::7] = (labels[::7] + 1) % 4  # enough errors for other normalisations to be tried
    network, batch_sizes = build_small_cnn(), []
    network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    load_and_check(network, save_images(images, y=labels.numpy()))
    assert set(batch_sizes) == {1, 4, 128}


@pytest.mark.parametrize("rule", ["random", "least-likely"])
@pytest.mark.parametrize("offset", [-torch.inf, -1e4])
def test_exclude_masked_classes_from_targets(rule, offset):
    mask = torch.tensor([0, offset, 0, offset, 0, offset])
    model = WrappedModel(build_small_cnn(6), lambda z: z + mask)
    path = save_images(make_images(30))
    task = load_task(AttackSettings(data=path, targets=rule), CPU, model)
    labels, targets = task.get_labels_and_targets(next(task.iter_batches(range(30))))
    assert set(targets.tolist()) == {0, 2, 4}
    assert (targets != labels).all()
    with pytest.raises(UserError, match=r"masked classes.*: 3"):
        load_and_check(model, path, targets=3)


def test_keep_random_targets_of_stored_runs():
    labels, draws = torch.arange(700) % 7, torch.arange(700) / 700
    expected = (labels + 1 + (draws.double() * 6).long()) % 7
    assert draw_random_targets(labels, draws, torch.zeros(7, dtype=torch.bool)).equal(expected)


def apply_median(image):
    return image.filter(ImageFilter.MedianFilter(3))


@pytest.mark.parametrize(
    "transforms",
    [
        [apply_median],
        [T.GaussianBlur(3, 1.0)],
        [ImageOps.equalize],
        [T.Resize(14), T.CenterCrop(12), apply_median],
    ],
)
def test_reject_filter_in_transform(transforms):
    path, transform = save_images(make_images(4)), T.Compose(transforms)
    with pytest.raises(UserError, match=r"transform filters.*--resize_inside"):
        load_and_check(build_small_cnn(), path, transform=transform)
    assert load_and_check(build_small_cnn(), path, transform=transform, resize_inside=True)[1] == ""


@pytest.mark.parametrize(
    ("transforms", "is_expected"),
    [
        ([T.Resize(12), T.GaussianBlur(3, 1.0)], True),
        ([T.Resize(14), T.CenterCrop(12), T.functional.hflip], False),
        ([T.Resize((8, 8)), T.Pad(2), T.Grayscale(3)], False),
        ([T.Resize((12, 20)), T.ToTensor(), T.Normalize([0.5], [0.2])], False),
    ],
)
def test_warn_of_possible_filter_in_transform_or_dataset(transforms, is_expected):
    Path("images/0").mkdir(parents=True)
    to_pil_image(make_images(1)[0]).save("images/0/0.png")
    transform = T.Compose(transforms)
    for options in ({"transform": transform}, {"dataset": ImageFolder("images", transform)}):
        warnings = load_and_check(build_small_cnn(), "images", label_column="none", **options)[1]
        assert ("bypass the filter" in warnings) == is_expected


def test_pin_model_to_cpu_after_device_error(monkeypatch, data):
    task = load_task(AttackSettings(data=str(data)), CPU, build_small_cnn())

    def classify_on_cpu_only(model, images, device, criterion):
        if not model.runs_on_cpu:
            raise UserError("The model fails (Could not run 'custom::op' on the 'CUDA' backend).")
        return task.first_image, task.first_logits

    monkeypatch.setattr(task_loading, "find_first_valid_sample", classify_on_cpu_only)
    rebuilt_task = task_loading.build_task(
        task.settings, torch.device("meta"), task.model, task.images
    )
    assert rebuilt_task.model.runs_on_cpu
    assert "runs on the CPU, not on meta" in rebuilt_task.images.source.warnings[0]
