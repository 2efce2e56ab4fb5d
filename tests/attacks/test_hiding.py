"""Attacks with a map: amplitudes, critics and `stealth`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import make_images, make_linear_problem

from sparsegan import attacks as A
from sparsegan.data import Preprocess, open_source
from sparsegan.distortion import load_distortion
from sparsegan.distortion.critics import Critics
from sparsegan.distortion.visibility import compute_visibility
from sparsegan.engine import Flag
from sparsegan.models import load_model
from sparsegan.utils.errors import ConfigError

for_each_guided_attack = pytest.mark.parametrize("attack_class", [A.GreedyFool, A.GreedySwap])


def compute_linf_norms(result, images):
    return (result.images.float() - images).abs().flatten(1).amax(1)


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 3]))
def test_the_critics_achromatic_gradient_matches_autograd(height, width, channels):
    torch.manual_seed(0)
    critics, images = (Critics(2, 4), make_images(2, (channels, height, width)).float())
    delta = torch.zeros(2, 1, height, width, requires_grad=True)
    responses = critics.compute_responses(images + delta)
    response_gradient, expected = torch.autograd.grad(
        critics.compute_scores(responses).sum(), [responses, delta]
    )
    torch.testing.assert_close(
        critics.compute_achromatic_gradient(response_gradient), expected, atol=1e-5, rtol=1e-3
    )


@for_each_guided_attack
@pytest.mark.parametrize("name", ["sigma", "cifar10-paper", "natural"])
def test_without_eps_the_amplitude_is_raised_only_after_a_failure(attack_class, name):
    for eps, is_raised in ((3, False), (100, True)):
        model, image = make_linear_problem(min_pixels=12, shape=(1, 10, 10), eps=eps)
        result = attack_class(distortion=name)(model, image, [0])
        assert result.success
        assert (
            (compute_linf_norms(result, image) > 7)
            == is_raised
            == (Flag.AMPLITUDE_RAISED in result.flags)
        )


@for_each_guided_attack
@pytest.mark.parametrize("name", ["sigma", "natural"])
def test_a_budget_reserves_passes_for_the_larger_amplitudes(attack_class, name):
    model, image = make_linear_problem(min_pixels=30, shape=(1, 10, 10), eps=50)
    result = attack_class(distortion=name, budget=100)(model, image, [0])
    assert result.success
    assert result.forwards + result.backwards <= 100


@for_each_guided_attack
def test_eps_bounds_the_amplitude_and_255_is_the_papers_setting(attack_class):
    model, image = make_linear_problem(min_pixels=6, shape=(1, 10, 10), eps=10)
    capped = attack_class(distortion="natural", eps=10, hidden=True)(model, image, [0])
    assert capped.success and compute_linf_norms(capped, image) <= 10
    unbounded = attack_class(distortion="cifar10-paper", eps=255)(model, image, [0])
    assert unbounded.pixels == 1


@pytest.fixture(scope="module")
def model_and_batch():
    photos = torch.stack(
        [Preprocess((64, 64), channels=3)(x) for x in open_source("samples").items]
    )
    model, images = load_model("cifar10-nin"), torch.cat(photos[:4, :, 16:48].split(32, 3))
    return model, images, model(images / 255).argmax(1)


def test_stealth_reduces_the_score_shift_of_every_critic(model_and_batch):
    images, critics = model_and_batch[1], load_distortion("cifar10").critics
    score_shifts = []
    for stealth in (0, 1):
        result = A.GreedySwap(eps=10, distortion="cifar10", stealth=stealth, budget=60)(
            *model_and_batch
        )
        assert result.success.all()
        delta = result.images.float() - images
        assert (delta.amax(1) - delta.amin(1)).count_nonzero() < delta.count_nonzero() / 20
        score_shifts.append((critics(result.images) - critics(images)).abs().mean(0))
    assert (score_shifts[1] < score_shifts[0]).all()


def test_stealth_trades_sparsity_for_imperceptibility(model_and_batch):
    results = [
        A.GreedySwap(distortion="natural", stealth=x, budget=60)(*model_and_batch)
        for x in (0, 0.3, 1)
    ]
    pixels = [result.pixels.sum() for result in results]
    visibilities = [
        compute_visibility(model_and_batch[1], result.images).mean() for result in results
    ]
    assert pixels[0] < pixels[1] < pixels[2]
    assert visibilities[0] > visibilities[1] > visibilities[2]


@pytest.mark.parametrize("option", [{"stealth": 2}, {"hidden": True}, {"taper": True}])
def test_map_options_require_a_distortion_map(option):
    with pytest.raises(ConfigError, match=f"{next(iter(option))}.*distortion"):
        A.GreedySwap(**option)
