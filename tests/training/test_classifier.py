import numpy as np
import pytest
import torch
from helpers import create_silent_trainer
from model_fixtures import make_images
from torch.utils.data import DataLoader, TensorDataset

from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.training import ImageClassifier
from sparsegan.utils.errors import ConfigError


def record_network_inputs(classifier):
    network_inputs = []
    classifier.network.register_forward_pre_hook(lambda _, inputs: network_inputs.append(inputs[0]))
    return network_inputs


@pytest.mark.parametrize(("flip", "columns"), [(False, {1, 2, 3}), (True, {1, 2, 3, 8, 9, 10})])
def test_augmentation_applies_only_in_training(flip, columns):
    images = torch.zeros(256, 3, 12, 12)
    images[:, :, 5, 2] = 1
    classifier = ImageClassifier(width=0.02, size=12, shift=1, flip=flip)
    network_inputs = record_network_inputs(classifier)
    loader = DataLoader(TensorDataset(images, torch.zeros(256)), 256)
    create_silent_trainer(max_epochs=1, num_sanity_val_steps=0).fit(classifier, loader, loader)
    positions = {tuple(position) for position in network_inputs[0].nonzero()[:, 2:].tolist()}
    assert positions == {(row, column) for row in (4, 5, 6) for column in columns}
    assert torch.cat(network_inputs[1:]).equal(images)


def test_resizing_matches_exported_preprocessing():
    image = torch.nn.functional.interpolate(make_images(1, (3, 4, 6)), (32, 48), mode="bilinear")
    classifier = ImageClassifier(width=0.02, size=16).eval()
    network_inputs = record_network_inputs(classifier)
    classifier(image)
    expected = classifier.network.preprocess(image[0].permute(1, 2, 0).numpy())
    torch.testing.assert_close(network_inputs[0][0] * 255, expected.float(), atol=2, rtol=0)


def test_unset_options_are_inferred_from_data():
    greyscale = np.repeat(np.uint8([0, 102]), 4 * 144).reshape(8, 12, 12)
    np.savez("d.npz", x=greyscale, y=np.arange(8) % 3)
    images = ImageSet(open_source("d.npz"), range(8), Preprocess())
    inferred = ImageClassifier(width=0.02).configure_for_dataset(images)[0].hparams
    assert (inferred.channels, inferred.class_names) == (1, ["0", "1", "2"])
    assert inferred.mean + inferred.std == pytest.approx([0.2, 0.2], abs=1e-3)
    classifier = ImageClassifier(width=0.02, num_classes=5, channels=3, mean=[0.7])
    configured = classifier.configure_for_dataset(images)[0]
    assert configured.description["preprocessing"]["mean"] == [0.7]
    assert configured.eval()(make_images(2)).shape == (2, 5)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"architecture": "lenet"}, "architecture.*'lenet'"),
        ({"class_names": "cifar10", "num_classes": 3}, "num_classes=3.*10"),
        ({"channels": 2}, "channels.*2"),
    ],
)
def test_invalid_options_raise_config_error(options, pattern):
    with pytest.raises(ConfigError, match=pattern):
        ImageClassifier(**options)
