"""Differential evolution (Storn and Price, 1997) as the one-pixel papers use it."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsegan.engine import Problem


def create_mutants(population: Tensor, uniform: Tensor, scale: float) -> Tensor:
    """Return a + F (b - c) for each member, from three distinct other members (DE/rand/1).

    Args:
        population: Shape (..., M, D), in [0, 1], with M >= 4.
        uniform: Random numbers in [0, 1), shape (..., M, 3).
        scale: The mutation factor F.
    """
    size = population.shape[-2]
    members = torch.arange(size, device=population.device).expand(uniform.shape[:-1])[..., None]
    for draw in range(3):  # sample without replacement, by skipping the members already drawn
        index = (uniform[..., draw] * (size - 1 - draw)).long()
        for excluded in members.sort(-1).values.unbind(-1):
            index += index >= excluded
        members = torch.cat([members, index[..., None]], -1)
    a, b, c = (population.take_along_dim(members[..., n, None], -2) for n in (1, 2, 3))
    return (a + scale * (b - c)).clamp_(0, 1)


def next_generation(
    problem: Problem,
    indices: Tensor,
    population: Tensor,
    scores: Tensor,
    compute_scores: Callable[[Tensor], Tensor],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return the new population and scores: a mutant with a lower score replaces its parent."""
    uniform = problem.random.draw_uniform(indices, *population.shape[1:-1], 3)
    mutants = create_mutants(population, uniform, scale)
    mutant_scores = compute_scores(mutants)
    is_better = mutant_scores < scores
    return mutants.where(is_better[..., None], population), mutant_scores.where(is_better, scores)
