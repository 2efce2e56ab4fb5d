import io
import math

import pytest
import torch
from helpers import create_silent_trainer
from model_fixtures import build_small_cnn, make_images
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader

from sparsegan.data import Preprocess, open_source
from sparsegan.data.images import to_pil_image
from sparsegan.distortion import health
from sparsegan.training import DistortionGAN, hiding_objective
from sparsegan.training.augmentation import crop_randomly
from sparsegan.training.paper_objective import PaperObjective, compute_discriminator_loss
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.weights import hash_weights


@pytest.fixture(scope="module")
def photos():
    preprocess = Preprocess((160, 160), channels=3)
    return torch.stack([preprocess(item) for item in open_source("samples").items])


def extract_patches(images, side=16):
    patches = images.unfold(2, side, side).unfold(3, side, side)
    return patches.permute(0, 2, 3, 1, 4, 5).flatten(0, 2)


def fit_gan(images, step_count, batch_size, **options):
    """Return a seeded GAN after `step_count` steps."""
    torch.manual_seed(0)
    gan, loader = DistortionGAN(**options), DataLoader(images, batch_size, shuffle=True)
    if step_count:
        create_silent_trainer(max_steps=step_count).fit(gan, loader)
    return gan


def assert_gradients_only_for(loss, module, prefix):
    module.zero_grad()
    loss.backward()
    for name, parameter in module.named_parameters():
        assert (parameter.grad is not None) == name.startswith(prefix), name


def test_discriminator_loss_matches_equation_8():
    logits = torch.tensor([0.8, 0.3, 0.1]).logit()
    expected = -(2 * math.log(0.8) + math.log(0.7) + math.log(0.9))
    assert compute_discriminator_loss(*logits) == pytest.approx(expected)


def test_paper_losses_update_disjoint_networks():
    gan, images = DistortionGAN(objective="paper"), torch.rand(2, 3, 9, 9)
    noise = images.flip(0) / 30
    losses = gan.paper_objective.compute_losses(gan.network, gan.discriminator, images, noise)
    assert_gradients_only_for(losses["generator"], gan, "network")
    assert_gradients_only_for(losses["discriminator"], gan, "discriminator")


def test_hiding_losses_update_disjoint_networks():
    network, images = DistortionGAN(width=2).network, make_images(8).float()
    rng = torch.Generator().manual_seed(0)
    gradient = hiding_objective.sample_synthetic_gradient(images, rng)
    losses = hiding_objective.compute_losses(network, images, gradient, rng)
    assert_gradients_only_for(losses["generator"], network, "generator")
    assert_gradients_only_for(losses["discriminator"], network, "critics")


def test_paper_objective_learns_texture_correlated_map(photos):
    held_out, images = extract_patches(photos[:2], 32), extract_patches(photos[2:], 12)
    initial, final = (
        fit_gan(images, count, 16, width=8, objective="paper", lr=0.004).compute_metrics(held_out)
        for count in (0, 120)
    )
    assert initial["spread"] < 0.02
    assert final["spread"] >= 0.05
    assert final["texture_correlation"] <= -0.6


def test_critics_learn_to_detect_attacks_and_map_to_evade_them(photos):
    held_out, images = extract_patches(photos[:2]), extract_patches(photos[2:])
    initial, final = (
        fit_gan(images, count, 16, width=8, rounds=1, lr=0.015).compute_metrics(held_out)
        for count in (0, 100)
    )
    assert initial["detection_without_map"] < 0.6 < 0.7 < final["detection_without_map"]
    assert final["detection"] < final["detection_without_map"] - 0.08
    assert final["pixels"] > final["pixels_without_map"]


def compress_as_jpeg(image):
    to_pil_image(image).save(file := io.BytesIO(), "jpeg", quality=40)
    return Preprocess(channels=3)(Image.open(file))


@pytest.mark.parametrize(
    "transform",
    [
        lambda images: F.interpolate(images[..., :8, :8], scale_factor=3, mode="bicubic"),
        lambda images: images[:, 1:2],
        lambda images: torch.stack([compress_as_jpeg(image) for image in images]),
    ],
    ids=["upsampled", "greyscale", "jpeg"],
)
def test_excessive_learning_rate_does_not_collapse_map(transform, photos):
    images = transform(extract_patches(photos[:4])[::4])
    gan = fit_gan(images, 20, 8, width=2, lr=0.2)
    assert gan.diagnose_failure(health(gan(images), images)) is None


def test_large_images_are_cropped_randomly():
    images = torch.arange(20 * 6).view(1, 1, 20, 6).expand(200, -1, -1, -1).byte()
    crops = crop_randomly(images, 8, torch.Generator().manual_seed(0))
    top_rows = (crops[:, 0, 0, 0] // 6).tolist()
    assert set(top_rows) == set(range(13))
    assert crops.equal(torch.stack([images[0, :, row : row + 8] for row in top_rows]))
    gan, input_shapes = DistortionGAN(crop=8, width=1), []
    gan.network.generator.stem.register_forward_pre_hook(
        lambda _, inputs: input_shapes.append(inputs[0].shape)
    )
    create_silent_trainer(max_steps=1).fit(gan, DataLoader(images, 4))
    assert input_shapes == [(4, 6, 8, 6)]


def test_noise_is_bounded_and_achromatic_on_greyscale_images():
    images, rng = torch.rand(2, 3, 30, 30), torch.Generator().manual_seed(0)
    images[0] = images[0, :1]
    objective = DistortionGAN(noise=5, colour=1).paper_objective
    assert objective == PaperObjective(noise=5, colour=1)
    noise = objective.sample_noise(images, rng)
    assert noise.abs().max() * 255 == pytest.approx(5, abs=0.1)
    assert (noise == noise[:, :1]).all((1, 2, 3)).tolist() == [True, False]


def test_victim_affects_training_but_is_not_trained_or_saved():
    victim, hashes = build_small_cnn(), set()
    for model in (None, victim, build_small_cnn(seed=2)):
        gan = fit_gan(make_images(8), 2, 4, width=2, victim=model)
        hashes.add(hash_weights(gan))
        assert gan.state_dict().keys() == DistortionGAN(width=2).state_dict().keys()
    assert len(hashes) == 3
    assert hash_weights(victim) == hash_weights(build_small_cnn())


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"noise": 4, "rounds": 2}, "noise.*rounds"),
        ({"objective": "paper", "victim": "cifar10-nin"}, "objective='paper'.*victim"),
        ({"objective": "other"}, "objective.*'other'"),
        ({"crop": 7}, "crop.*8.*7"),
        ({"width": 0}, "width.*1.*0"),
        ({"rounds": 0}, "rounds.*1.*0"),
    ],
)
def test_invalid_options_raise_config_error(options, pattern):
    with pytest.raises(ConfigError, match=pattern):
        DistortionGAN(**options)
