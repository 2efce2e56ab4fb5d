"""Padding, graph replay, compilation and the runtime cache. They use CUDA where it is available."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import (
    CountingModel,
    WrappedModel,
    build_small_cnn,
    make_images,
    make_labelled_images,
    make_linear_problem,
    open_problem,
)

from sparsegan import attacks as A
from sparsegan.engine.problem import problem_builder
from sparsegan.engine.runtime import graphs
from sparsegan.engine.runtime.batching import Batching
from sparsegan.engine.runtime.cache import RuntimeCache, use_runtime_cache
from sparsegan.engine.runtime.report import collect_report
from sparsegan.utils.errors import UserError

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GRAPHS = "cuda_graphs" if DEVICE.type == "cuda" else "emulated_graphs"
ATTACK = A.GreedySwap(budget=40, chunk=16, static_shapes=True, precision="float32")


@pytest.fixture
def model():
    return build_small_cnn().to(DEVICE)


@pytest.fixture
def batch():
    return [x.to(DEVICE) for x in make_labelled_images(build_small_cnn(), 7)]


def assert_results_equal(actual, expected):
    for name in ("images", "success", "forwards", "backwards"):
        assert getattr(actual, name).equal(getattr(expected, name)), name


def get_fallback_causes(result, component):
    return " ".join(x.cause for x in result.execution.fallbacks if x.component == component)


@given(st.integers(1, 5000))
def test_calls_have_at_most_seven_sizes(chunk_size):
    batching = Batching(chunk_size, 64, static_shapes=True, granularity=1)
    sizes = {count: batching.get_padded_size(count) for count in range(1, chunk_size + 1)}
    assert len(set(sizes.values())) <= 7
    assert all(count <= size == sizes[size] <= chunk_size for count, size in sizes.items())


@pytest.mark.parametrize(
    "attack",
    [A.GreedySwap(budget=60), A.GreedyFool(), A.ATOA(budget=60), A.SparseRS(budget=20), A.FGSM()],
    ids=lambda attack: type(attack).__name__,
)
def test_padding_changes_no_result_or_pass_count(attack):
    weights = (torch.arange(3 * 432, device=DEVICE) ** 2 % 97 - 48).view(3, 432).double()
    call_sizes = set()

    def compute_integer_logits(images):
        call_sizes.add(len(images))
        return ((images.double() * 255).flatten(1) @ weights.T / 1024).float()

    images = make_images(21).to(DEVICE)
    arguments = compute_integer_logits, images, compute_integer_logits(images / 255).argmax(1)
    expected = replace(attack, chunk=16, static_shapes=False)(*arguments)
    call_sizes.clear()
    assert_results_equal(replace(attack, chunk=16, static_shapes=True)(*arguments), expected)
    assert call_sizes <= {1, 2, 4, 8, 16}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("preprocess", [lambda x: x, lambda x: (x * 15).round() / 15])
def test_graph_replay_equals_eager_execution(model, batch, precision, preprocess):
    attack, model = (
        replace(ATTACK, precision=precision),
        WrappedModel(model, preprocess=preprocess),
    )
    captured = attack(model, *batch)
    with model.register_forward_hook(lambda *_: None):
        eager = attack(model, *batch)
    assert GRAPHS in captured.execution.optimizations - eager.execution.optimizations
    assert not get_fallback_causes(captured, GRAPHS)
    assert "hooks" in get_fallback_causes(eager, GRAPHS)
    assert_results_equal(captured, eager)


@pytest.mark.parametrize(
    ("preprocess", "operation"),
    [
        (lambda x: x if x.sum() > 0 else -x, "bool()"),
        (lambda x: x + 0 * x[x > 2].sum(), "index"),
        (lambda x: x * x.new_tensor([1.0]), "torch.tensor"),
        (lambda x: x + 0 * x.detach().tolist()[0][0][0][0], "tolist"),
    ],
)
def test_a_host_dependency_runs_eagerly(model, batch, preprocess, operation):
    result = ATTACK(WrappedModel(model, preprocess=preprocess), *batch)
    assert result.success.all()
    assert GRAPHS not in result.execution.optimizations
    assert operation in get_fallback_causes(result, GRAPHS)


def test_a_stateful_model_runs_eagerly(model, batch):
    result = ATTACK(counting_model := CountingModel(model), *batch)
    assert "attributes" in get_fallback_causes(result, GRAPHS)
    assert result.execution.model_inputs == counting_model.forwards > result.forwards.sum()


def test_an_incorrect_replay_is_never_used(model, batch, monkeypatch):
    expected = ATTACK(model, *batch)
    monkeypatch.setattr(
        graphs.GraphPool, "capture_function", lambda _, function, device: (function(), lambda: None)
    )
    result = ATTACK(model, *batch)
    assert "differs" in get_fallback_causes(result, GRAPHS)
    assert_results_equal(result, expected)


def test_a_failed_capture_runs_eagerly(model, batch, monkeypatch):
    expected, capture_function = ATTACK(model, *batch), graphs.GraphPool.capture_function

    def capture_with_error(pool, function, device):
        def run_and_raise():
            function()
            raise RuntimeError("operation not permitted when stream is capturing")

        return capture_function(pool, run_and_raise, device)

    monkeypatch.setattr(graphs.GraphPool, "capture_function", capture_with_error)
    result = ATTACK(model, *batch)
    assert "not permitted" in get_fallback_causes(result, GRAPHS)
    assert_results_equal(result, expected)


@pytest.mark.parametrize(
    "modify",
    [
        lambda model: model[0].weight.data.mul_(1.01),
        lambda model: model[0].weight.data.copy_(model[0].weight.data.flip(0)),
        lambda model: model[1].running_mean.add_(0.01),
        lambda model: setattr(model[1], "eps", 0.01),
    ],
    ids=["scale", "permute", "buffer", "attribute"],
)
def test_the_cache_lasts_until_the_model_changes(model, batch, modify, monkeypatch):
    prepared_count = 0

    class CountedWeights(problem_builder.PreparedWeights):
        def __init__(self, *args, **kwargs):
            nonlocal prepared_count
            prepared_count += 1
            super().__init__(*args, **kwargs)

    monkeypatch.setattr(problem_builder, "PreparedWeights", CountedWeights)
    with use_runtime_cache(RuntimeCache()):
        assert_results_equal(ATTACK(model, *batch), ATTACK(model, *batch))
        assert prepared_count == 1
        modify(model)
        labels = model(batch[0] / 255).argmax(1)
        cached = ATTACK(model, batch[0], labels)
    assert prepared_count == 2
    assert not cached.execution.fallbacks
    assert_results_equal(cached, ATTACK(model, batch[0], labels))


def test_compilation_keeps_the_surrogate_gradient(model, batch, monkeypatch):
    if DEVICE.type == "cpu":  # Inductor takes a minute on two cores
        compile_module = torch.compile
        monkeypatch.setattr(torch, "compile", lambda x, **_: compile_module(x, backend="aot_eager"))
    images, indices = batch[0], torch.arange(7, device=DEVICE)
    outcomes = []
    for options in ({"smoothing": 1, "compile": True}, {"smoothing": 1}, {}):
        with (
            collect_report() as report,
            open_problem(model, images, static_shapes=True, **options) as problem,
        ):
            for _ in range(5):  # the last calls are replays
                outcome = problem.evaluate(indices, problem.clean, gradient=True)
        outcomes.append((outcome.logits, outcome.gradient))
        assert ("compile" in report.optimizations) == ("compile" in options)
        assert not report.fallbacks
    compiled, smoothed, exact = outcomes
    torch.testing.assert_close(compiled, smoothed, atol=1e-4, rtol=1e-3)
    assert not torch.allclose(smoothed[1], exact[1], atol=1e-4, rtol=1e-3)


def test_a_failed_compilation_is_reported(monkeypatch):
    def raise_compiler_error(*inputs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_compiler_error)
    with pytest.raises(UserError, match=r"torch\.compile fails.*no C\+\+ compiler"):
        A.GreedySwap(compile=True)(*make_linear_problem(), [0])
