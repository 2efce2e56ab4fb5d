"""The search on models that return only a label, where a query reveals only success or failure."""

from dataclasses import replace

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.label_proposals import Candidate, CornerPrior, LabelProposer
from sparsegan.attacks.greedyswap.rectangle_search import (
    initialize_from_batch_image,
    search_rectangles,
)
from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import SearchSpace
from sparsegan.criteria import Misclassification
from sparsegan.engine import Problem
from sparsegan.models.labels import find_one_hot_rows


def search_label_only_images(space: SearchSpace, pass_limit: int) -> Tensor:
    """Search on the images whose logits are one-hot, and return their mask, of shape (N,).

    An image leaves the mask once a candidate gets graded scores, as from a saturated softmax.

    Args:
        space: Of the whole batch.
        pass_limit: The total passes of a fooled image. The others use the problem's budget.
    """
    problem, settings = space.problem, SETTINGS.labels
    if not isinstance(problem.criterion.definition, Misclassification):
        return torch.zeros_like(problem.attackable_mask)
    mask = problem.attackable_mask & ~problem.diagnostics.usable
    mask &= find_one_hot_rows(problem.criterion.clean_logits)
    proposers = {index: _create_proposer(space, index) for index in mask.nonzero()[:, 0].tolist()}
    step = 0
    while proposers:
        is_due = ~space.is_fooled | problem.limit_budget(pass_limit).active(within=0)
        if not (active_mask := mask & is_due & space.get_active_mask(1)).any():
            break
        step += 1
        if step % settings.fallback_interval:
            mask[active_mask] = _run_step(space[active_mask], proposers)
        elif (unfooled := active_mask & ~space.is_fooled).any():
            _find_first_success(space[unfooled], proposers, step > settings.fallback_interval)
    return mask


def exclude_images(problem: Problem, mask: Tensor) -> Problem:
    return replace(problem, attackable_mask=problem.attackable_mask & ~mask)


def _create_proposer(space: SearchSpace, index: int) -> LabelProposer:
    problem = space.problem
    lower, upper, weights = (
        x[index].cpu().numpy() for x in (space.lower_delta, space.upper_delta, space.weights)
    )
    units, achromatic = problem.threat_model.units, problem.threat_model.achromatic
    prior = CornerPrior(lower, upper, weights, units, achromatic)
    return LabelProposer(prior, int(problem.random.keys[index]) % 2**63)


def _run_step(space: SearchSpace, proposers: dict[int, LabelProposer]) -> Tensor:
    """Evaluate one candidate per image, and return which of their logits are one-hot."""
    active = [proposers[index] for index in space.indices.tolist()]
    candidates = [proposer.propose_candidate() for proposer in active]
    delta = torch.zeros(space.lower_delta.shape)
    for image_delta, candidate in zip(delta.numpy(), candidates, strict=True):
        image_delta[:, candidate.indices] = candidate.delta.T
    outcome = space.evaluate_delta(delta.to(space.clean.device), gradient=False)
    for proposer, candidate, fooled in zip(
        active, candidates, outcome.fooled.tolist(), strict=True
    ):
        proposer.record_outcome(candidate, fooled)
    return find_one_hot_rows(outcome.logits)


def _find_first_success(
    space: SearchSpace, proposers: dict[int, LabelProposer], use_batch_images: bool
) -> None:
    """Try dense perturbations where random units have failed, and pass on their successes."""
    search_rectangles(space, SETTINGS.labels.rectangle_steps)
    if use_batch_images and (unfooled := ~space.is_fooled & space.get_active_mask(1)).any():
        initialize_from_batch_image(space[unfooled])
    if not len((fooled := space[space.is_fooled]).indices):
        return
    deltas = fooled.get_best_delta().cpu().numpy()
    for index, delta in zip(fooled.indices.tolist(), deltas, strict=True):
        indices = delta.any(0).nonzero()[0]
        proposers[index].set_current(Candidate(indices, delta.T[indices]))
