"""Lightning modules and a callback: the distortion-map GAN, classifiers, adversarial training."""

from sparsegan.training.adversarial import AdversarialTraining
from sparsegan.training.base import TrainingModule
from sparsegan.training.classifier import ImageClassifier
from sparsegan.training.gan import DistortionGAN
from sparsegan.training.monitor import RobustnessMonitor

__all__ = [
    "AdversarialTraining",
    "DistortionGAN",
    "ImageClassifier",
    "RobustnessMonitor",
    "TrainingModule",
]
