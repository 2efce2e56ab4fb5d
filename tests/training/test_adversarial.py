import mode_fixtures
import pytest
import torch
from helpers import create_silent_trainer
from hypothesis import given
from hypothesis import strategies as st
from model_fixtures import (
    CountingModel,
    WrappedModel,
    build_small_cnn,
    make_images,
    make_labelled_images,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sparsegan.attacks import GreedySwap
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.training import AdversarialTraining
from sparsegan.training.perturbation import (
    add_sparse_noise,
    compute_attack_gradient,
    perturb_images,
)
from sparsegan.utils.errors import ConfigError, ModelSetupError
from sparsegan.utils.weights import hash_weights


@given(
    st.sampled_from(["pixels", "values", "rows", "tiles:2"]),
    st.sampled_from([1, 3]),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 255),
)
def test_perturbation_satisfies_threat_model(unit, channels, count, steps, eps):
    images, rng = make_images(3, (channels, 8, 8)), torch.Generator().manual_seed(0)
    threat = ThreatModel.from_images(images, eps, None, unit)
    gradient = torch.randn(images.shape, generator=rng)
    if unit == "pixels":  # smoothing preserves the sign only if it is constant in a plane
        gradient = gradient.abs() * gradient[..., :1, :1].sign()
    delta = perturb_images(threat, gradient, lambda _: gradient, count, steps, rng) - images
    assert (threat.units.sum_values(delta.abs().flatten(2)).count_nonzero(1) == count).all()
    assert delta.abs().max() <= eps
    assert (delta * gradient >= 0).all()


def test_perturbation_is_randomized_and_handles_zero_gradient():
    images, rng = make_images(3), torch.Generator().manual_seed(0)
    threat = ThreatModel.from_images(images, 255, None, "pixels")
    for gradient in (images.float(), torch.zeros(images.shape)):
        first, second = (perturb_images(threat, gradient, None, 5, 1, rng) for _ in range(2))
        assert ((first != images).any(1).sum((1, 2)) == 5).all()
        assert not first.equal(second)


def test_single_pixel_classifier_becomes_robust():
    labels = torch.arange(64) % 2
    images = make_images(64, (1, 6, 6)) // 4 + 150 * labels.view(-1, 1, 1, 1).byte()
    layer = nn.Linear(36, 2, bias=False)
    layer.weight.data.zero_()[1, 0] = 10
    model = WrappedModel(layer, preprocess=lambda x: x.flatten(1) - 0.42)
    attack = GreedySwap(budget=30)
    assert (attack(model, images, labels).pixels == 1).all()
    loader = DataLoader(TensorDataset(images, labels), 16)
    create_silent_trainer(max_epochs=40).fit(AdversarialTraining(model, pixels=2, lr=0.1), loader)
    result = attack(model, images, labels)
    assert not result.misclassified.any()
    assert (result.pixels > 2).all()


@pytest.mark.parametrize("steps", [1, 3])
def test_pass_count_is_exact_and_batch_norm_is_frozen(steps):
    model = CountingModel(build_small_cnn())
    running_mean = model.model[1].running_mean.clone()
    loader = DataLoader(TensorDataset(*make_labelled_images(build_small_cnn(), 8)), 4)
    module = AdversarialTraining(model.train(), pixels=2, attack_steps=steps, fast=False)
    create_silent_trainer(max_epochs=1).fit(module, loader)
    assert model.forwards + model.backwards == 8 * module.count_passes_per_image()
    assert model.model[1].running_mean.equal(running_mean)
    assert model.model[1].training
    assert hash_weights(model.model) != hash_weights(build_small_cnn())


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x: (x * 255).round() / 255,
        lambda x: torch.from_numpy(x.detach().float().numpy().copy()),
    ],
    ids=["rounding", "numpy"],
)
def test_non_differentiable_identity_does_not_affect_training(preprocess):
    batch, results = make_labelled_images(build_small_cnn(), 16), []
    for model in (
        WrappedModel(build_small_cnn()),
        WrappedModel(build_small_cnn(), preprocess=preprocess),
    ):
        module = AdversarialTraining(model, pixels=2, fast=False, check_budget=20)
        accuracy = module.compute_metrics(batch)["own_attack_accuracy"]
        create_silent_trainer(max_epochs=1).fit(module, DataLoader(TensorDataset(*batch), 8))
        results.append((accuracy, list(model.parameters())))
    assert results[0][0] < 1
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_attack_gradient_does_not_underflow_in_float16_on_confident_images():
    model = build_small_cnn()
    images, labels = make_labelled_images(model, 4)
    inputs = images.float().requires_grad_()
    loss = nn.functional.cross_entropy(model(inputs / 255), labels, reduction="sum")
    (expected,) = torch.autograd.grad(loss, inputs)
    with torch.autocast("cpu", torch.float16):
        logits = model(inputs / 255).float() + 40 * nn.functional.one_hot(labels, 4)
    actual = compute_attack_gradient(logits, labels, inputs)
    assert (torch.cosine_similarity(actual.flatten(1), expected.flatten(1)) > 0.99).all()


def fit_model(model, step_count=3, **options):
    module = AdversarialTraining(model, pixels=2, fast=False, check_budget=10, **options)
    loader = DataLoader(TensorDataset(*make_labelled_images(build_small_cnn(), 4)), 4)
    trainer = create_silent_trainer(
        max_epochs=step_count, check_val_every_n_epoch=2, num_sanity_val_steps=0
    )
    trainer.fit(module, loader, loader)
    return module


@pytest.mark.parametrize("training", [True, False])
def test_adapter_trains_while_base_layer_stays_frozen(training):
    model, original = (mode_fixtures.build_adapter_model().train(training) for _ in range(2))
    assert fit_model(model, lr=0.05).unreached_parameters == []
    assert model[-1].is_merged != training
    assert not model[-1].up.allclose(original[-1].up)
    torch.testing.assert_close(model.train()[-1].layer.weight, original.train()[-1].layer.weight)


@pytest.mark.parametrize("clearing_mode", [True, False])
def test_cached_tensor_is_recomputed_after_training(clearing_mode):
    model, images = mode_fixtures.LazyCacheModel(clearing_mode).eval(), make_images(2) / 255
    model(images)
    fit_model(model)
    assert model.offset.any()
    assert model(images).equal(model.network(images + model.offset.tanh()))


def test_uncleared_cache_raises_model_setup_error():
    with pytest.raises(ModelSetupError, match=r"cache.*train\(\)"):
        fit_model(mode_fixtures.LazyCacheModel(clearing_mode=None))


def test_parameters_without_gradient_are_reported():
    model = mode_fixtures.EagerCacheModel()
    assert fit_model(model).unreached_parameters == ["offset"]
    model.network.requires_grad_(False)
    with pytest.raises(ModelSetupError, match="offset"):
        fit_model(model)


@pytest.mark.parametrize("masked_logit", [-torch.inf, torch.finfo(torch.float32).min])
def test_masked_classes_keep_the_weights_finite(masked_logit):
    mask = torch.tensor([0, 0, 0, 0, masked_logit, masked_logit])
    model = WrappedModel(build_small_cnn(6), postprocess=lambda logits: logits + mask)
    module = fit_model(model)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert module.trainer.callback_metrics["loss/robust"].isfinite()
    assert hash_weights(model) != hash_weights(build_small_cnn(6))


def test_sparse_noise_respects_its_count_and_eps():
    images = make_images(400)
    threat = ThreatModel.from_images(images, 30, None, "pixels")
    delta = add_sparse_noise(threat, 10, torch.Generator().manual_seed(0)) - threat.clean
    assert threat.units.count_changed(delta).float().mean() == pytest.approx(5, abs=0.6)
    assert set(delta.abs().unique().tolist()) == {0, 30}


@pytest.mark.parametrize(
    ("name", "value"), [("pixels", 0), ("pixels", 73), ("lr", 1), ("tradeoff", float("nan"))]
)
def test_invalid_option_raises_config_error(name, value):
    batch = make_labelled_images(build_small_cnn(), 2)
    with pytest.raises(ConfigError, match=f"{name}.*{value}"):
        module = AdversarialTraining(build_small_cnn(), **{name: value})
        create_silent_trainer(max_steps=1).fit(module, iter([batch]))


def test_checkpoint_restores_class_counts_and_logit_offsets():
    batch, checkpoints = make_labelled_images(build_small_cnn(), 8), []
    for max_steps, path in ((1, None), (2, "last.ckpt")):
        module = AdversarialTraining(build_small_cnn(), pixels=2, lr=1e-9, fast=False)
        module.reference_recalls = torch.tensor([0.9, 0.8, 0.7, 0.6])
        trainer = create_silent_trainer(max_steps=max_steps)
        trainer.fit(module, DataLoader(TensorDataset(*batch), 8), ckpt_path=path)
        trainer.save_checkpoint("last.ckpt")
        checkpoints.append(torch.load("last.ckpt"))
    for key in ("class_counts", "logit_offsets"):
        assert checkpoints[0][key].any()
        torch.testing.assert_close(checkpoints[1][key], 2 * checkpoints[0][key])


def test_training_attack_perturbs_adjacent_pixels_more_often_than_chance():
    rng, images = torch.Generator().manual_seed(0), torch.full((64, 3, 32, 32), 128).byte()
    threat, gradient = (
        ThreatModel.from_images(images, 255, None, "pixels"),
        torch.randn(64, 3, 32, 32, generator=rng),
    )
    is_changed = (perturb_images(threat, gradient, None, 20, 1, rng) != images).any(1)
    assert (is_changed.sum((1, 2)) == 20).all()
    pair_count = (is_changed[..., 1:] & is_changed[..., :-1]).sum((1, 2)).float().mean()
    assert pair_count > 5 * 20 * 19 / 1024  # five times the expectation of independent positions
