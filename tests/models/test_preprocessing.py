"""The network's input must equal the output of its reference preprocessing."""

from pathlib import Path

import model_fixtures
import pytest
import timm
import torch
import torchvision
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms as T

from sparsegan.config import ModelOptions
from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.data.masks import Masks
from sparsegan.models import Classifier, load_model
from sparsegan.models.transforms import decompose_transform, set_transform
from sparsegan.utils.errors import UserError

IMAGE_PATH = open_source("samples").items[1]
NORMALIZE = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def assert_inputs_close(model, expected):
    """The tolerance is about 1/50 of an 8-bit intensity step."""
    actual = model.prepare_inputs(model.preprocess(IMAGE_PATH)[None] / 255)[0]
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"crop_mode": "squash", "crop_pct": 0.9},
        {"crop_mode": "border"},
        {"input_size": (3, 96, 160)},
    ],
)
def test_match_timm_preprocessing(config, monkeypatch):
    net = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=config)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: net)
    torch.save(net.state_dict(), "w.pt")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    model = load_model("timm:test_resnet", ModelOptions(weights="w.pt", num_classes=3))
    assert_inputs_close(model, transform(Image.open(IMAGE_PATH)))


def test_match_torchvision_preprocessing(monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    torch.save(state := torchvision.models.squeezenet1_1().state_dict(), "w.pt")
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: state)
    model = load_model("torchvision:squeezenet1_1")
    assert_inputs_close(model, weights.transforms()(Image.open(IMAGE_PATH)))
    assert model.class_names[281] == "tabby, tabby cat"
    assert load_model("torchvision:squeezenet1_1", ModelOptions(weights="w.pt")).class_names is None


def test_match_hf_preprocessing():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    config = transformers.ViTConfig(**sizes, intermediate_size=8, id2label={0: "a", 1: "b"})
    transformers.ViTForImageClassification(config).save_pretrained("repo")
    transformers.logging.enable_progress_bar()
    for name in ("ViT", "ConvNext", "DeiT", "Levit", "MobileViT", "EfficientNet", "Perceiver"):
        processor = getattr(transformers, f"{name}ImageProcessor")()
        processor.save_pretrained("repo")
        model = load_model("hf:repo")
        assert_inputs_close(
            model, processor(Image.open(IMAGE_PATH), return_tensors="pt")["pixel_values"][0]
        )
        assert model.preprocess(
            (resized := model.preprocess(IMAGE_PATH)).permute(1, 2, 0).numpy()
        ).equal(resized)
    assert model.class_names == ["a", "b"]
    assert transformers.logging.is_progress_bar_enabled()


@pytest.mark.parametrize(
    "steps",
    [
        [T.Resize(20), T.CenterCrop(16), T.ToTensor(), NORMALIZE],
        [T.Resize((9, 14)), T.Grayscale(), T.ToTensor(), T.Normalize([0.1], [0.3])],
        [T.Resize(8), T.Pad(2), T.ToTensor(), lambda x: 255 * x.flip(0) - 100],
    ],
)
def test_match_user_transform(steps):
    transform = T.Compose(steps)
    model = load_model(nn.Flatten(), ModelOptions(transform=transform))
    assert_inputs_close(model, transform(Image.open(IMAGE_PATH)))


@pytest.mark.parametrize(
    ("steps", "options", "pattern"),
    [
        ([T.RandomCrop(8), T.ToTensor()], {}, "random"),
        ([T.ToTensor(), torch.sqrt], {}, "affine"),
        ([T.ToTensor(), NORMALIZE], {"mean": [0.5]}, "--mean"),
        ([NORMALIZE], {}, "PIL image"),
    ],
)
def test_reject_unsupported_transforms(steps, options, pattern):
    with pytest.raises(UserError, match=pattern):
        load_model(
            model_fixtures.build_small_cnn(), ModelOptions(transform=T.Compose(steps), **options)
        )


def test_transform_mask_and_exclude_padding():
    Image.new("RGB", (8, 8)).save("x.png")
    ImageOps.expand(Image.new("L", (4, 8), 255), (4, 0, 0, 0)).save("mask.png")
    steps = T.Compose([T.Resize(2), T.Pad(1, fill=255)])
    set_transform(model := Classifier(nn.Flatten()), decompose_transform(steps, "padded"))
    masks = Masks(Path("mask.png"), ImageSet(open_source("x.png"), [0], model.preprocess))
    assert masks.read_mask(0, torch.Size([3, 4, 4])).nonzero().tolist() == [[1, 2], [2, 2]]


@pytest.mark.parametrize(
    "options",
    [
        {"size": 16, "crop": 0.8},
        {"transform": T.Resize((12, 20), T.InterpolationMode.NEAREST)},
        {"transform": T.Compose([T.Resize(14), T.Pad(2), T.functional.hflip, T.ToTensor()])},
    ],
)
def test_resize_inside_matches_values_and_gradient(options):
    reference_model = load_model(nn.Identity(), ModelOptions(**options))
    model = load_model(nn.Identity(), ModelOptions(**options, resize_inside=True))
    image = Preprocess((60, 90), None)(IMAGE_PATH) // 2 + 40
    assert model.preprocess(image.permute(1, 2, 0).numpy()).equal(image)
    perturbation = torch.zeros_like(image)
    perturbation[:, 20:27, 31:40] = 60
    clean_output, perturbed_output = (
        reference_model.preprocess(x.permute(1, 2, 0).numpy())
        for x in (image, image + perturbation)
    )
    values, tangent = torch.autograd.functional.jvp(
        model, image[None] / 255, perturbation[None] / 255
    )
    assert values[0].equal(clean_output / 255)
    assert (255 * tangent[0] - (perturbed_output.float() - clean_output)).abs().max() < 3
    assert tangent.max() > 0.2
