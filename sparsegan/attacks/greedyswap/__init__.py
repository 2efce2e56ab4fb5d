"""GreedySwap: grow a set of pixels until it fools the model, then search for smaller sets."""

from sparsegan.attacks.greedyswap.attack import GreedySwap

__all__ = ["GreedySwap"]
