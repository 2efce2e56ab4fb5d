import os
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    MODEL_FIXTURES_PATH,
    SMALL_CNN_SPEC,
    read_records,
    read_summary,
    run_attack,
    run_command,
)
from model_fixtures import WrappedModel, build_small_cnn, make_images, make_labelled_images
from PIL import Image
from torchvision.datasets import ImageFolder

import sparsegan
from sparsegan.attacks import GreedyFool
from sparsegan.data import Preprocess
from sparsegan.data.classes import CIFAR10_CLASSES
from sparsegan.data.images import to_pil_image
from sparsegan.utils.errors import AmbiguousInputError
from sparsegan.utils.usercode import import_object


def test_image_folder_with_subset_of_classes():
    for index, (image, label) in enumerate(
        zip(*make_labelled_images(build_small_cnn(), 12), strict=True)
    ):
        if label >= 2:
            Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
            to_pil_image(image).save(f"images/{label}/{index}.png")
    evaluation = sparsegan.evaluate(
        build_small_cnn(), ImageFolder("images"), GreedyFool(), mean=(0, 0, 0)
    )
    assert evaluation.summary["clean_accuracy"] == 1
    run_command(
        "verify", evaluation.summary["folder"], "--model", SMALL_CNN_SPEC, "--data", "images"
    )


def test_limit_keeps_cifar_class_mapping():
    model = build_small_cnn(10)
    for index, (image, label) in enumerate(zip(*make_labelled_images(model, 200), strict=True)):
        Path(f"images/{CIFAR10_CLASSES[label]}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(f"images/{CIFAR10_CLASSES[label]}/{index}.png")
    assert sparsegan.evaluate(model, "images", GreedyFool(), limit=2).summary["clean_accuracy"] == 1


def save_class_directories(count=12, side=12):
    """Save images in the directory of the class that the CNN predicts for them at 12 x 12."""
    for index, image in enumerate(make_images(count, (3, side, side))):
        resized = Preprocess((12, 12))(to_pil_image(image))
        directory = Path(f"images/{int(build_small_cnn()(resized[None] / 255).argmax())}")
        directory.mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(directory / f"{index}.png")


@pytest.mark.parametrize("input_kind", ["Dataset", "transform"])
def test_transform_normalization_is_applied_by_model(input_kind):
    save_class_directories(40)
    transform = (
        "T.Compose([T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])"
    )
    Path("transforms.py").write_text(
        f"from torchvision import transforms as T\ntransform = {transform}"
    )
    transform, model = (
        import_object("transforms.py:transform"),
        f"{MODEL_FIXTURES_PATH}:build_normalized_input_cnn",
    )
    if input_kind == "Dataset":
        data, options, verify_options = ImageFolder("images", transform), {}, ["--data", "images"]
    else:
        data, options, verify_options = (
            "images",
            {"transform": transform},
            ["--transform", "transforms.py:transform"],
        )
    summary = sparsegan.evaluate(model, data, GreedyFool(), limit=8, out="run", **options).summary
    assert summary["clean_accuracy"] == summary["success_rate"] == 1
    run_command("verify", "run", *verify_options)


def test_resize_inside_perturbs_original_resolution():
    save_class_directories(4, side=30)
    options = "--size 12 --resize_inside true --attack GreedyFool --attack.budget 400"
    directory = run_attack("images", "run", *options.split())
    assert read_summary(directory)["success_rate"] == 1
    for row in read_records(directory).itertuples():
        before, after = Image.open(f"images/{row.id}"), Image.open(directory / row.file)
        assert (np.array(before) != np.array(after)).any(2).sum() == row.pixels
        resized = Preprocess()(after.resize((12, 12), Image.Resampling.BICUBIC))
        assert build_small_cnn()(resized[None] / 255).argmax() == row.prediction != row.label
    run_command("verify", directory)


def test_function_is_accepted_as_model(data):
    network = build_small_cnn().train()
    summary = sparsegan.evaluate(lambda images: network(images), data, GreedyFool()).summary
    assert summary["clean_accuracy"] == summary["success_rate"] == 1
    assert network.training


def test_require_output_option_unless_outputs_are_equivalent(data):
    np.savez("unlabelled.npz", x=np.load(data)["x"])
    network = build_small_cnn()
    model = WrappedModel(network, lambda z: (z.roll(1, 1), z))
    for spec in ("unlabelled.npz", data):
        with pytest.raises(AmbiguousInputError, match="--output"):
            sparsegan.evaluate(model, spec)
    equivalent_model = WrappedModel(network, lambda z: (z, z.softmax(1)))
    for candidate, spec, options in (
        (model, "unlabelled.npz", {"output": 1}),
        (equivalent_model, "unlabelled.npz", {}),
    ):
        rows = sparsegan.evaluate(candidate, spec, GreedyFool(), **options).results
        assert rows["clean_prediction"].tolist() == np.load(data)["y"].tolist()


def test_greyscale_network_that_accepts_rgb_gets_rgb():
    model = WrappedModel(build_small_cnn(channels=1), preprocess=lambda x: x.mean(1, True))
    summary = sparsegan.evaluate(model, make_images(2), GreedyFool()).summary
    assert summary["preprocessing"]["channels"] == 3


def test_sole_target_column_is_not_used_as_labels(data):
    np.savez("targets.npz", x=np.load(data)["x"], destination=[1] * 12)
    summary, rows = sparsegan.evaluate(
        build_small_cnn(), "targets.npz", GreedyFool(), targets="destination"
    )
    assert (summary["labelled"], set(rows["target"])) == (False, {1})


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_skipped_files_and_latin_1_names_are_recorded():
    save_class_directories(2)
    image_path = next(Path("images").glob("*/*.png"))
    image_path.with_name("scan.dcm").touch(), image_path.with_name(os.fsdecode(b"\xe9.png")).touch()
    image_path.rename(image_path.with_name(os.fsdecode(b"caf\xe9.png")))
    directory = run_attack(Path("images").rename(os.fsdecode(b"donn\xe9es")))
    assert f"{image_path.parent.name}/caf\\xe9.png" in read_records(directory)["id"].tolist()
    assert "scan.dcm" in read_summary(directory)["warnings"][-1]
    run_command("verify", directory)
