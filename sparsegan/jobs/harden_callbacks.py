"""Select the checkpoint with the highest robust accuracy on the held-out images."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from sparsegan.data import ImageSet
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.evaluation.batches import load_batches
from sparsegan.evaluation.recall import compute_balanced_accuracy, find_recall_drops
from sparsegan.jobs.harden_data import DataSplit
from sparsegan.jobs.ranks import Ranks
from sparsegan.training import AdversarialTraining
from sparsegan.training.adversarial import describe_unreached_parameters
from sparsegan.utils.errors import DataError

log = logging.getLogger("sparsegan")
_VALUES_PER_BATCH = {"cpu": 2**20, "cuda": 2**24}  # in the images that are attacked together
_MIN_REFERENCE_IMAGES = 30
Columns = dict[str, np.ndarray]  # one entry per image


class DistributedEvaluator:
    """Applies a function to the readable images of an `ImageSet`, sharded across the ranks."""

    def __init__(self, ranks: Ranks, shape: torch.Size, device: torch.device) -> None:
        value_count = _VALUES_PER_BATCH.get(device.type, _VALUES_PER_BATCH["cpu"])
        self.ranks, self.device = ranks, device
        self.batch_size = max(value_count // shape.numel(), 1)

    def map_images(
        self, images: ImageSet, evaluate: Callable[[Tensor, Tensor], dict[str, Tensor]]
    ) -> Columns:
        """Return the columns of `evaluate(images, labels)`, `index` and `label`, on all ranks."""
        indices, shards = range(len(images))[self.ranks.rank :: self.ranks.world_size], []
        for start in range(0, len(indices), self.batch_size):
            for batch in load_batches(images, indices[start : start + self.batch_size]):
                self.ranks.report_progress()
                if not batch.error:
                    labels = torch.tensor([images.get_label(index) for index in batch.indices])
                    columns = evaluate(batch.images.to(self.device), labels.to(self.device))
                    columns = {**columns, "label": labels, "index": torch.tensor(batch.indices)}
                    shards.append({name: x.cpu().numpy() for name, x in columns.items()})
        shards = [shard for rank_shards in self.ranks.all_gather(shards) for shard in rank_shards]
        if not shards:
            raise DataError(f"All {len(images)} images are unreadable, such as {images.get_id(0)}.")
        order = np.concatenate([shard["index"] for shard in shards]).argsort()
        return {name: np.concatenate([x[name] for x in shards])[order] for name in shards[0]}


def copy_state(model: nn.Module) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


class KeepBest(Callback):
    """Evaluates the model at the start, every `interval` steps and at the end.

    The best state is stored in last.ckpt, so both are consistent after SIGKILL.

    Attributes:
        checks: The metrics of each evaluation. `rejection` is why it is ineligible, or None.
        weights: The state dict of `best_check`.
    """

    def __init__(
        self,
        module: AdversarialTraining,
        split: DataSplit,
        evaluator: DistributedEvaluator,
        *,
        original_weights: dict[str, Tensor],
        interval: int,
        max_recall_drop: float,
        class_names: Sequence[str],
    ) -> None:
        self.module, self.split, self.evaluator = module, split, evaluator
        self.original_weights, self.interval = original_weights, interval
        self.max_recall_drop, self.class_names = max_recall_drop, class_names
        self.checks: list[dict[str, Any]] = []
        self.weights: dict[str, Tensor] = {}
        self._original_predictions: list[Columns] = []
        self._has_warned = False

    @property
    def best_check(self) -> dict[str, Any]:
        """The most robust check that is not rejected; the latest one if several are equal."""
        accepted_checks = [check for check in self.checks if not check["rejection"]]
        return max(
            accepted_checks, key=lambda check: (check["balanced_robust_accuracy"], check["step"])
        )

    def state_dict(self) -> dict[str, Any]:
        return {"checks": self.checks, "weights": self.weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.checks, self.weights = state_dict["checks"], state_dict["weights"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = self.module.model
        current_weights = copy_state(model)
        model.load_state_dict(self.original_weights)
        self._original_predictions = self._predict_classes()
        self.module.reference_recalls = self._compute_reference_recalls()
        if not self.checks:
            self._check_model(trainer, 0)
        model.load_state_dict(current_weights)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % self.interval == 0 or trainer.global_step == trainer.max_steps:
            self._check_model(trainer, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_model(trainer, trainer.global_step)  # `max_time` may have ended training early

    def list_notes(self) -> list[str]:
        """Return the summary's notes on training and checkpoint selection."""
        last_check = self.checks[-1]
        notes = [self.module.diagnose_failure(last_check)]
        if last_check["rejection"]:
            notes.append(f"The last checkpoint was rejected: {last_check['rejection']}.")
        if not self.best_check["step"]:
            notes.append(
                "No accepted checkpoint improved the held-out robust accuracy, so the weights are "
                "unchanged. Lower --pixels, --tradeoff or --lr, or use more steps or data."
            )
        if names := self.module.unreached_parameters:
            notes.append(describe_unreached_parameters(names))
        return [note for note in notes if note]

    def _predict_classes(self) -> list[Columns]:
        """Return the clean predictions on the held-out images and on a sample of the training set.

        The sample has enough images of each class to detect a smaller drop in recall.
        """

        def predict_batch(images: Tensor, _: Tensor) -> dict[str, Tensor]:
            logits = VictimModel(self.module.model, images.shape[1:]).compute_logits(images)
            return {"prediction": logits.argmax(1).where(logits.amax(1).isfinite(), -1)}

        image_sets = self.split.held_out, self.split.recall_sample
        return [self.evaluator.map_images(images, predict_batch) for images in image_sets]

    def _compute_reference_recalls(self) -> Tensor:
        """Return the original recalls on the training set. NaN if a class's sample is too small."""
        sample, class_count = self._original_predictions[1], len(self.class_names)
        labels = torch.from_numpy(sample["label"])
        is_correct = torch.from_numpy(sample["prediction"]) == labels
        sample_sizes = labels.bincount(minlength=class_count)
        class_sizes = torch.tensor(self.split.training.labels).bincount(minlength=class_count)
        recalls = labels[is_correct].bincount(minlength=class_count) / sample_sizes
        return recalls.where(
            sample_sizes >= class_sizes.clamp(max=_MIN_REFERENCE_IMAGES), torch.nan
        )

    def _find_rejection(self, metrics: dict[str, float]) -> str | None:
        """Return why the current weights are worse than the original ones, or None."""
        for original, current in zip(
            self._original_predictions, self._predict_classes(), strict=True
        ):
            labels, before, after = original["label"], original["prediction"], current["prediction"]
            drops = find_recall_drops(
                labels, before == labels, after == labels, self.max_recall_drop
            )
            if drops:
                return f"{drops[0].describe(self.class_names)}, beyond --max_recall_drop"
        if len(np.unique(after)) == 1 < len(np.unique(before)):
            return "it predicted one class for every image"
        names = "balanced_accuracy", "balanced_robust_accuracy"
        if sum(metrics[name] - self.checks[0][name] for name in names) < -1e-9:
            return "it lost more clean accuracy than it gained robust accuracy"
        return None

    def _check_model(self, trainer: Trainer, step: int) -> None:
        if self.checks and self.checks[-1]["step"] == step:
            return
        passes_before = self.module.check_passes
        columns = self.evaluator.map_images(self.split.held_out, self.module.evaluate_images)
        passes = sum(self.evaluator.ranks.all_gather(self.module.check_passes - passes_before))
        metrics = {name: float(x.mean()) for name, x in columns.items() if "accuracy" in name}
        for name in ("accuracy", "robust_accuracy"):
            metrics[f"balanced_{name}"] = compute_balanced_accuracy(columns[name], columns["label"])
        rejection = self._find_rejection(metrics) if self.checks else None
        self.checks.append({"step": step, **metrics, "passes": passes, "rejection": rejection})
        if self.best_check["step"] == step:
            self.weights = copy_state(self.module.model)
        if not trainer.is_global_zero:
            return
        for logger in trainer.loggers:
            logger.log_metrics({f"held_out/{name}": x for name, x in metrics.items()}, step)
        is_intermediate = 0 < step < trainer.max_steps
        if (
            is_intermediate
            and not self._has_warned
            and (failure := self.module.diagnose_failure(metrics))
        ):
            self._has_warned = True
            log.warning(failure)
