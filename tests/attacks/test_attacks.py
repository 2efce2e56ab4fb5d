"""Each attack against an analytic solution or a reference implementation."""

import random
import subprocess
import sys
from itertools import product
from types import ModuleType

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import (
    WrappedModel,
    build_masked_cnn,
    build_small_cnn,
    make_images,
    make_labelled_images,
    make_linear_problem,
)
from torch import nn

from sparsegan import attacks as A
from sparsegan.attacks.common.evolution import create_mutants
from sparsegan.distortion import load_distortion
from sparsegan.engine.problem.randomness import RandomStreams
from sparsegan.utils.errors import ConfigError, UserError


@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from([10, 60, 255]))
def test_greedyswap_reaches_a_linear_minimum(seed, min_pixels, eps):
    model, image = make_linear_problem(seed, min_pixels, eps=eps)
    assert A.GreedySwap(eps=eps, budget=100)(model, image, [0]).pixels == min_pixels


@given(
    st.integers(1, 60),
    st.sampled_from([A.GreedySwap, A.GreedyFool, A.ATOA, A.OnePixelScan, A.SparseRS, A.Audit]),
)
def test_no_budget_is_exceeded(budget, attack_class):
    model = build_small_cnn()
    result = attack_class(budget=budget, precision="bfloat16")(
        model, *make_labelled_images(model, 3)
    )
    assert (result.forwards + result.backwards).max() <= max(budget, 3)


def test_greedyswap_stops_at_the_size_enough():
    model, image = make_linear_problem(min_pixels=4)
    result = A.GreedySwap(enough=20)(model, image, [0])
    assert 4 <= result.pixels <= 20
    assert result.forwards < 15


@pytest.mark.parametrize("attack_class", [A.GreedyFool, A.GreedySwap])
def test_kappa_is_the_minimum_margin(attack_class):
    model = build_small_cnn()
    images, labels = make_labelled_images(model)
    logits = model(attack_class(kappa=3)(model, images, labels).images / 255)
    assert (logits.amax(1) - logits[range(6), labels] > 3).all()


@pytest.mark.parametrize("attack_class", [A.GreedyFool, A.GreedySwap])
@pytest.mark.parametrize("name", ["sigma", "cifar10"])
def test_a_map_excludes_pixels_above_its_upper_percentile(attack_class, name):
    model = build_small_cnn()
    images, labels = make_labelled_images(model)
    rho = load_distortion(name)(images)
    result = attack_class(eps=60, distortion=name, percentiles=(25, 70), taper=True)(
        model, images, labels
    )
    delta = (result.images.float() - images).abs()
    assert result.success.any()
    assert not (delta * (rho > rho.flatten(1).quantile(0.7, 1).view(-1, 1, 1, 1))).any()
    assert (delta <= (60 * (1 - rho)).ceil()).all()


def test_the_reduce_stage_only_removes_pixels():
    model = build_small_cnn()
    images, labels = make_labelled_images(model, 16)
    unreduced, reduced = (
        A.GreedyFool(eps=20, k=1, reduce=r)(model, images, labels) for r in (False, True)
    )
    assert not ((reduced.images != images).any(1) & ~(unreduced.images != images).any(1)).any()
    assert reduced.pixels.sum() < unreduced.pixels.sum()


def test_sign_interpolates_between_the_gradient_and_its_sign():
    gradient = torch.tensor([[[4.0, -2.0, 1.0, 0.0]]])
    steps = [
        A.GreedyFool(sign=q).direction(gradient.clone()).flatten().tolist() for q in (0, 50, 100)
    ]
    assert steps == [[1, -0.5, 0.25, 0], [1, -1, 0.5, 0], [1, -1, 1, 0]]


@pytest.mark.parametrize("gradients", [True, False])
def test_a_full_scan_agrees_with_brute_force(gradients):
    model = build_small_cnn()
    model[-1].bias.data[0] += 3
    images, labels = make_labelled_images(model, 12, (3, 6, 6))
    expected = torch.zeros(12, dtype=torch.bool)
    for y, x, color in product(range(6), range(6), product((0, 255), repeat=3)):
        candidates = images.clone()
        candidates[:, :, y, x] = torch.tensor(color)
        expected |= model(candidates / 255).argmax(1) != labels
    result = A.OnePixelScan(budget=None, gradients=gradients)(model, images, labels)
    assert 0 < expected.sum() < 12
    assert result.success.equal(expected)
    assert (result.forwards[~expected] == 36 * 8 + 2).all()
    assert result.backwards.any() == gradients


def test_sparse_rs_solves_a_linear_model():
    model, image = make_linear_problem(min_pixels=4)
    assert A.SparseRS(pixels=4)(model, image, [0]).pixels == 4


def test_pgd0_with_large_steps_reaches_a_linear_minimum():
    model, image = make_linear_problem(min_pixels=4)
    actual = A.PGD0(pixels=4, step_size=1000)(model, image, [0])
    assert actual.pixels == 4
    assert not A.PGD0(pixels=3, step_size=1000)(model, image, [0]).success


@pytest.mark.parametrize("attack", [A.JSMA(), A.SparseFool(lam=1)], ids=["jsma", "sparsefool"])
def test_value_attacks_select_the_largest_weights(attack):
    # Each value can move by about 0.5, so a margin of 5.5 needs the weights 5, 4 and 3.
    layer = nn.Linear(6, 2)
    weights = torch.tensor([1.0, -5, 2, 4, -0.5, 3])
    image = torch.full((1, 1, 2, 3), 128).byte()
    layer.weight.data = torch.stack([weights, -weights]) / 2
    layer.bias.data = torch.tensor([5.5 - weights.sum() * 128 / 255, 0])
    result = attack(nn.Sequential(nn.Flatten(), layer), image, [0])
    assert (result.images.float() - image).flatten().sign().tolist() == [0, 1, 0, -1, 0, -1]


def test_sigma_pgd0_does_not_perturb_constant_regions():
    model = build_small_cnn()
    images = make_images(12)
    images[..., :6, :] = 100
    result = A.SigmaPGD0()(model, images, model(images / 255).argmax(1))
    assert result.success.any()
    assert (result.images[..., :6, :] == 100).all()


def test_fgsm_is_one_signed_step():
    model, image = make_linear_problem(min_pixels=1)
    result = A.FGSM(eps=8)(model, image, [0])
    assert (result.images.float() - image).flatten().equal(-8 * model[1].weight[0].sign())


@pytest.mark.parametrize(
    "attack", [A.DeepFool(), A.CarliniWagner(searches=6)], ids=["deepfool", "cw"]
)
def test_l2_attacks_approximate_the_hyperplane_distance(attack):
    model, image = make_linear_problem(min_pixels=2)
    distance = model(image / 255)[0, 0] / model[1].weight[0].norm()
    assert 1 < ((attack(model, image, [0]).images.float() - image) / 255).norm() / distance < 2


def test_audit_succeeds_with_masked_gradients():
    images, labels = make_labelled_images(build_small_cnn())
    audit = A.Audit(budget=400)
    result = audit(build_masked_cnn(), images, labels)
    assert result.success.all()
    assert not result.vanished.any()


def test_grad_cam_peaks_at_the_activating_region():
    net = nn.Sequential(
        nn.Conv2d(1, 1, 1, bias=False), nn.AvgPool2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    net[0].weight.data.fill_(1)
    image = torch.zeros(1, 1, 16, 16).byte()
    image[..., 12:, :4] = 255
    cam = A.ATOA().compute_heat_map(net, image, torch.tensor([1]))[1][0]
    assert (cam[-1, 0], cam[0, -1]) == (1, 0)
    assert (
        A.ATOA(layer="0").compute_heat_map(net, image, torch.tensor([1]))[1].equal(image[0] / 255)
    )
    with pytest.raises(ConfigError, match="'head'"):
        A.ATOA(layer="head")(net, image, [1])


@pytest.mark.parametrize(
    ("name", "layer"), [("test_vit", "blocks.5.norm1"), ("test_resnet", "layer4")]
)
def test_grad_cam_selects_the_last_spatial_layer(name, layer):
    torch.manual_seed(0)
    net, images = timm.create_model(name), make_images(2, (3, 160, 160))
    actual, expected = (
        A.ATOA(layer=x).compute_heat_map(net, images, torch.tensor([1, 2]))[1]
        for x in (None, layer)
    )
    assert actual.std() > 0.05
    assert actual.equal(expected)


@given(st.integers(4, 9), st.integers(0, 1000))
def test_mutants_combine_three_distinct_other_members(size, seed):
    uniform = torch.rand(size, 3, generator=torch.Generator().manual_seed(seed))
    delta = create_mutants(0.5 + torch.eye(size) / 4, uniform, 0.5) - 0.5
    assert (delta.diagonal() == 0).all()
    assert (delta.sort().values[:, [0, -2, -1]] == torch.tensor([-0.125, 0.125, 0.25])).all()


def test_random_streams_are_uniform_and_keyed_by_the_image():
    images = make_images(3)
    draws = RandomStreams(images, 0).draw_uniform(torch.arange(3), 10_000)
    assert torch.histc(draws, 10, 0, 1).sub(3000).abs().max() < 200
    assert torch.corrcoef(draws).triu(1).abs().max() < 0.04
    assert RandomStreams(images[2:], 0).draw_uniform(torch.arange(1), 10_000).equal(draws[2:])
    assert not RandomStreams(images, 1).draw_uniform(torch.arange(3), 10_000).equal(draws)


@pytest.mark.parametrize(
    "options",
    [{"eps": 8 / 255}, {"eps": 300}, {"kappa": -1}, {"budget": 0}, {"distortion": "none.bin"}],
)
def test_errors_report_the_invalid_value(options):
    with pytest.raises(UserError, match=str(next(iter(options.values())))):
        A.GreedySwap(**options)


def test_attacks_import_neither_lightning_nor_wandb():
    code = "import sys, sparsegan.attacks; print({'pytorch_lightning', 'wandb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_sigma_zero_is_within_one_value_of_a_linear_minimum():
    model, image = make_linear_problem(min_pixels=3)
    min_values = A.GreedySwap(unit="values")(model, image, [0]).values
    assert min_values <= A.SigmaZero(unit="values")(model, image, [0]).values <= min_values + 1


@pytest.mark.parametrize("projected", [False, True])
def test_sparse_pgd_solves_a_linear_model(projected):
    model, image = make_linear_problem(min_pixels=4)
    assert A.SparsePGD(pixels=5, projected=projected)(model, image, [0]).success
    assert not A.SparsePGD(pixels=3, projected=projected, steps=50)(model, image, [0]).success


def test_an_external_function_is_seeded_and_receives_options():
    def add_noise(model, images, labels, size):
        return images + size * random.random() * np.random.rand() * torch.randn_like(images)

    model = build_small_cnn()
    state = torch.get_rng_state(), random.getstate()
    first, repeated, reseeded = (
        A.External(function=add_noise, options={"size": 9}, seed=seed)(
            model, *make_labelled_images(model)
        )
        for seed in (1, 1, 2)
    )
    assert first.success.any()
    assert first.images.equal(repeated.images)
    assert not first.images.equal(reseeded.images)
    assert torch.get_rng_state().equal(state[0])
    assert random.getstate() == state[1]


def test_the_papers_reduce_stage_tries_twelve_amplitudes_for_each_pixel():
    model = build_small_cnn()
    images, labels = make_labelled_images(model, 16)
    unreduced, paper, default = (
        A.GreedyFool(eps=20, reduce=r)(model, images, labels) for r in (False, "paper", True)
    )
    extra_passes = paper.forwards - unreduced.forwards
    assert (extra_passes % 12 == 0).all() and (extra_passes <= 12 * unreduced.pixels).all()
    assert not ((paper.images != images).any(1) & ~(unreduced.images != images).any(1)).any()
    assert paper.pixels.sum() < unreduced.pixels.sum()
    assert default.pixels.sum() <= 1.05 * paper.pixels.sum()
    assert (default.forwards + default.backwards).sum() < (
        paper.forwards + paper.backwards
    ).sum() / 3
    with pytest.raises(ConfigError, match="reduce"):
        A.GreedyFool(reduce="Paper")


def test_sigma_zero_matches_adv_lib(monkeypatch):
    monkeypatch.setitem(sys.modules, "visdom", ModuleType("visdom"))  # for its optional plots
    sigma_zero = pytest.importorskip("adv_lib.attacks").sigma_zero
    model = build_small_cnn()
    images, labels = make_labelled_images(model, 32)
    iterates = {"ours": [], "adv-lib": []}

    def record_iterates(name):
        return WrappedModel(
            model, preprocess=lambda x: iterates[name].append(x.detach().clone()) or x
        )

    reference = sigma_zero(record_iterates("adv-lib"), images / 255, labels, num_steps=100)
    result = A.SigmaZero(steps=100, unit="values", chunk=32)(
        record_iterates("ours"), images, labels
    )
    # Our first call classifies the clean images, and our iterates are rounded to 8 bits.
    for step in range(1, 4):
        differences = (iterates["ours"][step + 1] - iterates["adv-lib"][step]).abs().flatten(1)
        assert differences.amax(1).median() < 1 / 255
    assert result.success.all()
    expected_values = ((reference * 255).round() != images).sum()
    assert result.values.sum() == pytest.approx(int(expected_values), rel=0.1)
