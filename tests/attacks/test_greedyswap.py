"""GreedySwap's phases, each alone, and its schedule."""

import model_fixtures
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparsegan import attacks as A
from sparsegan.attacks.greedyswap.anneal import anneal_mask, compute_soft_top_k
from sparsegan.attacks.greedyswap.grow import grow_set
from sparsegan.attacks.greedyswap.local_search import LocalSearchState
from sparsegan.attacks.greedyswap.query import QuerySearchState, search_by_queries
from sparsegan.attacks.greedyswap.rectangle_search import (
    initialize_from_batch_image,
    search_rectangles,
)
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import SearchSpace
from sparsegan.attacks.greedyswap.swap import swap_units
from sparsegan.attacks.greedyswap.trim import trim_dense_delta
from sparsegan.engine import SIZE_NOT_FOUND
from sparsegan.engine.problem.units import Units

SEEDS = st.integers(0, 10**6)
GREY = torch.full((1, 1, 8, 8), 128).byte()


def withheld(model):
    """The model behind a wall: only its answers get out."""
    return lambda images: torch.tensor(model(images).tolist())


def fooled_densely(space):
    assert space.evaluate_delta(space.compute_corners(space.get_clean_gradient())[0]).fooled.all()


class Specks(nn.Module):
    """Each pixel helps class 1 most when 64 levels brighter, and not at all at its bound.

    Six such pixels fool it.
    """

    def forward(self, images):
        change = (images * 255 - 128) / 64
        worth = (2 * change - change**2).flatten(1)
        lead = 5.5 - (worth * torch.linspace(0.98, 1, 64)).sum(1)
        return torch.stack([lead, 0 * lead], 1)


@given(SEEDS, st.integers(1, 12))
def test_growing_fools_a_linear_model_with_few_to_spare(seed, needed):
    with model_fixtures.open_problem(*model_fixtures.make_linear_problem(seed, needed)) as problem:
        grow_set(SearchSpace.from_problem(problem), 14)
        assert needed <= problem.sizes <= 1.2 * needed + 1


@given(SEEDS, st.integers(1, 12))
def test_swapping_comes_down_to_the_minimum(seed, needed):
    with model_fixtures.open_problem(*model_fixtures.make_linear_problem(seed, needed)) as problem:
        fooled_densely(space := SearchSpace.from_problem(problem))
        swap_units(LocalSearchState.from_delta(space, space.get_best_delta()), 40)
        assert problem.sizes == needed


@given(SEEDS)
def test_annealing_ends_on_the_strongest_pixels(seed):
    with model_fixtures.open_problem(*model_fixtures.make_linear_problem(seed, 8)) as problem:
        grow_set(space := SearchSpace.from_problem(problem), 14)
        state = anneal_mask(space, 20)
        strongest = (
            space.compute_corners(space.get_clean_gradient())[1][0].topk(int(state.size)).indices
        )
        assert state.size >= 5
        assert (state.delta[0, :, strongest] != 0).any(0).sum() >= state.size - 1


@given(SEEDS, st.floats(1, 30), st.floats(0.05, 0.5))
def test_shares_add_up_to_the_size(seed, size, temperature):
    gain = torch.rand(1, 200, generator=torch.Generator().manual_seed(seed))
    shares = compute_soft_top_k(gain, torch.tensor([size]), temperature, 30)
    assert shares.sum() == pytest.approx(size, rel=0.15)
    assert (shares[0, gain[0].argsort()].diff() >= -1e-6).all()


def test_trimming_finds_changes_that_growing_jumps_over():
    with model_fixtures.open_problem(Specks(), GREY) as problem:
        grow_set(space := SearchSpace.from_problem(problem), 14)
        assert problem.sizes > 12
        assert not trim_dense_delta(space, 80)
        assert problem.sizes == 6
    assert A.GreedySwap(budget=200)(Specks(), GREY, [0]).pixels == 6


@pytest.mark.parametrize("needed", [1, 2, 3, 6])
def test_queries_alone_reach_a_linear_minimum(needed):
    with model_fixtures.open_problem(
        *model_fixtures.make_linear_problem(0, needed, (1, 6, 6)), gradients=False
    ) as problem:
        search_by_queries(
            QuerySearchState.from_clean(SearchSpace.from_problem(problem, target_size=needed)), 600
        )
        assert problem.sizes == needed
        assert not problem.history.backwards


def bright(images):
    """Only its class gets out: 1 where the image is mostly bright, which noise never is."""
    return nn.functional.one_hot((images.mean((1, 2, 3)) > 0.8).long(), 2).float()


def test_a_flood_fools_where_scattered_pixels_do_nothing():
    with model_fixtures.open_problem(bright, GREY, gradients=False) as problem:
        search_by_queries(
            QuerySearchState.from_clean(space := SearchSpace.from_problem(problem)), 100
        )
        assert problem.sizes == SIZE_NOT_FOUND
        search_rectangles(space, 200)
        assert problem.sizes <= 64


def test_the_last_resort_is_another_image():
    images = model_fixtures.make_images(2)

    def lock(x):
        return (
            nn.functional.one_hot((x * 255 - images[1]).abs().amax((1, 2, 3)).lt(1).long(), 2) * 1.0
        )

    with model_fixtures.open_problem(lock, images, gradients=False) as problem:
        initialize_from_batch_image(SearchSpace.from_problem(problem))
        assert problem.history.images.equal(images.flip(0).flatten(2).float())


def test_the_default_budget_stretches_only_for_images_that_need_it():
    model, image = model_fixtures.make_linear_problem(min_pixels=4)
    plain, blind = (A.GreedySwap()(m, image, [0]) for m in (model, withheld(model)))
    assert plain.pixels == blind.pixels == 4
    probe_passes = 2 * SETTINGS.outlier_probe.sample_count
    assert (
        plain.forwards + plain.backwards - probe_passes
        <= 200
        < blind.forwards - probe_passes
        <= 1000
    )


def test_passes_go_to_the_counts_just_above_a_size_of_at():
    def passes(needed, attack):
        result = attack(*model_fixtures.make_linear_problem(min_pixels=needed), [0])
        assert result.pixels <= max(needed, 5)
        return int(result.forwards + result.backwards)

    decided, close, far = (passes(needed, A.GreedySwap(at=[5])) for needed in (3, 6, 20))
    assert decided < 30
    assert far <= 200 + 2 * SETTINGS.outlier_probe.sample_count < close
    assert close <= 1000 + SETTINGS.fixed_size.max_passes
    assert passes(6, A.GreedySwap(at=[5], budget=200)) <= 200
    assert passes(3, A.Audit(at=[5])) < 30
    assert 4 not in A.GreedySwap(at=[5, 9]).get_tested_sizes()


def test_a_model_that_gives_only_its_class_is_fooled():
    assert 39 <= A.GreedySwap()(bright, GREY, [0]).pixels <= 44  # 39 white pixels are the fewest


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("unit", ["values", "rows", "columns", "tiles:4"])
def test_each_unit_is_minimised(unit, gradients):
    model, image = model_fixtures.make_linear_problem(min_pixels=2 if unit == "values" else 8)
    weights, x = model[1].weight[0].view(1, 3, 36).detach(), image.flatten(2) / 255
    falls = Units(unit, (3, 6, 6)).sum_values(weights.abs() * torch.where(weights > 0, x, 1 - x))[0]
    needed = (falls.sort(descending=True).values.cumsum(0) < model(image / 255)[0, 0]).sum() + 1
    attack = A.GreedySwap(unit=unit, enough=int(needed) + (not gradients))
    found = attack(model if gradients else withheld(model), image, [0]).size
    assert found == needed if gradients else needed <= found <= needed + 1


@pytest.mark.parametrize("attack", [A.GreedySwap(grey=True), A.GreedyFool(grey=True)])
def test_grey_moves_all_channels_the_same_way(attack):
    model = model_fixtures.build_small_cnn()
    images, labels = model_fixtures.make_labelled_images(model, 12)
    result = attack(model, images, labels)
    ways = (result.images.float() - images).sign()
    assert result.success.all()
    assert not ((ways.amax(1) > 0) & (ways.amin(1) < 0)).any()
    attack.grey = False
    ways = (attack(model, images, labels).images.float() - images).sign()
    assert ((ways.amax(1) > 0) & (ways.amin(1) < 0)).any()


def test_audit_starts_where_the_default_ends_and_says_how_far_it_moved():
    model = model_fixtures.build_small_cnn()
    model[-1].bias.data[0] += 6
    images, labels = model_fixtures.make_labelled_images(model, 16)
    audit, half = (
        attack(model, images, labels) for attack in (A.Audit(budget=400), A.GreedySwap(budget=200))
    )
    assert (audit.pixels <= half.pixels).all()
    late = {flag: held for flag, held in audit.flags.items() if flag.startswith("late_")}
    moved = audit.pixels < half.pixels
    assert torch.stack(list(late.values())).sum(0).equal(moved.long())
    (warning,) = A.Audit().collect_warnings(
        {flag: int(held.sum()) for flag, held in late.items()}, 16
    )
    assert f"lowered the size on {int(moved.sum())} of 16" in warning
