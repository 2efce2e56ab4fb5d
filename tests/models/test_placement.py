"""Moving models to a device. The meta device substitutes for an accelerator."""

import model_fixtures
import pytest
import torch
import torchscript
from torch import nn

from sparsegan.config import ModelOptions
from sparsegan.models import load_model
from sparsegan.models.outputs import extract_scores, move_outputs
from sparsegan.models.placement import get_constant_device

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = model_fixtures.make_images(5) / 255


def test_move_constants_of_frozen_torchscript():
    net = nn.Sequential(nn.Flatten(), nn.Linear(432, 4, bias=False)).eval()
    torchscript.save(torchscript.freeze(torchscript.script(net)), "model.pt")
    model = load_model("model.pt", ModelOptions(mean=[0.5])).to("meta").float()
    assert get_constant_device(model.net) == model.mean.device == torch.device("meta")
    assert extract_scores(model(IMAGES.to("meta"))).shape == (5, 4)


@pytest.mark.parametrize("convert", [lambda net: net, torchscript.script], ids=["eager", "script"])
def test_keep_quantized_model_on_cpu(convert):
    net = convert(
        torch.ao.quantization.quantize_dynamic(model_fixtures.build_small_cnn(), {nn.Linear})
    )
    model = load_model(net, ModelOptions(mean=[0.1]))
    expected = extract_scores(model(IMAGES))
    nn.Sequential(model).to("meta")
    assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
    assert extract_scores(model(IMAGES)).equal(expected)


def test_move_nested_outputs():
    outputs = move_outputs({"logits": IMAGES, "extra": [IMAGES]}, torch.device("meta"))
    assert {name: x.is_meta for name, x in outputs.items()} == {"logits": True, "extra.0": True}
