"""Model specs, and the extraction of scores from a model's output."""

from collections import namedtuple
from pathlib import Path

import model_fixtures
import pytest
import torch
from helpers import MODEL_FIXTURES_PATH

from sparsegan.models import ModelOptions, load_model
from sparsegan.models.cifar import NETWORKS
from sparsegan.models.outputs import extract_scores
from sparsegan.utils.errors import (
    AmbiguousInputError,
    ModelSetupError,
    UserError,
    import_optional_dependency,
    reraise_as_user_error,
)
from sparsegan.utils.weights import hash_weights

SCORES, FEATURES, MAPS = torch.ones(2, 3), torch.zeros(2, 8), torch.zeros(2, 8, 4, 4)


def test_import_siblings_of_each_model_file(tmp_path):
    for class_count in (2, 3):
        (directory := tmp_path / str(class_count)).mkdir()
        (directory / "sibling.py").write_text(f"CLASSES = {class_count}")
        (directory / "build.py").write_text(
            "import sibling, model_fixtures\nnet = model_fixtures.build_small_cnn(sibling.CLASSES)"
        )
        assert load_model(f"{directory}/build.py:net").net[-1].out_features == class_count


@pytest.mark.parametrize(
    ("spec", "pattern"),
    [
        ("timm:no_such_net", "Unknown model"),
        (f"{MODEL_FIXTURES_PATH}:absent", "'absent'"),
        (f"{MODEL_FIXTURES_PATH}:make_images", "failed"),
        ("missing.py:build", "missing.py"),
        ("resnet", "cifar10-nin"),
        ("w.pth", "TorchScript.*--weights"),
        ("w.onnx", "w.onnx"),
        ("missing.onnx", "missing.onnx"),
    ],
)
def test_reject_invalid_specs(spec, pattern):
    torch.save({}, "w.pth")
    Path("w.onnx").write_text("text")
    with pytest.raises(UserError, match=pattern):
        load_model(spec)


def test_name_package_of_missing_extra():
    with pytest.raises(UserError, match=r"hf.*no_such_package"):
        import_optional_dependency("no_such_package", "hf")


def test_strip_terminal_escapes_from_messages():
    cause = r"\(OSError: bold text, at test_specs\.py:\d+\)"
    with pytest.raises(UserError, match=cause), reraise_as_user_error("It failed"):
        raise OSError("\x1b[1mbold\x1b[0m text")


def test_register_modules_referenced_by_function():
    net = model_fixtures.build_small_cnn()
    model = load_model(lambda images: net(images).numpy())
    with torch.no_grad():
        images = model_fixtures.make_images(2) / 255
        assert extract_scores(model(images)).equal(net(images))
    assert hash_weights(model.net) == hash_weights(net)


@pytest.mark.parametrize(
    ("output", "choice"),
    [
        ((MAPS, SCORES, None), None),
        ((torch.tensor(0.5), SCORES, SCORES.argmax(1)), None),
        ({"features": FEATURES, "logits": SCORES}, None),
        (namedtuple("Output", "aux logits")(FEATURES, SCORES), None),
        ((FEATURES, SCORES), 1),
        ({"logits": FEATURES, "heads": [FEATURES, SCORES]}, "heads.1"),
    ],
)
def test_extract_scores(output, choice):
    assert extract_scores(output, choice) is SCORES


def test_reject_ambiguous_scores():
    with pytest.raises(AmbiguousInputError, match=r"0 \(N x 8\), 1 \(N x 3\).*--output"):
        extract_scores((FEATURES, SCORES))
    with pytest.raises(ModelSetupError, match="--output 2"):
        extract_scores((FEATURES, SCORES), 2)


@pytest.mark.parametrize("name", NETWORKS)
def test_builtin_networks_accept_small_non_square_images(name):
    assert NETWORKS[name](1, 7, 0.1).eval()(torch.rand(2, 1, 28, 21)).shape == (2, 7)


def test_weights_are_loaded_into_a_copy_of_a_module():
    module, other = model_fixtures.build_small_cnn(), model_fixtures.build_perturbed_cnn()
    torch.save(other.state_dict(), "other.pt")
    images = model_fixtures.make_images(2) / 255
    original_logits = module(images)
    loaded = load_model(module, ModelOptions(weights="other.pt"))
    assert loaded(images).allclose(other(images))
    assert module(images).equal(original_logits)
    assert not original_logits.allclose(other(images))
