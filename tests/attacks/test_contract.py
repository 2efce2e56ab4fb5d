"""The properties that every attack's `search` must have. test_base.py covers the base class."""

import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from model_fixtures import (
    CountingModel,
    LastPixelModel,
    WrappedModel,
    build_masked_cnn,
    build_small_cnn,
    make_images,
    make_labelled_images,
    make_linear_problem,
    take_sign_step,
)
from PIL import Image

from sparsegan import attacks as A
from sparsegan.engine import Flag
from sparsegan.engine.problem.flags import InconclusiveAttackWarning
from sparsegan.utils.errors import ConfigError

ATTACKS = [
    A.GreedySwap(budget=60),
    A.GreedyFool(steps=60),
    A.Audit(budget=200),
    A.ATOA(budget=200),
    A.OnePixelScan(budget=200),
    A.OnePixel(budget=200, population=40),
    A.SparseRS(pixels=6, budget=100),
    A.RandomPixels(tries=8, budget=150),
    A.JSMA(steps=30),
    A.SparseFool(steps=5),
    A.SigmaZero(steps=30),
    A.SparsePGD(steps=30),
    A.PGD0(restarts=1),
    A.SigmaPGD0(restarts=1),
    A.FGSM(eps=40),
    A.IFGSM(eps=40),
    A.CarliniWagner(searches=2, steps=20),
    A.DeepFool(steps=8),
    A.External(function=take_sign_step),
]
pytestmark = pytest.mark.filterwarnings(
    "ignore::sparsegan.engine.problem.flags.InconclusiveAttackWarning"
)


@pytest.fixture(params=ATTACKS, ids=lambda attack: type(attack).__name__)
def attack(request):
    return request.param


@pytest.fixture
def model():
    return build_small_cnn()


def reload_from_png(image):
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "png")
    return torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)


def test_every_exported_attack_is_listed():
    exported = {name for name in A.__all__ if issubclass(getattr(A, name), A.Attack)}
    assert {type(attack).__name__ for attack in ATTACKS} == exported - {"Attack"}


@pytest.mark.parametrize(("precision", "unit"), [("float32", "pixels"), ("bfloat16", "values")])
def test_successes_sizes_and_pass_counts_are_exact(attack, model, precision, unit):
    images, labels = make_labelled_images(model, 12)
    counting_model, inputs = CountingModel(model), images.clone()
    result = replace(attack, chunk=8, precision=precision, unit=unit)(
        counting_model, inputs, labels
    )
    assert result.execution.precisions == {precision}
    assert result.success.any()
    assert inputs.equal(images)

    reloaded = torch.stack([reload_from_png(image) for image in result.images])
    for batch_size in (1, 32):
        predictions = torch.cat([model(x / 255).argmax(1) for x in reloaded.split(batch_size)])
        assert (predictions != labels).equal(result.success)
    assert (reloaded != images).any(1).sum((1, 2)).equal(result.pixels)
    assert (reloaded != images).sum((1, 2, 3)).equal(result.values)
    assert result.size.equal(getattr(result, unit))
    assert (result.pixels > 0).equal(result.success)
    assert [steps[-1][1] if steps else 0 for steps in result.improvements] == result.size.tolist()

    assert result.forwards.sum() == counting_model.forwards
    assert result.backwards.sum() == counting_model.backwards
    assert counting_model.max_batch_size == 8
    assert (result.forwards + result.backwards).max() <= attack.get_max_passes()


def test_perturbations_respect_eps_and_the_mask(attack, model):
    images, labels = make_labelled_images(model, 12)
    mask = torch.zeros(12, 12, dtype=torch.bool)
    mask[2:10, 5:] = True
    result = replace(attack, eps=120)(model, images / 255, labels, mask=mask)
    assert result.images.dtype == torch.float32
    assert result.success.any()
    assert result.images[..., ~mask].equal(images[..., ~mask] / 255)
    intensities = (result.images * 255).round()
    assert (intensities / 255).equal(result.images)
    assert (intensities - images).abs().max() <= 120


@pytest.mark.parametrize("shape", [(1, 12, 20), (3, 21, 13)])
def test_the_last_pixel_is_reachable(attack, shape):
    images = make_images(1, shape)
    images[..., -1, -1] = 140
    options = {
        A.OnePixel: {"budget": 4000, "population": 400},
        A.SparseRS: {"budget": 4000},
        A.CarliniWagner: {"searches": 4, "steps": 100},
    }
    result = replace(attack, **options.get(type(attack), {}))(LastPixelModel(), images, [0])
    assert result.success.all()
    assert result.images[..., -1, -1].float().mean() > 0.58 * 255


def test_a_robust_image_has_one_termination_flag_and_respects_the_budget(attack, model):
    model[-1].bias.data[0] += 40
    result = replace(attack, eps=2)(model, make_images(2), [0, 0])
    assert not (result.success | result.error).any()
    (flag,) = (flag for flag, mask in result.flags.items() if mask.any())
    assert flag in (Flag.BUDGET_EXHAUSTED, attack.termination_reason)
    assert (result.forwards + result.backwards).max() <= attack.get_max_passes()


def test_masked_gradients_never_count_as_robust(attack, model):
    result = attack(build_masked_cnn(), *make_labelled_images(model))
    if attack.needs_gradients() or isinstance(attack, A.External):
        assert result.error.any()
        assert (result.error != result.success).all()
    else:
        assert result.success.any()
        assert not result.error.any()


def test_a_result_does_not_depend_on_the_other_images(attack, model):
    images, labels = make_labelled_images(model)
    expected = attack(model, images, labels)
    index = int(expected.success.nonzero()[-1])
    single = attack(model, images[index, None], labels[index, None])
    assert single.success
    if not isinstance(attack, A.CarliniWagner):  # Foolbox stops it early on the batch's total loss
        expected_support = (expected.images[index] != images[index]).any(0)
        assert (single.images[0] != images[index]).any(0).equal(expected_support)

    def inject_nan_gradient(x):
        if x.requires_grad:
            is_marked = x[:, 1, -1, -1].detach() == images[2, 1, -1, -1] / 255
            x.register_hook(lambda g: g.masked_fill(is_marked.view(-1, 1, 1, 1), torch.nan))
        return x

    result = attack(WrappedModel(model, preprocess=inject_nan_gradient), images, labels)
    others = torch.arange(6) != 2
    assert result.pixels[others].equal(expected.pixels[others])
    assert not result.error[others].any()
    if attack.needs_gradients():
        assert result.error[2] != result.success[2]
    elif isinstance(attack, A.GreedySwap | A.Audit):
        assert result.success[2]


@pytest.mark.parametrize(
    "postprocess",
    [lambda z: 0 * z + torch.arange(4), lambda z: torch.arange(4.0).repeat(len(z), 1)],
    ids=["zero-gradient", "detached"],
)
def test_a_constant_model_is_an_error_with_a_warning(attack, model, postprocess):
    with pytest.warns(InconclusiveAttackWarning, match="SparseRS"):
        result = attack(WrappedModel(model, postprocess), make_images(2), [3, 3])
    assert not result.success.any()
    assert result.error.all()
    assert (result.flags[Flag.GRADIENT_VANISHED] | result.flags[Flag.CONSTANT_OUTPUT]).all()
    assert (result.forwards + result.backwards).max() <= (getattr(attack, "budget", None) or 5)


def test_a_linear_model_is_fooled_unless_the_attack_changes_only_one_pixel(attack):
    model, image = make_linear_problem(min_pixels=4)
    options = {
        A.SparseRS: {"budget": 2000},
        A.SigmaPGD0: {"reach": 4},
        A.CarliniWagner: {"searches": 6, "steps": 100},
        A.RandomPixels: {"tries": 200, "budget": 2000},
    }
    result = replace(attack, **options.get(type(attack), {}))(model, image, [0])
    if isinstance(attack, A.ATOA | A.OnePixelScan | A.OnePixel):
        assert not result.success and result.images.equal(image)
    else:
        assert result.success and result.pixels >= 4


def test_only_the_target_is_a_success(attack, model):
    images, labels = make_labelled_images(model, 16)
    targets = (labels + 1) % 4
    targets[0] = labels[0]
    if not attack.can_target:
        with pytest.raises(ConfigError, match=type(attack).__name__):
            attack(model, images, labels, targets)
        return
    result = attack(model, images, labels, targets)
    assert result.success.any()
    assert result.flags[Flag.TARGET_IS_LABEL][0] and not result.success[0]
    assert model(result.images / 255).argmax(1).equal(targets.where(result.success, labels))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_results_hold_on_the_cpu(attack, model):
    images, labels = make_labelled_images(model, 12)
    result = replace(attack, precision="bfloat16")(copy.deepcopy(model).cuda(), images, labels)
    assert result.success.any()
    assert (model(result.images / 255).argmax(1) != labels).equal(result.success)
