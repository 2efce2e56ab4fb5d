"""Find a first success of any size without gradients, where scattered units have no effect."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import BatchedState, SearchSpace, run_steps


@dataclass
class _RectangleSearchState(BatchedState):
    space: SearchSpace
    delta: Tensor
    margin: Tensor


def search_rectangles(space: SearchSpace, step_count: int) -> None:
    """Fill random rectangles with uniform colors, and keep those that do not raise the margin.

    Related: the square attack of Andriushchenko et al., ECCV 2020.
    """
    units = space.problem.threat_model.units

    def run_step(state: _RectangleSearchState, _: int) -> None:
        space = state.space
        uniform, axis_masks = space.draw_uniform(4 + units.channels), []
        for axis, side in enumerate((units.height, units.width)):
            coordinates = torch.linspace(0, 1, side, device=uniform.device)
            radius = SETTINGS.query.max_rectangle_radius * uniform[:, 2 + axis, None] + 0.5 / side
            axis_masks.append((coordinates - uniform[:, axis, None]).abs() <= radius)
        mask = (axis_masks[0][:, :, None] & axis_masks[1][:, None]).flatten(1)[:, None]
        mask = units.group_values(mask.expand_as(space.clean).float()) > 0
        colors = (510 * uniform[:, 4:, None] - 127.5).round()  # half are clamped to a bound
        delta = space.clamp_delta(units.group_values(colors - space.clean)).where(mask, state.delta)
        outcome = space.evaluate_delta(delta, gradient=False)
        accepted = outcome.margin <= state.margin
        state.delta = delta.where(accepted[:, None, None], state.delta)
        state.margin = outcome.margin.where(accepted, state.margin)

    def get_active_mask(state: _RectangleSearchState) -> Tensor:
        return state.space.get_active_mask(1) & ~state.space.is_fooled

    state = _RectangleSearchState(space, torch.zeros_like(space.lower_delta), space.margin.clone())
    run_steps(run_step, state, get_active_mask, step_count)


def initialize_from_batch_image(space: SearchSpace) -> None:
    """Evaluate, for each image, the batch's clean image with the lowest margin, within bounds.

    Where the engine has kept only a summary of the outputs, it is the next image of the batch.
    """
    problem, criterion = space.problem, space.problem.criterion

    def find_source(index: Tensor) -> Tensor:
        if not criterion.are_logits_complete:
            return (index + 1) % len(problem.clean)
        margins = criterion.compute_margins(
            criterion.clean_logits, index.expand(len(problem.clean))
        )
        return margins.nan_to_num(torch.inf).argmin()

    sources = [find_source(index) for index in space.indices]
    delta = problem.threat_model.units.group_values(
        problem.clean[torch.stack(sources)] - space.clean
    )
    space.evaluate_delta(space.clamp_delta(delta), gradient=False)
