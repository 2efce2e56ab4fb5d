"""A user's script that runs each module on two CPU ranks. Each rank saves its results as JSON."""

import json
from pathlib import Path

import model_fixtures
import torch
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from sparsegan.attacks import GreedyFool
from sparsegan.evaluation import AttackModule, Outcomes, RobustnessMetrics
from sparsegan.training import (
    AdversarialTraining,
    DistortionGAN,
    ImageClassifier,
    RobustnessMonitor,
)
from sparsegan.training.robustness import get_adversarial_sizes
from sparsegan.utils.weights import hash_weights


def create_ddp_trainer(name, **options):
    logger = CSVLogger("logs", name, 0)
    options |= {"logger": logger, "max_epochs": 2, "log_every_n_steps": 1}
    return Trainer(accelerator="cpu", devices=2, **options)


if __name__ == "__main__":
    seed_everything(0)
    images, labels = model_fixtures.make_labelled_images(model_fixtures.build_small_cnn(), 8)
    loader, observations = DataLoader(TensorDataset(images / 255, labels), 2), {}
    for module in DistortionGAN(width=2), ImageClassifier(width=0.05, size=12, num_classes=4):
        initial_hash, trainer = hash_weights(module), create_ddp_trainer(module.kind)
        trainer.fit(module, loader, loader)
        weights = torch.nn.ParameterList(module.parameters())
        noise_seed = module.create_generator(0).initial_seed()
        observations[module.kind] = {
            "is_updated": hash_weights(module) != initial_hash,
            "weights": hash_weights(weights),
            "noise_seed": noise_seed,
            "metrics": module.eval().compute_metrics((images, labels)),
        }

    uneven_loader = DataLoader(TensorDataset(images[:7] / 255, labels[:7]), 2)
    model = model_fixtures.build_small_cnn()
    monitor = RobustnessMonitor(at=[1, 2], attack=GreedyFool())
    create_ddp_trainer("harden", callbacks=monitor).fit(
        AdversarialTraining(model, pixels=2, check_budget=30), loader, uneven_loader
    )
    observations["hardened"] = hash_weights(model)
    sizes = get_adversarial_sizes(GreedyFool()(model, images[:7], labels[:7]))
    observations["robust_accuracy_at_2"] = (sizes > 2).float().mean().item()

    module = AttackModule(model_fixtures.build_small_cnn(), GreedyFool())
    results = create_ddp_trainer("predict").predict(module, uneven_loader)
    observations["pixels"] = torch.cat([result.pixels for result in results]).tolist()
    create_ddp_trainer("test").test(module, uneven_loader)

    metrics = RobustnessMetrics()
    if trainer.is_global_zero:
        metrics.update(Outcomes.of_result(results[0]))
    observations["image_count_with_empty_rank"] = int(metrics.compute()["images"])
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(observations))
