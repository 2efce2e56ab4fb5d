"""Attribution of exceptions to the user's model or to sparsegan's wrappers."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from sparsegan.attacks import GreedySwap
from sparsegan.models import Classifier, ModelOptions, hubs, load_model, resizing, transforms
from sparsegan.models.cifar import NETWORKS
from sparsegan.models.errors import is_raised_by_wrapper

IMAGES = torch.rand(2, 3, 8, 8)


@pytest.mark.parametrize("is_batch_dependent", [False, True])
@pytest.mark.parametrize(
    "net",
    [nn.Linear(5, 2), lambda images: images.view(7), NETWORKS["resnet18"](1, 2, 0.1)[3]],
    ids=["module", "function", "built-in"],
)
def test_attribute_network_exception_to_model(net, is_batch_dependent):
    model = load_model(net)
    model.is_batch_dependent = is_batch_dependent
    with pytest.raises(RuntimeError) as error:
        model(IMAGES)
    assert not is_raised_by_wrapper(error.value)


def test_attribute_resize_exception_to_wrapper(monkeypatch):
    model = load_model(nn.Flatten(), ModelOptions(size=4, resize_inside=True))
    monkeypatch.setattr(resizing, "is_graph_required", Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError) as error:
        Classifier(model)(IMAGES)
    assert is_raised_by_wrapper(error.value)


@pytest.mark.parametrize(
    ("module", "name", "spec", "options"),
    [
        (hubs, "matches_checkpoint", "timm:test_resnet", {"weights": "weights.pt"}),
        (transforms, "replace", nn.Flatten(), {"transform": lambda image: image, "channels": 1}),
    ],
)
def test_propagate_loader_bug_as_itself(module, name, spec, options, monkeypatch):
    torch.save({"weight": IMAGES}, "weights.pt")
    monkeypatch.setattr(module, name, Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        load_model(spec, ModelOptions(**options))


def test_attack_does_not_convert_wrapper_exception_to_model_error(monkeypatch):
    monkeypatch.setattr(resizing, "is_graph_required", Mock(side_effect=ZeroDivisionError))
    model = load_model(nn.Flatten(), ModelOptions(size=4, resize_inside=True))
    with pytest.raises(ZeroDivisionError):
        GreedySwap()(model, (255 * IMAGES).byte(), torch.zeros(2, dtype=torch.long))
