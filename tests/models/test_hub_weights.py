"""Loading a user's weights into networks whose construction or mode affects the result."""

import model_fixtures
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.utils.data import TensorDataset

import sparsegan
from sparsegan.config import ModelOptions
from sparsegan.models import load_model
from sparsegan.utils.errors import UserError


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("test_vit", {"img_size": 32}), ("test_resnet", {"in_chans": 1}), ("test_resnet", {})],
)
def test_build_timm_network_that_fits_weights(name, arguments):
    net = timm.create_model(name, num_classes=3, **arguments).eval()
    torch.save(net.state_dict(), "weights.pt")
    model = load_model(f"timm:{name}", ModelOptions(weights="weights.pt", num_classes=3, size=32))
    images = model_fixtures.make_images(2, (arguments.get("in_chans", 3), 32, 32)) / 255
    assert model.preprocess.channels == images.shape[1]
    assert model(images).equal(net(model.prepare_inputs(images)))


@pytest.mark.parametrize("has_auxiliary_heads", [False, True])
def test_load_fine_tuned_googlenet(has_auxiliary_heads):
    net = torchvision.models.googlenet(aux_logits=has_auxiliary_heads, init_weights=False).eval()
    net.fc = nn.Linear(1024, 3)  # any auxiliary heads keep their 1,000 classes
    torch.save(net.state_dict(), "weights.pt")
    options, images = (
        {"weights": "weights.pt", "num_classes": 3},
        model_fixtures.make_images(1, (3, 32, 32)),
    )
    model = load_model("torchvision:googlenet", ModelOptions(**options, transform_input=False))
    assert not model.net.transform_input
    assert model(images / 255).equal(net(model.prepare_inputs(images / 255)))
    with pytest.raises(UserError, match="--transform_input true"):
        sparsegan.evaluate("torchvision:googlenet", TensorDataset(images), size=32, **options)


class CachingLinear(nn.Linear):
    """Caches its weight on the first pass in evaluation mode, until `train(True)`."""

    cached_weight = None

    def train(self, mode=True):
        self.cached_weight = None if mode else self.cached_weight
        return super().train(mode)

    def forward(self, inputs):
        if self.cached_weight is None:
            self.cached_weight = self.weight.detach().clone()
        return inputs @ self.cached_weight.T


@pytest.mark.parametrize("is_wrapper_training", [False, True])
def test_refresh_caches_after_loading_weights(is_wrapper_training):
    net, inputs = nn.Sequential(CachingLinear(2, 2, bias=False)).eval(), torch.eye(2)
    net(inputs)
    net.training = is_wrapper_training
    torch.save({"0.weight": 3 * inputs}, "weights.pt")
    assert load_model(net, ModelOptions(weights="weights.pt"))(inputs).equal(3 * inputs)
    assert (net.training, net[0].training) == (is_wrapper_training, False)
