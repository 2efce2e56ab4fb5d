"""The LightningModule that attacks a model."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from sparsegan import attacks
from sparsegan.attacks import Attack, GreedySwap, Result
from sparsegan.attacks.sizes import select_reported_sizes
from sparsegan.criteria import Criterion, Misclassification
from sparsegan.criteria.classification import convert_to_class_indices
from sparsegan.criteria.tensors import select_rows
from sparsegan.engine.problem.inputs import convert_to_uint8
from sparsegan.engine.runtime.cache import RuntimeCache, use_runtime_cache
from sparsegan.engine.runtime.model_state import get_model_device
from sparsegan.engine.runtime.report import Component, ExecutionReport, get_active_report
from sparsegan.evaluation.metrics import RobustnessMetrics
from sparsegan.evaluation.outcomes import DEFAULT_SIZE_THRESHOLDS, Outcomes
from sparsegan.runs.settings import serialize_attack
from sparsegan.utils.errors import ConfigError, DataError, is_out_of_memory
from sparsegan.utils.lightning_bases import LightningModule


class _AttackArguments(NamedTuple):
    images: Tensor
    labels: Any = None
    targets: Any = None
    mask: Any = None


class AttackModule(LightningModule):
    """Attacks each batch. `predict` returns a `Result` per batch, and `test` only the metrics.

    A batch is `images`, a prefix of the tuple `(images, labels, targets, mask)`, or a dict with
    those keys. See `forward` for the shapes.

    Args:
        model: Maps images `(N, C, H, W)` in [0, 1] to logits `(N, classes)`. It is moved to the
            Trainer's device and back, but is not a submodule, so Lightning never casts it, changes
            its mode or clears its gradients.
        attack: An attack, or its serialized form in a checkpoint. If None, `GreedySwap()`.
        log_metrics: Whether to accumulate `metrics`, and log them at the end of the epoch.
        criterion: What counts as a success. If None, `Misclassification()`. A checkpoint does not
            store it.
    """

    model: nn.Module

    def __init__(
        self,
        model: nn.Module,
        attack: Attack | Mapping[str, Any] | None = None,
        log_metrics: bool = True,
        criterion: Criterion | None = None,
    ) -> None:
        super().__init__()
        if isinstance(attack, Mapping):
            attack = _deserialize_attack(attack)
        attack = attack or GreedySwap()
        if not isinstance(attack, Attack):
            raise ConfigError(f"attack must be an Attack, such as GreedyFool(), got {attack!r}.")
        vars(self)["model"] = model  # bypasses nn.Module's submodule registration
        self.attack, self.log_metrics = attack, log_metrics
        self.criterion = criterion or Misclassification()
        attack.validate_criterion(self.criterion)
        self._is_classification = type(self.criterion) is Misclassification
        self.metrics = self._create_metrics()
        self.loader_metrics: Any = nn.ModuleList()  # empty if there is only one loader
        self._original_device: torch.device | None = None
        self._runtime_cache: RuntimeCache | None = None  # from `setup` to `teardown`
        self._loaded_counts: dict[int, int] = {}  # of images, by test loader index
        self.save_hyperparameters({"attack": serialize_attack(attack)}, logger=log_metrics)

    def forward(
        self, images: Tensor, labels: Any = None, targets: Any = None, mask: Any = None
    ) -> Result:
        """Attack one batch, and bisect it if the device runs out of memory.

        Args:
            images: Shape `(N, C, H, W)`, as uint8 or as floats in [0, 1].
            labels: Class indices `(N,)`, or the criterion's annotations. If None, the model's
                predictions are used.
            targets: Target classes `(N,)`, or None for an untargeted attack.
            mask: Non-zero where a pixel may be perturbed. Shape `(H, W)`, or one mask per image.
        """
        if labels is None and self._is_classification:
            labels = self._predict_labels(images)
        # A subclass of Attack may override `__call__` without the parameter `criterion`.
        options = {} if self._is_classification else {"criterion": self.criterion}
        try:
            with use_runtime_cache(self._runtime_cache):
                return self.attack(self.model, images, labels, targets, mask, **options)
        except RuntimeError as error:
            if len(images) == 1 or not is_out_of_memory(error):
                raise
        count = len(images)
        get_active_report().add_fallback(Component.BATCH, "out of memory, attacked in halves")
        if self._is_classification:
            labels = convert_to_class_indices(labels, "labels", count, images.device)
        if targets is not None:
            targets = convert_to_class_indices(targets, "targets", count, images.device)
        is_mask_shared = mask is None or torch.as_tensor(mask).ndim == 2 or len(mask) == 1
        results = []
        for half in (slice(count // 2), slice(count // 2, None)):
            half_targets = None if targets is None else targets[half]
            half_mask = mask if is_mask_shared else mask[half]
            results.append(self(images[half], select_rows(labels, half), half_targets, half_mask))
        return _concatenate_results(results)

    def _create_metrics(self) -> RobustnessMetrics:
        requested_sizes = self.attack.at or DEFAULT_SIZE_THRESHOLDS
        sizes = select_reported_sizes(requested_sizes, self.attack.get_tested_sizes())
        return RobustnessMetrics(at=sizes, hidden=bool(getattr(self.attack, "hidden", False)))

    def _predict_labels(self, images: Tensor) -> Tensor:
        images = convert_to_uint8(images)
        victim = self.attack.create_victim(self.model, images.shape[1:], images.device)
        return victim.compute_logits(images).argmax(1)

    def setup(self, stage: str) -> None:
        precision = self.trainer.precision
        if precision != "32-true" and "mixed" not in precision:
            raise ConfigError(
                f"Trainer(precision={precision!r}) would cast the images and the attack's tensors. "
                "Use 32-true, and set the attack's `precision` instead."
            )
        self.metrics.reset()
        self._loaded_counts, self._runtime_cache = {}, RuntimeCache()
        # Later hooks run in inference mode, where moved weights would not support autograd.
        if isinstance(self.model, nn.Module):
            self._original_device = get_model_device(self.model)
            self.model.to(self.trainer.strategy.root_device)

    def teardown(self, stage: str) -> None:
        if self._runtime_cache:
            self._runtime_cache.clear_entries()
        self._runtime_cache = None
        if self._original_device is not None:
            self.model.to(self._original_device)

    def on_predict_start(self) -> None:
        self._create_loader_metrics(len(self.trainer.num_predict_batches))

    def on_test_start(self) -> None:
        self._create_loader_metrics(len(self.trainer.num_test_batches))

    def _create_loader_metrics(self, loader_count: int) -> None:
        metrics = (self._create_metrics() for _ in range(loader_count if loader_count > 1 else 0))
        self.loader_metrics = nn.ModuleList(metrics).to(self.device)

    def predict_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> Result | None:
        """Return the batch's Result, or None for an empty batch."""
        return self._attack_batch(_unpack_batch(batch), dataloader_idx)

    def on_predict_epoch_end(self) -> None:
        if self.log_metrics:  # `self.log` is not allowed while predicting
            metrics = {name: float(value) for name, value in self.compute_metrics().items()}
            for logger in self.loggers:
                logger.log_metrics(metrics, self.global_step)
                logger.save()

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        arguments = _unpack_batch(batch)
        image_count = self._count_unpadded_images(len(arguments.images), dataloader_idx)
        self._attack_batch(arguments, dataloader_idx, image_count)

    def on_test_epoch_end(self) -> None:
        if self.log_metrics:  # the values are equal on all ranks, so the maximum is exact
            self.log_dict(
                self.compute_metrics(), sync_dist=True, reduce_fx="max", add_dataloader_idx=False
            )

    def _attack_batch(
        self, arguments: _AttackArguments, loader_index: int, metric_image_count: int | None = None
    ) -> Result | None:
        """Attack a batch, and add its first `metric_image_count` images to the metrics."""
        if not len(arguments.images):
            return None
        result: Result = self(*arguments)
        if self.log_metrics:
            outcomes = Outcomes.of_result(result, arguments.labels, arguments.targets)
            for metrics in (self.metrics, *self.loader_metrics[loader_index : loader_index + 1]):
                metrics.update(Outcomes(*(column[:metric_image_count] for column in outcomes)))
        return result

    def compute_metrics(self) -> dict[str, Tensor]:
        """Return the metrics over all ranks, omitting those that are NaN."""
        # `compute` caches its result. After teardown the state is on the CPU, where NCCL fails.
        pooled = {"": self.metrics.compute()}
        per_loader = {
            f"/dataloader_idx_{i}": x.compute() for i, x in enumerate(self.loader_metrics)
        }
        return {
            name + suffix: value
            for suffix, values in (per_loader or pooled).items()
            for name, value in values.items()
            if not value.isnan()
        }

    def _count_unpadded_images(self, count: int, index: int) -> int:
        """Count the images of a test batch that are not `DistributedSampler`'s padding."""
        loaders: Any = self.trainer.test_dataloaders
        loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
        loader = loaders[index] if isinstance(loaders, Sequence) else loaders
        sampler, start = getattr(loader, "sampler", None), self._loaded_counts.get(index, 0)
        self._loaded_counts[index] = start + count
        if not isinstance(sampler, DistributedSampler):
            return count
        total = len(sampler.dataset)  # type: ignore[arg-type]
        return len(range(sampler.rank, total, sampler.num_replicas)[start : start + count])


def _deserialize_attack(config: Mapping[str, Any]) -> Attack:
    """Invert `serialize_attack` for built-in attacks only, so that a checkpoint runs no code."""
    class_path = str(config.get("class_path"))
    name = class_path.removeprefix("sparsegan.attacks.")
    if name not in attacks.__all__ or name == "External":
        raise ConfigError(f"{class_path} cannot be restored from a checkpoint. Pass it as attack=.")
    return getattr(attacks, name)(**config.get("init_args", {}))


def _unpack_batch(batch: Any) -> _AttackArguments:
    names = _AttackArguments._fields
    if isinstance(batch, Mapping):
        if "images" not in batch:
            raise DataError(f"Expected a dict batch with the key `images`, got {list(batch)}.")
        return _AttackArguments(**{name: batch[name] for name in names if name in batch})
    entries = batch if isinstance(batch, tuple | list) else [batch]
    if not 1 <= len(entries) <= len(names):
        raise DataError(f"Expected a batch of 1 to 4 entries {names}, got {len(entries)}.")
    return _AttackArguments(*entries)


def _concatenate_results(results: list[Result]) -> Result:
    first = results[0]
    names = [entry.name for entry in fields(first) if torch.is_tensor(getattr(first, entry.name))]
    tensors: dict[str, Any] = {x: torch.cat([getattr(r, x) for r in results]) for x in names}
    flags = {
        flag: torch.cat([r.flags.get(flag, torch.zeros_like(r.success)) for r in results])
        for flag in dict.fromkeys(flag for result in results for flag in result.flags)
    }
    improvements = [image for result in results for image in result.improvements]
    execution = ExecutionReport()
    for result in results:
        execution.update(result.execution)
    return replace(first, **tensors, flags=flags, improvements=improvements, execution=execution)
