"""Stuck pixels at random positions: a baseline that uses no information about the model."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from sparsegan.attacks.base import Attack
from sparsegan.engine import Flag, Problem

_SIZES = {int(factor * 10**power) for power in range(9) for factor in (1, 1.5, 2, 3, 5, 7)}


@dataclass(kw_only=True)
class RandomPixels(Attack):
    """Adds stuck pixels at random positions until the model is fooled.

    Each value of a stuck pixel is at its lower or upper bound. The model is evaluated at 1, 2, 3,
    5, 7, 10, 15, 20, 30... pixels, and at the sizes in `at`.

    Args:
        tries: Number of independent draws, of which the best is kept. 1 models a faulty sensor.
        budget: Maximum number of passes per image.
    """

    tries: int = 1
    budget: int = 1000

    white_box = False
    termination_reason = Flag.DRAWS_EXHAUSTED

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("tries", 1)

    def search(self, problem: Problem) -> None:
        threat_model, units, clean = problem.threat_model, problem.threat_model.units, problem.clean
        all_indices = torch.arange(len(clean), device=clean.device)
        mutable_mask = units.sum_values(threat_model.high - threat_model.low) > 0
        sizes = sorted({min(size, units.total) for size in (*_SIZES, *(self.at or ()))})
        for _ in range(self.tries):
            if not problem.active(1, within=1).any():
                break
            # A random order of the mutable units, and a random bound for each value.
            keys = problem.random.draw_uniform(all_indices, units.total).where(mutable_mask, 2)
            ranks = units.broadcast_to_values(keys.argsort(stable=True).argsort())
            is_high = problem.random.draw_uniform(all_indices, *clean.shape[1:]) > 0.5
            corners = threat_model.high.where(is_high, threat_model.low)
            for previous_size, size in pairwise([0, *sizes]):
                active_mask = problem.active(1, within=size) & (mutable_mask.sum(1) > previous_size)
                if not len(indices := active_mask.nonzero()[:, 0]):
                    break
                images = corners[indices].where(ranks[indices] < size, clean[indices])
                problem.evaluate(indices, images)
