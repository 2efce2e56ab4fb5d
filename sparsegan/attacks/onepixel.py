"""The one-pixel attack: Su, Vargas and Sakurai, IEEE Trans. Evolutionary Computation, 2019."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.base import Attack
from sparsegan.attacks.common.evolution import next_generation
from sparsegan.attacks.common.probing import sample_mutable_positions, score_candidates
from sparsegan.attacks.sizes import make_single_size_range
from sparsegan.engine import Problem
from sparsegan.engine.runtime.model_runner import CANDIDATE_BLOCK_SIZE


@dataclass(kw_only=True)
class OnePixel(Attack):
    """Optimizes pixel positions and colors by differential evolution, without gradients.

    Args:
        pixels: Number of perturbed pixels.
        budget: Maximum number of passes per image.
        population: Population size per image.
        scale: The mutation factor F.
    """

    pixels: int = 1
    budget: int = 4400
    population: int = 400
    scale: float = 0.5

    white_box = False
    candidates_per_step = CANDIDATE_BLOCK_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_range("population", 4)

    def get_tested_sizes(self) -> range:
        return make_single_size_range(self.pixels, self.unit == "pixels")

    def search(self, problem: Problem) -> None:
        indices = problem.get_active_indices()
        channels, height, width = problem.image_shape

        def score_population(population: Tensor) -> Tensor:
            genes = population.unflatten(-1, (self.pixels, 2 + channels))  # row, column, color
            rows = (genes[..., 0] * height).long().clamp(max=height - 1)
            columns = (genes[..., 1] * width).long().clamp(max=width - 1)
            return score_candidates(problem, indices, rows * width + columns, genes[..., 2:])

        # The initial positions are a stratified sample of the mutable pixels.
        genes = problem.random.draw_uniform(indices, self.population, self.pixels, 2 + channels)
        strata = torch.arange(self.population, device=indices.device)[:, None]
        quantiles = ((strata + genes[..., 0]) / self.population).gather(1, genes[..., 1].argsort(1))
        positions = sample_mutable_positions(problem, indices, quantiles)
        genes[..., 0] = (positions // width + 0.5) / height
        genes[..., 1] = (positions % width + 0.5) / width
        population = genes.flatten(-2)
        scores = score_population(population)
        while problem.active().any():
            population, scores = next_generation(
                problem, indices, population, scores, score_population, self.scale
            )
