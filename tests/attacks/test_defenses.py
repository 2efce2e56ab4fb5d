"""GreedySwap and Audit on models with an outlier filter, or with a misleading gradient."""

import model_fixtures
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.zoo.preprocessing import OUTLIER_FILTERS, PREPROCESSORS, extract_windows
from sparsegan import attacks as A
from sparsegan.attacks.greedyswap.filter_probe import find_transmitted_bounds
from sparsegan.attacks.greedyswap.fixed_size_search import FixedSizeState, search_fixed_size
from sparsegan.attacks.greedyswap.outlier_probe import is_suppressing_outliers
from sparsegan.attacks.greedyswap.state import SearchSpace
from sparsegan.engine import SIZE_NOT_FOUND

GRAY_IMAGE = torch.full((1, 3, 12, 12), 128).byte()


def create_filtered_linear_model(preprocess, required_size, max_amplitude):
    """Return a model that needs `required_size` pixels of GRAY_IMAGE at `max_amplitude`."""
    weights = torch.randn(3, 12, 12, generator=torch.Generator().manual_seed(0))
    gains = (weights.abs().sum(0) * max_amplitude / 255).flatten().sort(descending=True).values
    margin = gains[: required_size - 1].sum() + gains[required_size - 1] / 2
    layer = nn.Conv2d(3, 2, 12)
    layer.weight.data = torch.stack([weights, 0 * weights])
    layer.bias.data = torch.tensor([margin - weights.sum() * 128 / 255, 0])
    return model_fixtures.WrappedModel(nn.Sequential(layer, nn.Flatten()), preprocess=preprocess)


@pytest.mark.parametrize("attack", [A.GreedySwap(), A.Audit(budget=1000)], ids=["default", "Audit"])
@pytest.mark.parametrize(
    ("name", "max_amplitude"), [("dead-pixel", 126), ("median-outlier", 63), ("numpy-outlier", 89)]
)
def test_the_minimum_behind_an_outlier_filter_is_reached(attack, name, max_amplitude):
    model = create_filtered_linear_model(OUTLIER_FILTERS[name], 4, max_amplitude)
    assert 1 <= attack(model, GRAY_IMAGE, [0]).pixels <= 4


def test_the_transmitted_bounds_are_those_of_the_filter():
    model = create_filtered_linear_model(OUTLIER_FILTERS["median-outlier"], 4, 63)
    with model_fixtures.open_problem(model, GRAY_IMAGE, smoothing=1) as problem:
        lower, upper = find_transmitted_bounds(problem).threat_model.delta_bounds
    assert (lower.unique().tolist(), upper.unique().tolist()) == ([-62], [62])


@pytest.mark.parametrize("name", ["plain", "round", "stretch", "blur", "gamma", "numpy"])
def test_monotonic_preprocessing_is_not_an_outlier_filter(name):
    with model_fixtures.open_problem(
        model_fixtures.WrappedModel(
            model_fixtures.build_small_cnn(), preprocess=PREPROCESSORS[name]
        ),
        model_fixtures.make_images(4),
    ) as problem:
        initial_passes = problem.history.count_passes()
        assert find_transmitted_bounds(problem) is None
        assert (problem.history.count_passes() - initial_passes).max() <= (name != "plain") * 4


@pytest.mark.parametrize("budget", [30, 60, 200])
@pytest.mark.parametrize("attack_class", [A.GreedySwap, A.Audit])
def test_the_probes_stay_within_the_budget(attack_class, budget):
    model = create_filtered_linear_model(OUTLIER_FILTERS["median-outlier"], 4, 63)
    result = attack_class(budget=budget)(
        counting_model := model_fixtures.CountingModel(model), GRAY_IMAGE, [0]
    )
    assert result.forwards == counting_model.forwards
    assert result.forwards + result.backwards <= budget


class HiddenTriggerModel(nn.Module):
    """Three pixels of one row at their bounds fool it. Its gradient shows a saturating term."""

    def forward(self, images):
        delta = images - 128 / 255
        trigger_count = (delta[:, :, 5].abs().amin(1) > 0.4).sum(1)
        margin = 1 - 0.02 * trigger_count**4 - 0.05 * (30 * delta).tanh().mean(1).sum((1, 2))
        return torch.stack([margin, -margin], 1)


def test_only_a_saturating_model_suppresses_outliers():
    linear_model = create_filtered_linear_model(lambda x: x, 4, 127)
    for model, expected in ((HiddenTriggerModel(), True), (linear_model, False)):
        with model_fixtures.open_problem(model, GRAY_IMAGE) as problem:
            assert is_suppressing_outliers(SearchSpace.from_problem(problem)).item() == expected


def test_the_default_attack_searches_at_reported_sizes_where_gradients_mislead():
    assert A.GreedyFool()(HiddenTriggerModel(), GRAY_IMAGE, [0]).pixels > 5
    assert A.GreedySwap()(HiddenTriggerModel(), GRAY_IMAGE, [0]).pixels <= 5


@given(st.integers(0, 10**6), st.sampled_from(["pixels", "values", "rows"]), st.integers(1, 3))
def test_fixed_size_candidates_respect_the_size_and_the_bounds(seed, unit, size):
    model, image = model_fixtures.make_linear_problem(seed, 30, eps=100)
    candidates = []
    recording_model = model_fixtures.WrappedModel(
        model, preprocess=lambda x: candidates.append(x) or x
    )
    with model_fixtures.open_problem(
        recording_model, image, 100, unit, gradients=False, budget=40
    ) as problem:
        state = FixedSizeState.from_clean(SearchSpace.from_problem(problem), 3)
        search_fixed_size(state, torch.tensor([size]), abort=False)
    delta = (torch.cat(candidates) * 255).round() - image
    assert problem.threat_model.units.count_changed(delta).max() == size
    assert delta.abs().max() <= 100
    assert problem.history.count_passes() <= 40
    assert problem.sizes == SIZE_NOT_FOUND


def clamp_to_neighbors(x):
    neighbors = extract_windows(x)[..., [0, 1, 2, 3, 5, 6, 7, 8]]
    return x.clamp(neighbors.amin(-1), neighbors.amax(-1))


def test_a_pair_is_found_that_only_the_second_competing_class_responds_to():
    weights = torch.zeros(3, 3, 12, 12)
    weights[1], weights[2, :, 9, 2:4] = 0.05, torch.tensor([1.0, -1, 1])[:, None]
    layer = nn.Conv2d(3, 3, 12)
    layer.weight.data = weights
    layer.bias.data = torch.tensor([0, -1, -2.9]) - weights.sum((1, 2, 3)) * 128 / 255
    network = nn.Sequential(layer, nn.Flatten())
    model = model_fixtures.WrappedModel(network, preprocess=clamp_to_neighbors)
    with model_fixtures.open_problem(model, GRAY_IMAGE, smoothing=1, budget=60) as problem:
        state = FixedSizeState.from_clean(SearchSpace.from_problem(problem), 2)
        search_fixed_size(state, torch.tensor([2]), abort=True)
        assert problem.sizes == 2


def test_an_adjacent_pair_defeats_a_filter_that_removes_all_isolated_pixels():
    model = create_filtered_linear_model(clamp_to_neighbors, 2, 127)
    layer = model.model[0]
    layer.weight.data[0, :, 4, 6:8] = 6
    layer.bias.data[0] = 15 - layer.weight.data[0].sum() * 128 / 255
    with model_fixtures.open_problem(model, GRAY_IMAGE, smoothing=1, budget=300) as problem:
        state = FixedSizeState.from_clean(SearchSpace.from_problem(problem), 2)
        search_fixed_size(state, torch.tensor([2]), abort=True)
        assert problem.sizes == 2
