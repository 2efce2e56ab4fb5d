"""What `Attack.__call__` guarantees, whatever the subclass's `search` does."""

import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import create_silent_trainer
from model_fixtures import (
    CountingModel,
    WrappedModel,
    build_noisy_cnn,
    build_small_cnn,
    make_images,
    make_labelled_images,
    take_sign_step,
)
from pytorch_lightning import LightningModule

from sparsegan import attacks as A
from sparsegan.engine import Flag
from sparsegan.utils.errors import DataError, ModelError, ModelSetupError

ATTACK = A.GreedySwap(budget=60)
# The three callers of a model: the engine's runner, Grad-CAM, and third-party code.
for_each_model_caller = pytest.mark.parametrize(
    "attack",
    [ATTACK, A.ATOA(budget=200), A.External(function=take_sign_step)],
    ids=lambda attack: type(attack).__name__,
)


class ScriptedAttack(A.Attack):
    """Evaluates one black image with 4, 1, 3, 4 and then 2 of its pixels set to 1."""

    white_box = False

    def search(self, problem):
        for size in (4, 1, 3, 4, 2):
            problem.evaluate(torch.arange(1), (torch.arange(4) < size).float().view(1, 1, 4))
        return {"a free-text note": problem.attackable_mask}


def run_scripted_attack(margins_by_size):
    def compute_logits(images):
        margins = torch.tensor(margins_by_size)[(images > 0).sum((1, 2, 3))]
        return torch.stack([margins + 5, torch.full_like(margins, 5)], 1)

    return ScriptedAttack()(compute_logits, torch.zeros(1, 1, 2, 2), [0])


@pytest.fixture
def model():
    return build_small_cnn()


def assert_same_successes(actual, expected):
    assert expected.success.any()
    assert actual.success.equal(expected.success)
    assert actual.images.equal(expected.images)


def test_improvements_record_the_pass_count_of_each_smaller_success():
    result = run_scripted_attack([1.0, 1, -1, -1, -1])
    # The clean image and the check of the execution plan precede the first candidate.
    assert result.improvements == [[(3, 4), (5, 3), (7, 2)]]
    assert (result.size, result.forwards) == (2, 8)


@pytest.mark.parametrize(("margin", "expected_size"), [(0.0, 3), (-1e-5, 3), (-0.01, 2)])
def test_a_tie_within_rounding_noise_is_no_success(margin, expected_size):
    assert run_scripted_attack([1.0, 1, margin, -1, -1]).size == expected_size


def test_a_search_may_return_free_text_flags():
    flags = run_scripted_attack([1.0, 0.9, 0.8, 0.7, 0.6]).flags
    assert {flag for flag in flags if flags[flag]} == {"a free-text note", Flag.STEPS_EXHAUSTED}


@pytest.mark.parametrize(
    ("transform", "reported_value"),
    [
        (lambda x: x / 255 * 4.7 - 2.1, r"\[-1.36, 1.86\]"),
        (lambda x: x.float(), r"\[40, 215\]"),
        (lambda x: x.permute(0, 2, 3, 1), r"\(6, 12, 12, 3\)"),
        (lambda x: x[0], r"\(3, 12, 12\)"),
    ],
)
def test_invalid_ranges_and_layouts_are_rejected(model, transform, reported_value):
    images, labels = make_labelled_images(model)
    with pytest.raises(DataError, match=reported_value):
        ATTACK(model, transform(images), labels)


@for_each_model_caller
@pytest.mark.parametrize("raises", [False, True])
def test_the_model_and_inputs_are_not_modified(attack, model, raises):
    images, labels = make_labelled_images(model)
    expected = attack(model, images, labels)
    model.train()[6].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[4].bias.requires_grad_(False)
    original, inputs = copy.deepcopy(model), images.clone()
    if raises:
        counter = CountingModel(model)
        with pytest.raises(ModelError):
            attack(
                WrappedModel(counter, lambda z: z if counter.forwards < 15 else 1 / 0),
                inputs,
                labels,
            )
    else:
        assert_same_successes(attack(model, inputs, labels), expected)
    assert inputs.equal(images)
    assert [x.training for x in model.modules()] == [x.training for x in original.modules()]
    assert not any(module._forward_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    for actual, before in zip(model.parameters(), original.parameters(), strict=True):
        assert actual.requires_grad == before.requires_grad
    assert (model[0].weight.grad == 1).all()
    assert model[-1].weight.grad is None


@for_each_model_caller
def test_every_output_format_gives_the_same_result(attack, model):
    batch = make_labelled_images(model)
    expected = attack(model, *batch)
    for postprocess in (
        lambda z: (z, None),
        lambda z: {"logits": z},
        lambda z: SimpleNamespace(logits=z),
        torch.nn.Softmax(1),
    ):
        assert_same_successes(attack(WrappedModel(model, postprocess), *batch), expected)


@pytest.mark.parametrize("activation", [lambda z: z, torch.sigmoid], ids=["logit", "probability"])
def test_a_single_output_is_binary_classification(activation):
    model = build_small_cnn(2)
    batch = make_labelled_images(model)
    one_output = WrappedModel(model, lambda z: activation(z[:, 1] - z[:, 0]))
    two_outputs = WrappedModel(model, lambda z: z - z[:, :1])
    assert_same_successes(ATTACK(one_output, *batch), ATTACK(two_outputs, *batch))


@for_each_model_caller
@pytest.mark.parametrize(
    ("class_count", "dtype"), [(2, torch.float16), (3, torch.bfloat16), (1001, torch.float64)]
)
def test_class_counts_and_weight_dtypes(attack, class_count, dtype):
    model, images = build_small_cnn(class_count).to(dtype), make_images(6)
    labels = model((images / 255).to(dtype)).argmax(1)
    result = attack(model, images, labels)
    assert result.success.any()
    assert (model((result.images / 255).to(dtype)).argmax(1) != labels).equal(result.success)


def test_the_size_is_counted_in_the_unit(model):
    images, labels = make_labelled_images(model)
    result = A.FGSM(eps=40, unit="columns")(model, images, labels)
    assert result.size.equal((result.images != images).any((1, 2)).sum(1))
    assert not result.size.equal(result.pixels)


def test_misclassified_images_are_not_attacked(model):
    images, labels = make_labelled_images(model)
    is_mislabelled = torch.arange(6) % 2 == 0
    result = ATTACK(model, images, (labels + is_mislabelled) % 4)
    assert result.misclassified.equal(is_mislabelled)
    assert result.success.equal(~is_mislabelled)
    assert result.images[is_mislabelled].equal(images[is_mislabelled])
    assert result.forwards[is_mislabelled].tolist() == [1] * 3


@for_each_model_caller
def test_the_callers_autograd_mode_does_not_change_the_result(attack, model):
    images, labels = make_labelled_images(model)
    expected = attack(model, images, labels)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert_same_successes(attack(model, images.clone(), labels.clone()), expected)

    class Predictor(LightningModule):
        def predict_step(self, batch):
            return attack(model, *batch)

    (result,) = create_silent_trainer().predict(Predictor(), iter([(images, labels)]))
    assert_same_successes(result, expected)


@pytest.mark.parametrize("attack", [ATTACK, A.SparseRS(budget=20)], ids=["white-box", "black-box"])
def test_a_nondeterministic_model_is_rejected(attack, model):
    with pytest.raises(ModelSetupError, match="deterministic"):
        attack(build_noisy_cnn(), *make_labelled_images(model))
