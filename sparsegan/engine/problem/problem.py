"""One batch under attack: the input of an attack's `search`.

Images are float32 tensors of shape (N, C, pixels) with intensities in [0, 255]. `indices` are
indices into the batch, in ascending order. An attack only reads the problem; `evaluate` updates it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparsegan.criteria import Outputs
from sparsegan.engine.problem.criterion import BatchCriterion
from sparsegan.engine.problem.gradient_diagnostics import GradientDiagnostics
from sparsegan.engine.problem.randomness import RandomStreams
from sparsegan.engine.problem.search_history import SIZE_NOT_FOUND, SearchHistory
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.problem.verification import Outcome, Verifier
from sparsegan.engine.runtime.model_runner import Candidates, ModelRunner, Objective


@dataclass(frozen=True)
class Problem:
    """The state that all attacks share.

    Attributes:
        budget: Each image's limit of passes, shape (N,).
        attackable_mask: The images to attack, shape (N,).
        margin: At the clean images, shape (N,).
        gradient: Of the loss there, shape (N, C, pixels); zero if the attack uses no gradients.
        has_preprocessing: The model does more than normalize before its first layer.
    """

    threat_model: ThreatModel
    criterion: BatchCriterion
    runner: ModelRunner
    history: SearchHistory
    verifier: Verifier
    diagnostics: GradientDiagnostics
    random: RandomStreams
    budget: Tensor
    attackable_mask: Tensor
    margin: Tensor
    gradient: Tensor
    has_preprocessing: bool

    @property
    def clean(self) -> Tensor:
        return self.threat_model.clean

    @property
    def image_shape(self) -> torch.Size:
        """(C, H, W)."""
        return self.runner.victim.shape

    @property
    def sizes(self) -> Tensor:
        """A copy of each image's smallest successful size, or `SIZE_NOT_FOUND`."""
        return self.history.sizes.clone()

    def limit_budget(self, budget: Tensor | int) -> Problem:
        """Return a view of this problem in which an image's total passes end at `budget`."""
        return replace(self, budget=self.budget.clamp(max=budget))  # type: ignore[arg-type]

    def scale_smoothing(self, factor: float) -> Problem:
        """Return a view of this problem with `factor` times the smoothing strength."""
        if factor == 1:
            return self
        # Each strength is a separate graph, and only the first is used enough to repay compiling.
        runner = replace(
            self.runner, smoothing=factor * self.runner.smoothing, min_compiled_size=None
        )
        return replace(self, runner=runner)

    def get_remaining_passes(self) -> Tensor:
        """Return each image's remaining budget, less the passes reserved for verification."""
        return self.budget - self.history.count_passes() - self.verifier.reserved_passes

    def active(
        self, cost: int = 1, within: Tensor | int = SIZE_NOT_FOUND - 1, gradient: bool = False
    ) -> Tensor:
        """Return the mask of the images that need more search.

        Args:
            cost: The passes that an image must have left.
            within: An image with a success of at most this size is inactive.
            gradient: Also require a usable gradient.
        """
        has_budget = self.get_remaining_passes() >= cost
        mask = self.attackable_mask & (self.history.sizes > within) & has_budget
        return mask & self.diagnostics.usable if gradient else mask

    def get_active_indices(
        self, cost: int = 1, within: Tensor | int = SIZE_NOT_FOUND - 1, gradient: bool = False
    ) -> Tensor:
        """Return the indices where `active` is true."""
        return self.active(cost, within, gradient).nonzero()[:, 0]

    def project(self, indices: Tensor, images: Tensor) -> Tensor:
        """Return the nearest 8-bit images that the threat model allows."""
        return self.threat_model.project(indices, images)

    def evaluate(
        self,
        indices: Tensor,
        images: Candidates,
        gradient: bool | Objective = False,
        record: bool | Tensor = True,
        rank_all: bool = False,
        near_clean: bool = False,
        loss: Objective | None = None,
    ) -> Outcome:
        """Run one candidate for each entry of `indices`, and record improvements.

        Args:
            indices: The image of each candidate.
            images: The candidates.
            gradient: True for the gradient of the criterion's loss, or another objective.
            record: False, or a mask, for candidates that the threat model does not allow.
            rank_all: Compute the sizes of failed candidates too, which avoids one host sync.
            near_clean: Each image has many candidates, which change few of its pixels.
            loss: An objective for `Outcome.loss`, if there is no `gradient`.
        """
        criterion, gradients = self.criterion, torch.empty(0)

        def reduce(outputs: Outputs, indices: Tensor) -> tuple[Tensor, ...]:
            logits, margin = criterion.reduce_outputs(outputs, indices)
            return logits, margin, loss(outputs, indices) if loss else margin

        if gradient:
            objective = criterion.compute_losses if gradient is True else gradient
            logits, margin, losses, gradients = self.runner.compute_gradients(
                indices, images, criterion.reduce_outputs, objective
            )
            gradients = self.diagnostics.sanitize_gradient(indices, gradients)
            gradients = self.threat_model.project_gradient(gradients)
        elif near_clean:
            logits, margin, losses = self.runner.run_incremental(
                indices, images, reduce, self.clean
            )
        else:
            logits, margin, losses = self.runner.run_forward(indices, images, reduce)
        self.diagnostics.record_responses(indices, margin != self.margin[indices])
        outcome = Outcome(logits, margin, criterion.is_success(margin, indices), gradients, losses)
        if record is not False:
            outcome.fooled &= record
            self.verifier.record_successes(indices, images, outcome, record, self.budget, rank_all)
        return outcome
