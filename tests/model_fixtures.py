"""Small models with known properties. Commands load them as `model_fixtures.py:name`."""

from contextlib import contextmanager

import torch
from torch import nn

from sparsegan.engine.problem.problem_builder import SearchOptions, build_problem
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.runtime.victim_model import VictimModel


@contextmanager
def open_problem(model, images, eps=255, unit="pixels", static_shapes=False, **options):
    """Yield the `Problem` that an attack's `search` receives for uint8 `images`."""
    victim = VictimModel(model, images.shape[1:], static_shapes=static_shapes)
    labels = victim.compute_logits(images).argmax(1)
    threat_model = ThreatModel.from_images(images, eps, None, unit)
    with victim.enter_evaluation_mode(), victim.freeze_parameters(), victim.open_cache():
        yield build_problem(victim, threat_model, labels, SearchOptions(**options))


def make_images(count, shape=(3, 12, 12), seed=0):
    return torch.randint(
        40, 216, (count, *shape), generator=torch.Generator().manual_seed(seed)
    ).byte()


def build_small_cnn(classes=4, channels=3, seed=1):
    """Return a seeded random CNN that a few pixels fool."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        net = nn.Sequential(
            nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True),
            nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Dropout(0.5),
            nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(72, classes),
        )  # fmt: skip
        net[1].running_mean.normal_(0, 0.1)
        net[1].running_var.uniform_(0.02, 0.1)
        net[-1].weight *= 30
        net[-1].bias -= net.eval()(make_images(64, (channels, 12, 12), 99) / 255).mean(0)
    return net


def build_perturbed_cnn():
    net = build_small_cnn()
    net[-1].weight.data *= 1 + 0.1 * torch.arange(72).sin()
    return net


def make_labelled_images(model, count=6, shape=(3, 12, 12), seed=0):
    images = make_images(count, shape, seed)
    with torch.no_grad():
        return images, model(images / 255).argmax(1)


class WrappedModel(nn.Module):
    """Computes `postprocess(model(preprocess(images)))`."""

    def __init__(self, model, postprocess=lambda z: z, preprocess=lambda x: x):
        super().__init__()
        self.model, self.output_transform, self.input_transform = model, postprocess, preprocess

    def forward(self, images):
        return self.output_transform(self.model(self.input_transform(images)))


class CountingModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.forwards, self.backwards, self.max_batch_size = model, 0, 0, 0

    def forward(self, images):
        self.forwards += len(images)
        self.max_batch_size = max(self.max_batch_size, len(images))
        logits = self.model(images)
        if logits.requires_grad:
            logits.register_hook(self.count_backward)
        return logits

    def count_backward(self, gradient):
        self.backwards += len(gradient)


class LastPixelModel(nn.Module):
    """Predicts class 1 if the mean of the last pixel exceeds 0.58."""

    def forward(self, images):
        score = 20 * (images[:, :, -1, -1].mean(1) - 0.58)
        return torch.stack([-score, score], 1)


def make_linear_problem(seed=0, min_pixels=4, shape=(3, 6, 6), eps=255):
    """Return a binary linear model, and an image whose minimum L0 perturbation is `min_pixels`."""
    generator = torch.Generator().manual_seed(seed)
    image, weights = make_images(1, shape, seed), torch.randn(shape, generator=generator)
    x = image[0] / 255
    gains = (weights.abs() * torch.where(weights > 0, x, 1 - x).clamp(max=eps / 255)).sum(0)
    sorted_gains = gains.flatten().sort(descending=True).values
    margin = sorted_gains[: min_pixels - 1].sum() + sorted_gains[min_pixels - 1] / 2
    layer = nn.Linear(weights.numel(), 2)
    layer.weight.data = torch.stack([weights.flatten(), torch.zeros(weights.numel())])
    layer.bias.data = torch.tensor([margin - (weights * x).sum(), 0])
    return nn.Sequential(nn.Flatten(), layer), image


def build_masked_cnn():
    """Return the small CNN with rounded inputs, so that its gradients are zero."""
    return WrappedModel(build_small_cnn(), preprocess=lambda x: (x * 255).round() / 255)


def build_noisy_cnn():
    return WrappedModel(build_small_cnn(), postprocess=lambda z: z + 0.3 * torch.randn_like(z))


def build_normalized_input_cnn():
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return WrappedModel(build_small_cnn(), preprocess=lambda x: x * std + mean)


def take_sign_step(model, images, labels, targets=None):
    """Run FGSM with `.backward()`, as a third-party attack function would."""
    images = images.clone().requires_grad_()
    classes = labels if targets is None else targets
    nn.functional.cross_entropy(model(images), classes).backward()
    return (images + (0.2 if targets is None else -0.2) * images.grad.sign()).clamp(0, 1)
