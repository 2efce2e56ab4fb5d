"""Propose perturbations for one image from nothing but the success of earlier ones.

Group removal follows the pointwise attack (Schott et al., ICLR 2019). Exchanges of equal size then
move the set along the decision boundary, until one new unit can replace two.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.engine.problem.units import Units


class Candidate(NamedTuple):
    """A sparse perturbation: `delta`, of shape (size, values per unit), at the units `indices`."""

    indices: np.ndarray
    delta: np.ndarray


class CornerPrior:
    """A distribution over units and corner colors, which favors the center and distant colors.

    Args:
        lower: The lowest perturbation, shape (values per unit, units).
        upper: The highest perturbation.
        weights: The preference for each unit, and 0 if it is immutable.
    """

    def __init__(
        self,
        lower: np.ndarray,
        upper: np.ndarray,
        weights: np.ndarray,
        units: Units,
        achromatic: bool,
    ) -> None:
        settings = SETTINGS.labels
        self.lower, self.upper, self.grid_shape = lower, upper, units.grid_shape
        is_rgb = units.channels == 3 and units.name != "values" and not achromatic
        corners = np.array(list(product((False, True), repeat=3 if is_rgb else 1)))
        self.colors = corners.repeat(len(lower) // corners.shape[1], 1)  # true: the upper bound
        self.has_textures = units.unit_shape != (1, 1) and not achromatic
        distances = np.sqrt(self.colors @ upper.astype(float) ** 2 + ~self.colors @ lower**2)
        rows, columns = ((np.arange(n) + 0.5) / n - 0.5 for n in units.grid_shape)
        centrality = np.exp(-(rows[:, None] ** 2 + columns**2) / (2 * settings.center_sigma**2))
        self.weights = distances**settings.distance_exponent * weights
        self.weights *= np.resize(centrality, units.total)
        self.color_cdf, self.unit_cdfs = self.weights.sum(1).cumsum(), self.weights.cumsum(1)

    def create_candidate(self, indices: np.ndarray, is_upper: np.ndarray) -> Candidate:
        return Candidate(indices, np.where(is_upper, self.upper.T[indices], self.lower.T[indices]))

    def find_color(self, delta: np.ndarray, index: int) -> int:
        """Return the color that is nearest to the perturbation `delta` of the unit `index`."""
        corners = np.where(self.colors, self.upper[:, index], self.lower[:, index])
        return int(np.abs(corners - delta).sum(1).argmin())

    def sample_set(self, rng: np.random.Generator, size: int) -> Candidate:
        """Return up to `size` distinct units, which have one color in half of the draws."""
        weights = self.weights
        if rng.random() < 0.5:
            area = self.grid_shape[0] * self.grid_shape[1]  # with `values`, a plane is a channel
            colors = [_sample(rng, self.color_cdf) for _ in range(weights.shape[1] // area)]
            weights = weights * (np.arange(len(weights))[:, None] == np.repeat(colors, area))
        keys = weights / rng.exponential(size=weights.shape)
        unit_keys = keys.max(0)
        indices = np.argsort(-unit_keys)[: min(size, np.count_nonzero(unit_keys))]
        is_upper = self.colors[keys[:, indices].argmax(0)]
        if self.has_textures and rng.random() < 0.5:
            is_upper = rng.random(is_upper.shape) < 0.5
        return self.create_candidate(indices, is_upper)

    def sample_unit(self, rng: np.random.Generator, index: int, delta: np.ndarray) -> Candidate:
        """Return one unit, which is often near the unit `index`, or has the color of `delta`."""
        settings, (height, width) = SETTINGS.labels, self.grid_shape
        keeps_color = rng.random() < settings.copy_probability
        color = self.find_color(delta, index) if keeps_color else _sample(rng, self.color_cdf)
        if rng.random() < settings.local_probability:
            plane, row, column = index // (height * width), index // width % height, index % width
            radius = int(rng.integers(1, settings.max_radius + 1))
            rows = np.arange(max(row - radius, 0), min(row + radius + 1, height))
            columns = np.arange(max(column - radius, 0), min(column + radius + 1, width))
            window = ((plane * height + rows[:, None]) * width + columns).ravel()
            colors = [color] if keeps_color else list(range(len(self.colors)))
            draw = _sample(rng, self.weights[np.ix_(colors, window)].cumsum())
            color, new_index = colors[draw // len(window)], int(window[draw % len(window)])
        else:
            new_index = _sample(rng, self.unit_cdfs[color])
        is_upper = self.colors[color]
        if self.has_textures and rng.random() < 0.5:
            is_upper = (delta > 0) ^ (rng.random(len(delta)) < rng.random() / 2)
        return self.create_candidate(np.array([new_index]), is_upper[None])


def _sample(rng: np.random.Generator, cdf: np.ndarray) -> int:
    return min(int(cdf.searchsorted(rng.random() * cdf[-1], "right")), len(cdf) - 1)


class LabelProposer:
    """Alternate `propose_candidate` and `record_outcome`.

    Attributes:
        current: The latest success, which is also the smallest. None before the first.
    """

    def __init__(self, prior: CornerPrior, seed: int) -> None:
        self.current: Candidate | None = None
        self._prior, self._rng = prior, np.random.default_rng(seed)
        self._random_size = float(SETTINGS.labels.initial_size)
        self._drop_fraction = SETTINGS.labels.max_drop_fraction
        self._blame = np.zeros(0)  # of each current unit: the failures that its removal caused
        self._dropped = np.zeros(0, int)  # indices into `current`, of the pending candidate
        self._step_count = 0  # since the first success
        self._proposed: set[int] = set()

    def set_current(self, candidate: Candidate) -> None:
        """Continue from a success that shares no units with the current one."""
        self.current, self._blame = candidate, np.zeros(len(candidate.indices))
        self._drop_fraction = SETTINGS.labels.max_drop_fraction

    def propose_candidate(self) -> Candidate:
        """Return a candidate that is new, unless repeated draws find none."""
        for _ in range(SETTINGS.labels.max_draws):
            candidate = self._draw_candidate()
            order = candidate.indices.argsort()
            key = hash(candidate.indices[order].tobytes() + candidate.delta[order].tobytes())
            if key not in self._proposed:
                break
        self._proposed.add(key)
        return candidate

    def _draw_candidate(self) -> Candidate:
        settings, rng, current = SETTINGS.labels, self._rng, self.current
        self._dropped = np.zeros(0, int)
        if current is None:
            return self._prior.sample_set(rng, int(self._random_size))
        size = len(current.indices)
        if size == 1 or self._step_count < settings.restart_steps:
            return self._prior.sample_set(rng, max(int(settings.restart_ratio * size), 1))
        group_size = int(self._drop_fraction * size)
        if is_removal := group_size > 1 or self._blame.min() < settings.min_blame:
            drop_count = max(group_size, 1)
        else:
            drop_count = 1 + (rng.random() < settings.shrink_probability)
        keys = rng.exponential(size=size) * (self._blame + 0.1) ** settings.blame_exponent
        self._dropped = keys.argsort()[:drop_count]
        indices, delta = (np.delete(x, self._dropped, 0) for x in current)
        if not is_removal:
            reference = _sample(rng, (self._blame + 0.1).cumsum())
            unit = self._prior.sample_unit(
                rng, current.indices[reference], current.delta[reference]
            )
            if unit.indices[0] not in indices and unit.delta.any():
                return Candidate(np.r_[indices, unit.indices], np.r_[delta, unit.delta])
        return Candidate(indices, delta) if len(indices) else self._prior.sample_set(rng, 1)

    def record_outcome(self, candidate: Candidate, is_success: bool) -> None:
        """Update the state from the latest proposal."""
        settings, drop_count = SETTINGS.labels, len(self._dropped)
        self._step_count += self.current is not None
        if not drop_count:
            if is_success:
                self.set_current(candidate)
            unit_count = self._prior.weights.shape[1]
            is_full = self._random_size >= unit_count
            self._random_size *= settings.size_growth if not is_full else 1 / 8
            self._random_size = max(self._random_size, 1)
        elif is_success:
            kept_blame = np.delete(self._blame, self._dropped) * settings.blame_decay
            added_count = len(candidate.indices) - len(kept_blame)
            self._blame = np.r_[kept_blame, [settings.new_blame * drop_count**2] * added_count]
            self.current = candidate
            if not added_count:
                self._drop_fraction = min(self._drop_fraction * 1.4, settings.max_drop_fraction)
        else:
            self._blame[self._dropped] += 1 / drop_count**2
            self._drop_fraction *= settings.drop_fraction_decay
