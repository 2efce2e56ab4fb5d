"""The GAN that learns a distortion map."""

from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from sparsegan.data import ImageSet
from sparsegan.distortion import Discriminator, Generator, HidingMap, health
from sparsegan.distortion.maps import diagnose_collapse
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.models import Classifier, load_model
from sparsegan.training import hiding_objective as hiding
from sparsegan.training.augmentation import crop_randomly
from sparsegan.training.base import TrainingModule, validate_minimum
from sparsegan.training.batches import Batch, convert_images, get_images
from sparsegan.training.migrations import upgrade_gan_checkpoint
from sparsegan.training.paper_objective import PaperObjective
from sparsegan.utils.errors import ConfigError


class DistortionGAN(TrainingModule):
    """Learns a distortion map: how detectable a perturbation of each pixel is.

    A batch is images `(N, C, H, W)`, as uint8 or as floats in [0, 1]. Labels are ignored.

    Args:
        objective: hiding trains a map and critics against sparse attacks. paper is GreedyFool's
            objective, against dense noise. If None, use hiding unless a paper option is set.
        victim: A model spec, or in Python a model, whose gradients replace the synthetic ones in
            the simulated attacks. It is neither trained nor saved.
        rounds: Number of critics that an attack evades. If None, 3.
        crop: Side length of the random training crops.
        width: Number of channels of the networks at full resolution.
        lr: Adam's learning rate, which decays to 0 over the second half of training. If None,
            0.006 for hiding and 0.001 for paper.
        noise: Paper option: noise amplitude on the 0-255 scale. If None, 8.
        colour: Paper option: fraction of the noise that differs between channels. If None, 0. The
            paper uses 1.
        weight: Paper option: weight of the regulariser `mean(rho)`. If None, 0.894.
        mean_rho: Paper option: target value of rho. If None, 0.5.
        balance: Paper option: weight of `mean((rho - mean_rho) ** 2)`, which counteracts collapse.
            If None, 5. The paper uses 0.
    """

    kind = "generator"
    _victim_spec: Any

    def __init__(
        self,
        crop: int = 32,
        noise: float | None = None,
        colour: float | None = None,
        weight: float | None = None,
        mean_rho: float | None = None,
        balance: float | None = None,
        width: int = 16,
        lr: float | None = None,
        objective: Literal["hiding", "paper"] | None = None,
        victim: Any = None,
        rounds: int | None = None,
    ) -> None:
        super().__init__()
        validate_minimum(8, crop=crop)
        validate_minimum(1, width=width, rounds=rounds)
        if objective not in (None, "hiding", "paper"):
            raise ConfigError(f"objective must be 'hiding' or 'paper', got {objective!r}.")
        self.save_hyperparameters(ignore=[] if isinstance(victim, str | None) else "victim")
        vars(self)["_victim_spec"] = victim  # bypasses the registration as a submodule
        self._victim_key: tuple[torch.Size, torch.device] | None = None
        self.sample_side = crop if victim is None else None  # a victim needs uncropped images
        options = {field.name: self.hparams[field.name] for field in fields(PaperObjective)}
        options = {name: value for name, value in options.items() if value is not None}
        is_paper = bool(options) or objective == "paper"
        if is_paper and (objective == "hiding" or victim is not None or rounds):
            option = next(iter(options), "objective='paper'")
            raise ConfigError(f"{option} conflicts with victim, rounds and objective='hiding'.")
        if is_paper:
            self.paper_objective = PaperObjective(**options)
            self.network, self.discriminator = Generator(width), Discriminator(width)
            architecture = {"name": "generator", "width": width}
        else:
            self.network = HidingMap(width, rounds or 3)
            architecture = {"name": "hiding", "width": width, "rounds": rounds or 3}
        self._lr = (1e-3 if is_paper else 6e-3) if lr is None else lr
        self.to(memory_format=torch.channels_last)
        preprocessing = {"range": [0, 1], "size": None}
        self.description = {"architecture": architecture, "preprocessing": preprocessing}

    @cached_property
    def _victim(self) -> Classifier | None:
        """Loaded on first use, so that loading a checkpoint does not require the victim."""
        return None if self._victim_spec is None else load_model(self._victim_spec)

    def forward(self, images: Tensor) -> Tensor:
        """Return rho `(N, 1, H, W)` in (0, 1) for images `(N, C, H, W)`: high where detectable."""
        return self.network(images)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images = self.validator.convert_images(get_images(batch))
        rng = self.create_generator(batch_idx)
        if isinstance(self.network, HidingMap):
            with torch.autocast(self.device.type, enabled=False):
                crops, gradient = self._sample_crops_and_gradient(images, rng)
                losses = hiding.compute_losses(self.network, crops, gradient, rng)
        else:
            crops = crop_randomly(images, self.hparams.crop, rng).expand(-1, 3, -1, -1) / 255
            objective = self.paper_objective
            noise = objective.sample_noise(crops, rng)
            losses = objective.compute_losses(self.network, self.discriminator, crops, noise)
        self.log_losses(losses, len(images))
        return losses["generator"] + losses["discriminator"]

    def _sample_crops_and_gradient(
        self, images: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return float RGB crops on the 0-255 scale, and a margin gradient `(N, 1, H, W)`."""
        planes = images.expand(-1, 3, -1, -1).float()
        if self._victim is not None:
            if (key := (images.shape[1:], self.device)) != self._victim_key:
                self._victim_key = key  # cached, since a VictimModel's first call synchronises
                self._victim_model = VictimModel(self._victim.to(self.device), images.shape[1:])
            gradient = hiding.compute_victim_gradient(self._victim_model, images)
            planes = torch.cat([planes, gradient], 1)
        crops, victim_gradient = crop_randomly(planes, self.hparams.crop, rng).tensor_split([3], 1)
        gradient = hiding.sample_synthetic_gradient(crops, rng)
        if self._victim is not None:
            gradient = victim_gradient.where(victim_gradient.any((2, 3), keepdim=True), gradient)
        return crops.contiguous(), gradient.contiguous()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # Adam is elementwise, so one instance serves both networks. That permits Lightning's
        # automatic optimisation, with gradient clipping and accumulation.
        optimizer: torch.optim.Optimizer
        if isinstance(self.network, HidingMap):
            groups: list[dict[str, Any]] = [
                {"params": self.network.critics.parameters()},
                {"params": self.network.generator.parameters(), "lr": self._lr / 6},
            ]
            optimizer = torch.optim.AdamW(groups, self._lr, (0.8, 0.99))
        else:
            optimizer = torch.optim.Adam(self.parameters(), self._lr, (0.5, 0.999))
        return self.add_lr_schedule(optimizer, lambda step, step_count: 2 - 2 * step / step_count)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_gan_checkpoint(checkpoint, self._lr)

    def compute_metrics(self, batch: Batch) -> dict[str, float]:
        images = convert_images(batch)
        metrics = health(self(images), images)
        if isinstance(self.network, HidingMap):
            attacks = self._simulate_attacks(self.network, images[::2])
            metrics |= hiding.compute_hiding_metrics(self.network, *attacks)
        return metrics

    def diagnose_failure(self, metrics: dict[str, float]) -> str | None:
        return diagnose_collapse(metrics)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _simulate_attacks(self, network: HidingMap, images: Tensor) -> list[Tensor]:
        """Return crops, and their attacks without and with the map. The seed is fixed."""
        rng = torch.Generator(self.device).manual_seed(0)
        with torch.autocast(self.device.type, enabled=False):
            crops, gradient = self._sample_crops_and_gradient(images.clone(), rng)
            return [crops, *hiding.simulate_attack_pair(network, crops, gradient, rng)]

    def configure_for_dataset(self, images: ImageSet) -> tuple[Self, ImageSet]:
        module = type(self)(**self.hparams | {"victim": self._victim_spec})
        preprocess = replace(images.preprocess, channels=3)
        if (victim := module._victim) is not None:
            preprocess = replace(victim.preprocess, channels=victim.preprocess.channels or 3)
        return module, replace(images, preprocess=preprocess)

    @torch.no_grad()
    def render_preview(self, images: Tensor) -> Tensor:
        """Return rows of 8 crops, rho, and perturbations (times 10) without and with the map."""
        crops, attacks = images[:8], list[Tensor]()
        if isinstance(self.network, HidingMap):
            crops, *attacks = self._simulate_attacks(self.network, crops)
        rows = [crops, 255 * self.network(crops / 255), *(128 + 10 * (x - crops) for x in attacks)]
        columns = torch.cat([row.byte().expand(-1, 3, -1, -1) for row in rows], 2)
        return torch.cat(columns.unbind(), 2)
