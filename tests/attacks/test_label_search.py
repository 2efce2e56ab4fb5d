import pytest
import torch
from model_fixtures import build_small_cnn, make_labelled_images

from sparsegan.attacks import Audit, GreedySwap


def predict_brightest_channel(images):
    return images.mean((2, 3)).argmax(1)


IMAGES = (120 + 10 * torch.eye(3)).view(3, 3, 1, 1).expand(3, 3, 8, 8).byte()
LABELS = torch.arange(3)


@pytest.mark.parametrize("attack", [GreedySwap(budget=60), Audit(budget=60)])
def test_indices_names_and_one_hot_scores_give_the_minimum(attack):
    def predict_names(images):
        return ["rgb"[index] for index in predict_brightest_channel(images)]

    def predict_one_hot(images):
        return torch.eye(3)[predict_brightest_channel(images)]

    cases = (predict_brightest_channel, LABELS), (predict_names, [*"rgb"]), (predict_one_hot, None)
    for model, labels in cases:
        result = attack(model, IMAGES, labels)
        assert result.pixels.tolist() == [3, 3, 3]
        assert result.forwards.max() <= 60


@pytest.mark.parametrize("unit", ["pixels", "values", "rows", "tiles:3"])
def test_units_mask_eps_and_targets_are_respected(unit):
    mask, targets = torch.arange(64).view(8, 8) < 40, LABELS.roll(1)
    attack = GreedySwap(budget=80, eps=60, unit=unit)
    result = attack(predict_brightest_channel, IMAGES, LABELS, targets, mask)
    delta = (result.images.int() - IMAGES).abs()
    assert predict_brightest_channel(result.images / 255).equal(targets)
    assert delta.max() <= 60
    assert not delta[..., ~mask].any()


def test_results_do_not_depend_on_the_batch():
    network, attack = build_small_cnn().eval(), GreedySwap(budget=40)
    images, labels = make_labelled_images(network)
    together = attack(lambda x: network(x).argmax(1), images, labels)
    alone = attack(lambda x: network(x).argmax(1), images[1:2], labels[1:2])
    assert together.images[1:2].equal(alone.images)
