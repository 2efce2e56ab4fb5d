"""The base class of all attacks. A subclass defines its settings and `search`."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor, nn

from sparsegan.attacks.sizes import ANY_SIZE
from sparsegan.config import parse_sizes
from sparsegan.criteria import Criterion, Misclassification
from sparsegan.engine import SIZE_NOT_FOUND, UNLIMITED_BUDGET, Flag, Problem, Result
from sparsegan.engine.fast_paths.operations import Model
from sparsegan.engine.fast_paths.precision import Precision
from sparsegan.engine.problem import flags, inputs
from sparsegan.engine.problem.problem_builder import SearchOptions, build_problem
from sparsegan.engine.problem.randomness import seed_global_generators
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.problem.units import normalize_unit_name
from sparsegan.engine.runtime.report import collect_report
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.utils.errors import ConfigError
from sparsegan.utils.formatting import format_count

FlagMasks = dict[str, Tensor]  # a mask of shape (N,) for each `Flag`, or for any other text
_DEFAULT_PASS_ESTIMATE = 200
_MAX_COUNT = 10**8  # of passes, steps, pixels, or images in a call


@dataclass(kw_only=True)
class Attack(ABC):
    """An attack on batches of images.

    Args:
        eps: Maximum perturbation of a value (the L-infinity bound), in 8-bit steps.
        unit: The unit that is counted and minimized: pixels, values, rows, columns or tiles:N.
        at: The sizes, in that unit, on whose robust accuracy the search spends its passes. A run
            sets it from --at.
        kappa: The margin that a success must reach, in the criterion's unit: logits for a class.
        seed: With an image's content, it determines that image's random numbers.
        chunk: Maximum number of images in one model call. If None, it depends on the device.
        precision: The dtype of the search; auto is bfloat16 where that is faster. Results are
            always verified in the model's own dtype.
        compile: Fuse the search's passes, including surrogate gradients, with torch.compile. It
            implies static_shapes.
        static_shapes: Pad model calls to a few batch sizes, and replay them as CUDA graphs. If
            None, only on CUDA.
    """

    eps: int = 255
    unit: str = "pixels"
    at: tuple[int, ...] | None = None
    kappa: float = 0.0
    seed: int = 0
    chunk: int | None = None
    precision: Precision = "auto"
    compile: bool = False
    static_shapes: bool | None = None

    can_target: ClassVar[bool] = True
    needs_class_logits: ClassVar[bool] = False  # it accepts only `Misclassification`
    white_box: ClassVar[bool] = True
    candidates_per_step: ClassVar[int] = 1  # for one image
    termination_reason: ClassVar[str] = Flag.STEPS_EXHAUSTED  # if passes remain
    spec: ClassVar[str]  # set on a class that was loaded as file.py:Name

    def __post_init__(self) -> None:
        if not (1 <= self.eps <= 255 and self.eps == int(self.eps)):
            raise ConfigError(f"eps must be an integer in [1, 255] (8-bit steps), got {self.eps}.")
        self.eps, self.unit = int(self.eps), normalize_unit_name(self.unit)
        self.at = None if self.at is None else parse_sizes(self.at)
        if self.precision not in get_args(Precision):
            raise ConfigError(
                f"precision must be auto, float32 or bfloat16, got {self.precision!r}."
            )
        self._validate_range("kappa", 0)
        for name in ("chunk", "budget", "pixels", "steps"):
            self._validate_range(name, 1, _MAX_COUNT)

    def _validate_range(
        self, name: str, low: float, high: float = math.inf, *, exclude_low: bool = False
    ) -> None:
        """Raise `ConfigError` if the setting `name` is not None and is outside [low, high]."""
        if (value := getattr(self, name, None)) is None:
            return
        if not (value > low if exclude_low else value >= low):
            relation = "greater than" if exclude_low else "at least"
            raise ConfigError(f"{name} must be {relation} {low}, got {value}.")
        if value > high:
            raise ConfigError(f"{name} must be at most {high:,}, got {value}.")

    def validate_criterion(self, criterion: Criterion) -> None:
        """Raise `ConfigError` if this attack cannot use `criterion`."""
        if not isinstance(criterion, Criterion):
            raise ConfigError(f"criterion must be an instance of Criterion, got {criterion!r}.")
        if self.needs_class_logits and not isinstance(criterion, Misclassification):
            raise ConfigError(
                f"{type(self).__name__} needs class logits, and cannot use "
                f"{type(criterion).__name__}. Use GreedySwap, which accepts any criterion."
            )

    def uses_gradients(self) -> bool:
        """Return whether `search` reads `problem.gradient`."""
        return self.white_box

    def needs_gradients(self) -> bool:
        """Return whether an image without a usable gradient cannot be evaluated."""
        return self.uses_gradients()

    def get_smoothing_strength(self) -> float:
        """Return 0 for the true gradient, or the strength in (0, 1] of smoothed surrogates."""
        return 0

    def get_max_passes(self) -> int:
        """Return the limit of forward plus backward passes per image."""
        return getattr(self, "budget", None) or UNLIMITED_BUDGET

    def estimate_passes(self) -> int:
        """Return the typical passes of a robust image, for batch sizes and time estimates."""
        return getattr(self, "budget", None) or _DEFAULT_PASS_ESTIMATE

    def get_tested_sizes(self) -> range:
        """Return the perturbation sizes at which this attack measures robust accuracy."""
        return ANY_SIZE

    def restrict_threat_model(self, threat_model: ThreatModel) -> ThreatModel:
        """Return the subset of the caller's `threat_model` that this attack searches."""
        return threat_model

    @abstractmethod
    def search(self, problem: Problem) -> FlagMasks | None:
        """Pass candidates to `problem.evaluate`, which keeps each image's smallest success.

        Returns:
            Optionally, a bool tensor of shape (N,) for each `Flag` or free-text note.
        """

    def compute_heat_map(
        self, model: nn.Module, images: Tensor, labels: Tensor
    ) -> tuple[str, Tensor] | None:
        """Return the name and the values, (N, H, W) in [0, 1], of a map that guides the search."""
        return None

    def collect_warnings(self, counts: Mapping[str, int], fooled_count: int) -> list[str]:
        """Return the warnings for a run's summary, from the image count of each flag."""
        return [
            text.replace("{count} images", format_count(counts[flag], "images"))
            for flag, text in flags.WARNINGS.items()
            if counts.get(flag)
        ]

    def create_victim(
        self,
        model: Model,
        shape: torch.Size,
        input_device: torch.device | None = None,
        criterion: Criterion | None = None,
    ) -> VictimModel:
        """Return `model` with this attack's batching, for images of `shape` (C, H, W)."""
        static_shapes = self.compile or self.static_shapes
        return VictimModel(model, shape, self.chunk, static_shapes, input_device, criterion)

    def __call__(
        self,
        model: Model,
        images: Tensor,
        labels: Any = None,
        targets: Any = None,
        mask: Any = None,
        criterion: Criterion | None = None,
    ) -> Result:
        """Attack the images on which `model` is correct.

        Args:
            model: A module or a function, from floats in [0, 1] to the criterion's outputs.
            images: Shape (N, C, H, W), as uint8 or as floats in [0, 1].
            labels: N class indices, or the criterion's annotations. If None, the clean outputs
                are the reference.
            targets: The N classes to reach, or None for an untargeted attack.
            mask: Non-zero where pixels may change; shape (H, W), (N, H, W) or (N, C, H, W).
            criterion: What counts as a success. If None, `Misclassification`.

        Returns:
            The smallest verified adversarial example of each image, with its size and pass counts.

        Raises:
            ModelError: If `model` raises an exception.
        """
        if targets is not None and not self.can_target:
            raise ConfigError(f"{type(self).__name__} has no targeted mode.")
        criterion = Misclassification() if criterion is None else criterion
        self.validate_criterion(criterion)
        if targets is not None and not isinstance(criterion, Misclassification):
            raise ConfigError(f"targets are classes, which {type(criterion).__name__} cannot use.")
        clean = inputs.convert_to_uint8(images)
        victim = self.create_victim(model, clean.shape[1:], clean.device, criterion)
        if isinstance(criterion, Misclassification):
            labels, targets = map(victim.label_encoder.encode_names, (labels, targets))
        annotations = labels if targets is None else {"labels": labels, "targets": targets}
        options = SearchOptions(
            seed=self.seed,
            kappa=self.kappa,
            budget=self.get_max_passes(),
            gradients=self.uses_gradients(),
            smoothing=self.get_smoothing_strength(),
            precision=self.precision,
            compile=self.compile,
        )
        with (
            collect_report() as report,
            victim.enter_evaluation_mode(),
            victim.freeze_parameters(),
            victim.open_cache(),
        ):
            clean = clean.to(victim.device).clone()
            mask = None if mask is None else inputs.convert_to_mask(mask, clean)
            threat_model = ThreatModel.from_images(clean, self.eps, mask, self.unit)
            threat_model = self.restrict_threat_model(threat_model)
            problem = build_problem(victim, threat_model, annotations, options)
            result = self._solve_problem(problem, images)
        result.execution = report
        masks = [result.success, *(result.flags[flag] for flag in flags.ERROR_WARNINGS)]
        fooled_count, *counts = torch.stack(masks).sum(1).tolist()
        error_counts = dict[str, int](zip(flags.ERROR_WARNINGS, counts, strict=True))
        for message in Attack.collect_warnings(self, error_counts, fooled_count):
            warnings.warn(message, flags.InconclusiveAttackWarning, stacklevel=2)
        return result

    def _run_search(self, problem: Problem) -> FlagMasks:
        if not problem.attackable_mask.any():
            return {}
        if str(type(self).search.__module__).startswith("sparsegan."):
            return self.search(problem) or {}
        # A user's search may draw from the global generators instead of `problem.random`.
        with seed_global_generators(self.seed, int(problem.random.keys.sum())):
            return self.search(problem) or {}

    def _solve_problem(self, problem: Problem, originals: Tensor) -> Result:
        """Search, verify, and flag each image that is not fooled with the cause."""
        history, criterion, diagnostics = problem.history, problem.criterion, problem.diagnostics
        initial_passes = history.count_passes()
        search_flags = self._run_search(problem)
        was_searched = history.count_passes() > initial_passes
        is_exhausted = problem.get_remaining_passes() < 2
        images, logits, margin, success, rejected = problem.verifier.verify_results()

        failed = problem.attackable_mask & ~success
        needs_gradient = failed & self.needs_gradients()
        lacks_gradient = needs_gradient & ~diagnostics.usable
        masks: FlagMasks = {
            Flag.NOT_FINITE: criterion.invalid_mask | (needs_gradient & diagnostics.not_finite),
            Flag.GRADIENT_VANISHED: needs_gradient & diagnostics.vanished,
            Flag.GRADIENT_MASKED: needs_gradient & diagnostics.masked & ~diagnostics.vanished,
            Flag.CONSTANT_OUTPUT: failed & was_searched & ~diagnostics.responsive & ~lacks_gradient,
            Flag.BUDGET_TOO_SMALL: failed & ~was_searched & is_exhausted,
            Flag.NOT_REPRODUCIBLE: failed & (history.sizes < SIZE_NOT_FOUND) & ~rejected,
            Flag.REJECTED_BY_POSTPROCESSING: rejected,
        }
        masks |= {flag: x & failed if flag in masks else x for flag, x in search_flags.items()}
        error = torch.stack([masks[flag] for flag in flags.ERROR_WARNINGS]).any(0)
        is_evaluated = ~criterion.misclassified_mask & ~error
        masks[Flag.TARGET_IS_LABEL] = is_evaluated & ~criterion.attackable_mask
        masks[Flag.EMPTY_MASK] = is_evaluated & criterion.attackable_mask & ~problem.attackable_mask
        masks[Flag.BUDGET_EXHAUSTED] = is_evaluated & failed & is_exhausted
        masks[self.termination_reason] = is_evaluated & failed & ~is_exhausted

        is_changed = images != problem.clean
        size = problem.threat_model.units.count_changed(is_changed)
        entries = {
            "success": success,
            "pixels": is_changed.any(1).sum(1),
            "values": is_changed.sum((1, 2)),
            "size": size,
            "forwards": history.forwards,
            "backwards": history.backwards,
            "clean_logits": criterion.clean_logits,
            "logits": logits,
            "misclassified": criterion.misclassified_mask,
            "clean_margin": criterion.clean_margin,
            "margin": margin,
            "error": error,
            "vanished": masks[Flag.GRADIENT_VANISHED] | masks[Flag.CONSTANT_OUTPUT],
        }
        tensors: dict[str, Any] = {name: x.to(originals.device) for name, x in entries.items()}
        return Result(
            inputs.convert_to_input_format(images, originals),
            originals.detach(),
            **tensors,
            flags={flag: mask.to(originals.device) for flag, mask in masks.items()},
            improvements=history.list_improvements(size.where(success, SIZE_NOT_FOUND)),
            task=criterion.definition.task,
        )
