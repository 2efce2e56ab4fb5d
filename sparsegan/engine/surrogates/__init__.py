"""Surrogate gradients, which predict the effect of a large perturbation better than the true one.

The forward pass is always the model's own.
"""

from sparsegan.engine.surrogates.candidates import TRUE_GRADIENT, Surrogate, propose_surrogates
from sparsegan.engine.surrogates.smoothed_gradients import compute_smoothing_strength

__all__ = ["TRUE_GRADIENT", "Surrogate", "compute_smoothing_strength", "propose_surrogates"]
