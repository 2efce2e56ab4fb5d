"""Fine-tune any classifier against sparse attacks."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from sparsegan.config import CHECK_BUDGET
from sparsegan.data.names import format_truncated_list
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.models import modes
from sparsegan.training import robustness, trainability
from sparsegan.training.augmentation import shift_and_flip
from sparsegan.training.base import BaseModule, compute_one_cycle_factor, validate_minimum
from sparsegan.training.batches import Batch, convert_images, convert_labelled_batch, split_batch
from sparsegan.training.muon import Muon
from sparsegan.training.trades_loss import TradesLoss
from sparsegan.training.training_attack import TrainingAttack
from sparsegan.utils.errors import ConfigError, ModelSetupError

log = logging.getLogger("sparsegan")
# A model has overfitted its training attack if GreedySwap's success rate is at least the first
# value, and the training attack's is below the second value times GreedySwap's.
_OVERFIT_SUCCESS_RATE, _OVERFIT_SUCCESS_RATIO = 0.6, 0.1


class AdversarialTraining(BaseModule):
    """Trains `model` in place to be robust to sparse (L0-bounded) perturbations.

    The loss is that of TRADES (Zhang et al., ICML 2019):
    `cross_entropy(f(x), y) + tradeoff * KL(f(x) || f(x_adversarial))`. A batch is images
    `(N, C, H, W)`, as uint8 or as floats in [0, 1], and labels `(N,)`. The model is trained in
    evaluation mode, so batch norm statistics are frozen and dropout is disabled.

    Args:
        model: Maps float images `(N, C, H, W)` in [0, 1] to logits `(N, classes)`.
        pixels: The perturbation size, in `unit`, that the model should be robust to.
        lr: Peak learning rate: the size of a layer's update relative to its initial weights.
        tradeoff: Weight of the KL term. The cross-entropy has weight 1.
        attack_steps: Steps of the training attack. The first costs one pass, each further one two.
        shift: Maximum random translation of training images, in pixels.
        flip: Flip training images horizontally with probability 0.5.
        eps: L-infinity bound of the perturbation, on the 0-255 scale.
        unit: The unit of perturbation size: pixels, values, rows, columns or tiles:N.
        fast: Use channels-last images, and bfloat16 on a device that accelerates it, if the model
            supports them.
        pixel_factor: The training attack perturbs `pixel_factor * pixels` units.
        noise_pixels: Maximum expected number of random units that are set to a bound before the
            training attack.
        balance_classes: Weight each image by the inverse running frequency of its class.
        check_budget: Passes per image for GreedySwap in validation.
    """

    def __init__(
        self,
        model: nn.Module,
        pixels: int = 10,
        lr: float = 0.003,
        tradeoff: float = 3.0,
        attack_steps: int = 1,
        shift: int = 0,
        flip: bool = False,
        eps: int = 255,
        unit: str = "pixels",
        fast: bool = True,
        pixel_factor: int = 3,
        noise_pixels: int = 0,
        balance_classes: bool = True,
        check_budget: int = CHECK_BUDGET,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="model")
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        validate_minimum(1, pixels=pixels, attack_steps=attack_steps)
        validate_minimum(1, pixel_factor=pixel_factor, check_budget=check_budget)
        validate_minimum(0, tradeoff=tradeoff, shift=shift, noise_pixels=noise_pixels)
        if not 0 < lr < 1:
            raise ConfigError(f"lr must be in (0, 1), got {lr}.")
        self.model = model
        self.check_attack = robustness.build_check_attack([pixels], check_budget, eps, unit)
        self.check_passes = 0  # used by `check_attack` on this rank
        self.unreached_parameters: list[str] = []  # trainable, but without a gradient
        # If set, `(classes,)`: the loss keeps all classes' recalls equally far from these.
        self.reference_recalls: Tensor | None = None
        self._attack = TrainingAttack(
            model, self.validator, pixels, pixel_factor, attack_steps, eps, unit, allow_fast=fast
        )
        self._loss = TradesLoss(balance_classes)
        self._calls_eval: bool | None = None  # None until the model has been probed
        self._fit_context = ExitStack()

    def forward(self, images: Tensor) -> Tensor:
        """Return logits `(N, classes)` for images `(N, C, H, W)`, uint8 or float in [0, 1]."""
        quantized = convert_images(images.detach())
        with modes.set_evaluation_mode(self.model):
            return self._attack.compute_logits(255 * images if images.requires_grad else quantized)

    def count_passes_per_image(self) -> int:
        """Return the loss's four passes plus the attack's, which shares one forward pass."""
        return 4 + 2 * self.hparams.attack_steps - 1

    def setup(self, stage: str) -> None:
        if stage == "fit":  # before a checkpoint is loaded, since it stores unmerged weights
            self._fit_context.close()
            self._fit_context.enter_context(modes.set_training_mode(self.model))

    def teardown(self, stage: str) -> None:
        self._fit_context.close()

    def on_validation_model_eval(self) -> None:
        """Do nothing: Lightning would call `eval()`, and then restore only the `training` flags."""

    on_test_model_eval = on_predict_model_eval = on_validation_model_eval

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["class_counts"] = self._loss.class_counts
        checkpoint["logit_offsets"] = self._loss.logit_offsets

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._loss.class_counts = checkpoint.get("class_counts")
        self._loss.logit_offsets = checkpoint.get("logit_offsets")

    def on_fit_start(self) -> None:
        self._calls_eval = None
        self._attack.reset_caches()  # the model's device or dtype may have changed

    def synchronize_with_host(self) -> None:
        super().synchronize_with_host()
        self._attack.discard_failed_surrogate()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = split_batch(batch)
        images, rng = self.validator.convert_images(images), self.create_generator(batch_idx)
        if self.hparams.shift or self.hparams.flip:
            images = shift_and_flip(images, self.hparams.shift, self.hparams.flip, rng)
        if is_first_step := self._calls_eval is None:
            probe = partial(self._attack.compute_logits, images[:2].float())
            self._calls_eval = trainability.should_call_eval(self.model, probe)
        with modes.set_trainable_evaluation_mode(self.model, call_eval=bool(self._calls_eval)):
            output = self._attack(images, labels, rng, self.hparams.noise_pixels)
        if is_first_step:
            self._check_parameters_reached(output.clean_logits)
        if self.reference_recalls is not None:
            self.reference_recalls = self.reference_recalls.to(images.device)
        average_over_ranks = partial(self.trainer.strategy.reduce, reduce_op="mean")
        losses = self._loss(*output, self.reference_recalls, average_over_ranks)
        self.log_losses(losses, len(images))
        loss = losses["clean"] + self.hparams.tradeoff * losses["robust"]
        if self.trainer.world_size > 1:  # DDP also waits for the gradients of unused parameters
            loss = loss + 0 * torch.stack([x.sum() for x in self._list_trainable()]).sum()
        return loss

    def _list_trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def _check_parameters_reached(self, logits: Tensor) -> None:
        names = trainability.list_unreached_parameters(self.model, logits)
        self.unreached_parameters = names
        if len(names) == len(self._list_trainable()):
            raise ModelSetupError(
                "In evaluation mode, the logits have no gradient for any trainable parameter "
                f"({format_truncated_list(names, 3)})."
            )
        if names and self.trainer.is_global_zero:
            log.warning(describe_unreached_parameters(names))

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Skip the clean images, which are also leaves of the graph."""
        try:
            loss.backward(inputs=self._list_trainable())
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            raise ModelSetupError(
                "The model caches a tensor that it computed from its weights in an earlier step. "
                "Clear that cache in the model's train() method."
            ) from error

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Use Muon, with each parameter's learning rate proportional to its root mean square."""
        groups = []
        for parameter in self._list_trainable():
            rms = parameter.detach().float().square().mean().sqrt().item()
            rms = max(rms, 0.1 if parameter.ndim < 2 else 1e-3)
            groups.append({"params": [parameter], "lr": self.hparams.lr * rms / Muon.UPDATE_RMS})
        if not groups:
            raise ModelSetupError("The model has no parameter with requires_grad=True.")
        return self.add_lr_schedule(Muon(groups), partial(compute_one_cycle_factor, warmup=0.05))

    def evaluate_images(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return bool tensors `(N,)`, by metric name: whether each uint8 image is classified
        correctly without an attack, under `check_attack`, and under the training attack."""
        result = robustness.run_attack_quietly(self.check_attack, self.model, images, labels)
        self.check_passes += int((result.forwards + result.backwards).sum())
        sizes = robustness.get_adversarial_sizes(result)
        victim, rng = VictimModel(self.model, images.shape[1:]), torch.Generator(images.device)
        chunks = zip(images.split(victim.chunk_size), labels.split(victim.chunk_size), strict=True)
        with victim.enter_evaluation_mode(), victim.freeze_parameters(), torch.enable_grad():
            predictions = [
                self._attack(x, y.clone(), rng).adversarial_logits.argmax(1) for x, y in chunks
            ]
        return {
            "accuracy": sizes > 0,
            "robust_accuracy": sizes > self.hparams.pixels,
            "own_attack_accuracy": (sizes > 0) & (torch.cat(predictions) == labels),
        }

    def compute_metrics(self, batch: Batch) -> dict[str, float]:
        is_correct = self.evaluate_images(*convert_labelled_batch(batch))
        return {name: mask.float().mean().item() for name, mask in is_correct.items()}

    def diagnose_failure(self, metrics: dict[str, float]) -> str | None:
        training_drop = metrics["accuracy"] - metrics["own_attack_accuracy"]
        check_drop = metrics["accuracy"] - metrics["robust_accuracy"]
        is_vulnerable = check_drop >= _OVERFIT_SUCCESS_RATE * metrics["accuracy"]
        if not is_vulnerable or training_drop >= _OVERFIT_SUCCESS_RATIO * check_drop:
            return None
        return (
            f"The model has overfitted its training attack, which succeeds on {training_drop:.0%} "
            f"of the held-out images, while GreedySwap succeeds on {check_drop:.0%}. Increase "
            "attack_steps or decrease lr."
        )


def describe_unreached_parameters(names: list[str]) -> str:
    listing = format_truncated_list(names, 5)
    return f"These parameters get no gradient in evaluation mode and are not updated: {listing}."
