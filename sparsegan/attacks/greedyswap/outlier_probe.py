"""Detect a model that suppresses isolated large perturbations, as sparse hardening teaches it to.

The gradient of such a model describes small perturbations, and predicts large ones badly.
"""

from torch import Tensor

from sparsegan.attacks.greedyswap.settings import SETTINGS
from sparsegan.attacks.greedyswap.state import SearchSpace


def is_suppressing_outliers(space: SearchSpace) -> Tensor:
    """Return where sparse noise moves the logits much less than dense noise of equal energy.

    It takes 2 * `sample_count` forward passes. A linear model has a ratio of 1.
    """
    settings, (_, values_per_unit, unit_count) = SETTINGS.outlier_probe, space.lower_delta.shape
    clean_logits = space.problem.criterion.clean_logits[space.indices]
    ranks = space.draw_uniform(1, unit_count)
    corners = space.upper_delta.where(
        space.draw_uniform(values_per_unit, unit_count) > 0.5, space.lower_delta
    )

    def measure_response(amplitude: float) -> Tensor:
        """Return the squared logit change per squared perturbation, for `amplitude`."""
        fraction = max(settings.sparse_fraction, 1 / unit_count) / amplitude**2
        response, energy = 0 * space.margin, 0 * space.margin
        for sample in range(settings.sample_count):
            is_selected = (ranks + sample / settings.sample_count) % 1 < fraction
            delta = (amplitude * corners).round_().mul_(is_selected)
            logits = space.evaluate_delta(delta, gradient=False, record=False).logits
            change = (logits - clean_logits).nan_to_num(0, 0, 0)
            response += change.var(1) if change.shape[1] > 1 else change[:, 0].square()
            energy += delta.square().sum((1, 2))
        return response / energy

    sparse_response, dense_response = (
        measure_response(1),
        measure_response(settings.dense_amplitude),
    )
    # A model that returns only a label has no response to follow.
    return (sparse_response > 0) & (sparse_response < settings.max_ratio**2 * dense_response)
