"""The fast path, chunking and verification."""

import pytest
import timm
import torch
import torchvision
from model_fixtures import (
    CountingModel,
    LastPixelModel,
    WrappedModel,
    build_small_cnn,
    make_images,
    make_labelled_images,
    make_linear_problem,
    open_problem,
)
from torch import nn

from sparsegan import attacks as A
from sparsegan.criteria.classification import compute_class_margin


def run_exact_and_fast(model, images, smoothing=0.0):
    """Return the prepared weights, and (logits, gradient) from the model and from the engine."""
    inputs = images.float().requires_grad_()
    logits = model.eval()(inputs / 255)
    labels = logits.argmax(1)
    exact = (
        logits,
        torch.autograd.grad(compute_class_margin(logits, labels).sum(), inputs)[0].flatten(2),
    )
    with open_problem(model, images, smoothing=smoothing) as problem:
        outcome = problem.evaluate(torch.arange(len(images)), problem.clean, gradient=True)
    return problem.runner.plan.prepared_weights, exact, (outcome.logits, outcome.gradient)


@pytest.mark.parametrize(
    ("name", "folded"), [("test_resnet", True), ("test_efficientnet", True), ("test_vit", False)]
)
def test_the_fast_path_matches_the_model(name, folded):
    torch.manual_seed(0)
    model = timm.create_model(name)
    model(torch.rand(4, 3, 160, 160))  # updates the batch norm statistics
    prepared_weights, exact, fast = run_exact_and_fast(model, make_images(2, (3, 160, 160)))
    assert bool(prepared_weights.folded_norm_ids) == folded
    torch.testing.assert_close(fast, exact, atol=1e-4, rtol=1e-3)


def test_a_convolution_with_two_consumers_is_not_folded():
    class SkipConnection(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = build_small_cnn()[:2]

        def forward(self, x):
            y = self.conv(x)
            return (self.norm(y) + y).view(len(x), -1)[:, ::100]

    prepared_weights, exact, fast = run_exact_and_fast(SkipConnection(), make_images(2))
    assert not prepared_weights.folded_norm_ids
    torch.testing.assert_close(fast, exact, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "squeezenet"])
def test_forward_only_passes_agree_with_gradient_passes(name):
    torch.manual_seed(0)
    model = timm.create_model(name) if "test" in name else torchvision.models.squeezenet1_1()
    with open_problem(model.eval(), make_images(2, (3, 64, 64)), precision="bfloat16") as problem:
        assert problem.runner.plan.bfloat16
        forward_logits, gradient_logits = (
            problem.evaluate(torch.arange(2), problem.clean, gradient, record=False).logits
            for gradient in (False, True)
        )
    torch.testing.assert_close(forward_logits, gradient_logits, atol=0.01, rtol=0.02)


def test_smoothing_changes_only_the_gradient():
    _, exact, fast = run_exact_and_fast(build_small_cnn(), make_images(2), smoothing=1)
    torch.testing.assert_close(fast[0], exact[0], atol=1e-4, rtol=1e-4)
    assert 0.5 < torch.cosine_similarity(fast[1].flatten(), exact[1].flatten(), 0) < 0.99


def test_bfloat16_loses_no_success():
    model = build_small_cnn()
    images, labels = make_labelled_images(model, 64, (3, 6, 6))
    full, half = (
        A.OnePixelScan(budget=None, precision=p)(model, images, labels)
        for p in ("float32", "bfloat16")
    )
    assert half.success.equal(full.success)


def test_a_false_success_in_bfloat16_keeps_the_best_exact_result():
    """One pixel succeeds only in bfloat16, and must not replace the two that succeed exactly."""

    class BFloat16BiasedModel(nn.Module):
        def forward(self, images):
            count = (images > 0).sum((1, 2, 3))
            margin = torch.tensor([1.0, 0.001, -1, -1, -1])[count]
            margin = margin - 0.004 * (count == 1) * torch.is_autocast_enabled("cpu")
            return torch.stack([margin, 0 * margin], 1)

    class ShrinkingAttack(A.Attack):
        white_box = False

        def search(self, problem):
            for count in (4, 2, 1):
                problem.evaluate(torch.arange(1), (torch.arange(4) < count).float().view(1, 1, 4))

    assert (
        ShrinkingAttack(precision="bfloat16")(
            BFloat16BiasedModel(), torch.zeros(1, 1, 2, 2), [0]
        ).pixels
        == 2
    )


def test_sparsefool_continues_after_a_false_success_in_bfloat16():
    linear, image = make_linear_problem(min_pixels=3)

    class FalseSuccessModel(nn.Module):
        def forward(self, images):
            is_biased = (images * 255 - image).abs().sum((1, 2, 3)) > 1
            is_biased &= torch.is_autocast_enabled("cpu")
            with torch.autocast("cpu", enabled=False):
                margin = linear(images).diff().neg()
            return torch.cat([margin * (margin.abs() + 0.1), 2.0 * is_biased[:, None]], 1)

    assert A.SparseFool(lam=1, precision="bfloat16")(FalseSuccessModel(), image, [0]).success


def test_a_model_that_is_inaccurate_in_bfloat16_is_searched_in_float32():
    model = build_small_cnn()
    images, labels = make_labelled_images(model)
    model[0].bias.data += 1000
    model.insert(1, WrappedModel(nn.Identity(), lambda y: y - 1000))
    half, full = (A.GreedyFool(precision=p)(model, images, labels) for p in ("bfloat16", "float32"))
    assert half.images.equal(full.images)


def test_the_chunk_size_is_halved_when_out_of_memory():
    def limit_batch_size(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return images

    model = build_small_cnn()
    images, labels = make_labelled_images(model)
    result = A.GreedyFool()(WrappedModel(model, preprocess=limit_batch_size), images, labels)
    assert result.pixels.equal(A.GreedyFool()(model, images, labels).pixels)


def test_a_large_population_is_built_a_chunk_at_a_time():
    model = CountingModel(LastPixelModel())
    with torch.profiler.profile(profile_memory=True) as profile:
        A.OnePixel(population=400, budget=420, chunk=32)(
            model, torch.zeros(4, 3, 224, 224), [0] * 4
        )
    assert model.max_batch_size == 32
    assert max(event.cpu_memory_usage for event in profile.events()) <= 2 * 32 * 3 * 224 * 224 * 4


def test_a_result_outside_the_threat_model_raises():
    class OutOfBoundsAttack(A.Attack):
        def search(self, problem):
            problem.evaluate(torch.arange(1), problem.clean + 100)

    with pytest.raises(RuntimeError, match="eps"):
        OutOfBoundsAttack(eps=10)(LastPixelModel(), torch.full((1, 1, 2, 2), 0.5), [0])
