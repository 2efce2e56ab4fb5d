"""Confirm successes on the unmodified model, so that none depends on an optimized pass."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegan.engine.problem.criterion import (
    BatchCriterion,
    estimate_logit_noise,
    find_mismatches,
)
from sparsegan.engine.problem.search_history import SIZE_NOT_FOUND, SearchHistory
from sparsegan.engine.problem.threat_model import ThreatModel
from sparsegan.engine.runtime.model_runner import Candidates, ModelRunner, select_candidates
from sparsegan.utils.errors import ModelSetupError


def create_nondeterminism_error(
    first: Tensor, second: Tensor, tolerance: Tensor
) -> ModelSetupError:
    """Return the error for two sets of logits of the same images that differ."""
    difference = float((first - second).nan_to_num(0, 0, 0).abs().max())
    return ModelSetupError(
        "The model is not deterministic: two forward passes on the same input differ by "
        f"{difference:.3g} in logits (tolerance {float(tolerance.max()):.3g}). "
        "Disable dropout and random noise."
    )


@dataclass
class Outcome:
    """The result of `Problem.evaluate`, with one row per candidate."""

    logits: Tensor  # the criterion's summary of the outputs
    margin: Tensor  # includes kappa, and is negative on success
    fooled: Tensor
    gradient: Tensor  # per 8-bit step; empty unless requested
    loss: Tensor  # the value of the requested objective


class VerifiedResults(NamedTuple):
    """The final images, and their exact logits and margins."""

    images: Tensor
    logits: Tensor
    margin: Tensor
    success: Tensor
    rejected_by_postprocessing: Tensor


class Verifier:
    """Records successes in `history`, and keeps the best that an exact pass has confirmed.

    Attributes:
        is_approximate: The search runs in bfloat16 or on a conversion.
        margin_error_bound: How far such a margin may be from the exact one, shape (N,).
        reserved_passes: Of each image's budget, for verification.
    """

    def __init__(
        self,
        runner: ModelRunner,
        history: SearchHistory,
        threat_model: ThreatModel,
        criterion: BatchCriterion,
        margin_error_bound: Tensor,
    ) -> None:
        self.is_approximate = runner.plan.is_approximate
        self.margin_error_bound = margin_error_bound
        self.reserved_passes = 1 + self.is_approximate + bool(criterion.postprocessed_model)
        self._runner, self._history = runner, history
        self._threat_model, self._criterion = threat_model, criterion
        self._confirmed = SearchHistory(threat_model.clean) if self.is_approximate else history
        self._confirmed_logits = criterion.clean_logits.clone()
        self._confirmed_margin = criterion.clean_margin.clone()

    def record_successes(
        self,
        indices: Tensor,
        images: Candidates,
        outcome: Outcome,
        allowed_mask: Tensor | bool,
        budget: Tensor,
        rank_all: bool = False,
    ) -> None:
        """Keep the smallest successes, and correct `outcome` where an exact pass is run.

        `rank_all` ranks the failed candidates too, last, which avoids one host sync.
        """
        clean, fooled = self._threat_model.clean, outcome.fooled
        is_exact = torch.full_like(fooled, not self.is_approximate)
        if self.is_approximate:
            is_uncertain = self._needs_exact_pass(indices, outcome.margin) & allowed_mask
            fooled &= ~is_uncertain
            remaining_passes = budget - self._history.count_passes() - (self.reserved_passes - 1)
            is_exact = is_uncertain & _fits_budget(indices, is_uncertain, remaining_passes)
            self._run_exact_pass(indices, images, outcome, is_exact.nonzero()[:, 0])
        ranked = (
            torch.arange(len(indices), device=indices.device)
            if rank_all
            else fooled.nonzero()[:, 0]
        )
        group_size = max(self._runner.victim.chunk_size, len(clean))
        for group in ranked.split(group_size) if len(ranked) else ():
            group_indices, candidates = indices[group], select_candidates(images, group)
            sizes = self._threat_model.units.count_changed(candidates - clean[group_indices])
            sizes = sizes.where(fooled[group], SIZE_NOT_FOUND) if rank_all else sizes
            argmin, is_better = self._history.update_best(group_indices, candidates, sizes)
            if self.is_approximate:
                is_better = is_better & is_exact[group[argmin]]
                confirmed_sizes = sizes[argmin].where(is_better, SIZE_NOT_FOUND)
                self._confirmed.update_best(group_indices, candidates[argmin], confirmed_sizes)
            self._confirmed_logits[group_indices] = outcome.logits[group[argmin]].where(
                is_better[:, None], self._confirmed_logits[group_indices]
            )
            if self.is_approximate:  # otherwise the final pass computes every margin
                self._confirmed_margin[group_indices] = outcome.margin[group[argmin]].where(
                    is_better, self._confirmed_margin[group_indices]
                )

    def _needs_exact_pass(self, indices: Tensor, margin: Tensor) -> Tensor:
        """Select an image's first success or near success, and later ones within the error bound.

        A false success falls back to the confirmed best, so the bound widens as that loss grows.
        """
        sizes, bound = self._history.sizes, self.margin_error_bound
        is_costly = sizes - 1 < 0.95 * self._confirmed.sizes
        is_marginal = (margin < 0) & (margin > -(bound * (1 + 1.5 * is_costly))[indices])
        return torch.where(sizes[indices] == SIZE_NOT_FOUND, margin < bound[indices], is_marginal)

    def _run_exact_pass(
        self, indices: Tensor, images: Candidates, outcome: Outcome, positions: Tensor
    ) -> None:
        if not len(positions):
            return
        indices, approximate_margin = indices[positions], outcome.margin[positions]
        logits, margin = self._run_exact(
            indices, lambda chunk: select_candidates(images, positions[chunk])
        )
        outcome.logits[positions], outcome.margin[positions] = logits, margin
        outcome.fooled[positions] = self._criterion.is_success(margin, indices)
        # After a false success, raise `margin_error_bound` to 1.5 times the difference.
        error = (margin - approximate_margin).where((approximate_margin < 0) & (margin > 0), 0)
        self.margin_error_bound.scatter_reduce_(0, indices, 1.5 * error, "amax")

    def _run_exact(self, indices: Tensor, images: Candidates) -> list[Tensor]:
        return self._runner.run_exact(indices, images, self._criterion.reduce_outputs)

    def verify_results(self) -> VerifiedResults:
        """Check each best example by one more exact pass, and after any postprocessing."""
        criterion, success = self._criterion, self._history.sizes < SIZE_NOT_FOUND
        images, logits = self._confirmed.images.clone(), self._confirmed_logits.clone()
        margin, rejected = self._confirmed_margin.clone(), torch.zeros_like(success)
        results = VerifiedResults(images, logits, margin, success, rejected)
        if not len(indices := success.nonzero()[:, 0]):
            return results
        best = self._history.images[indices]
        if not torch.equal(best, self._threat_model.project(indices, best)):
            raise RuntimeError("The attack's result violates the 8-bit grid, eps or the mask.")
        final_logits, final_margin = self._run_exact(indices, best)
        was_confirmed = (best == images[indices]).flatten(1).all(1)
        repeated = was_confirmed.nonzero()[:, 0]
        self._check_determinism(
            indices[repeated], best[repeated], final_logits[repeated], logits[indices[repeated]]
        )
        is_verified = final_margin < -criterion.noise[indices] / 2
        verified = is_verified.nonzero()[:, 0]
        images[indices[verified]] = best[verified]
        logits[indices[verified]] = final_logits[verified]
        margin[indices[verified]] = final_margin[verified]
        failed = indices[was_confirmed & ~is_verified]
        success[failed] = False
        if (model := criterion.postprocessed_model) and len(indices := success.nonzero()[:, 0]):
            _, final_margin = self._runner.run_postprocessed(
                indices, images[indices], criterion.reduce_outputs, model
            )
            rejected[indices] = ~(final_margin < 0)
            failed = torch.cat([failed, rejected.nonzero()[:, 0]])
            success[failed] = False
        images[failed] = self._threat_model.clean[failed]
        logits[failed] = criterion.clean_logits[failed]
        margin[failed] = criterion.clean_margin[failed]
        return results

    def _check_determinism(
        self, indices: Tensor, images: Tensor, logits: Tensor, earlier_logits: Tensor
    ) -> None:
        """Where the logits have changed, raise if a second exact pass changes them again."""
        noise = estimate_logit_noise(logits, self._runner.victim.dtype)
        tolerance = 4 * self._criterion.logit_noise[indices].maximum(noise)
        if len(indices) and (changed := find_mismatches(logits, earlier_logits, tolerance)).any():
            repeated, _ = self._run_exact(indices[changed], images[changed])
            if find_mismatches(repeated, logits[changed], tolerance[changed]).any():
                raise create_nondeterminism_error(repeated, logits[changed], tolerance[changed])


def _fits_budget(indices: Tensor, requested_mask: Tensor, remaining_passes: Tensor) -> Tensor:
    """Return which requested entries of the ascending `indices` fit their image's budget."""
    earlier_counts = requested_mask.cumsum(0) - requested_mask.long()
    first_entries = torch.searchsorted(indices, indices)
    return earlier_counts - earlier_counts[first_entries] < remaining_passes[indices]
