"""Sparse attacks and dense baselines, with one interface."""

from sparsegan.attacks.atoa import ATOA
from sparsegan.attacks.audit import Audit
from sparsegan.attacks.base import Attack
from sparsegan.attacks.dense import FGSM, IFGSM, CarliniWagner, DeepFool
from sparsegan.attacks.external import External
from sparsegan.attacks.greedyfool import GreedyFool
from sparsegan.attacks.greedyswap import GreedySwap
from sparsegan.attacks.jsma import JSMA
from sparsegan.attacks.onepixel import OnePixel
from sparsegan.attacks.onepixelscan import OnePixelScan
from sparsegan.attacks.pgd0 import PGD0, SigmaPGD0
from sparsegan.attacks.randompixels import RandomPixels
from sparsegan.attacks.sigmazero import SigmaZero
from sparsegan.attacks.sparsefool import SparseFool
from sparsegan.attacks.sparsepgd import SparsePGD
from sparsegan.attacks.sparsers import SparseRS
from sparsegan.engine import Problem, Result

__all__ = [
    "ATOA",
    "FGSM",
    "IFGSM",
    "JSMA",
    "PGD0",
    "Attack",
    "Audit",
    "CarliniWagner",
    "DeepFool",
    "External",
    "GreedyFool",
    "GreedySwap",
    "OnePixel",
    "OnePixelScan",
    "Problem",
    "RandomPixels",
    "Result",
    "SigmaPGD0",
    "SigmaZero",
    "SparseFool",
    "SparsePGD",
    "SparseRS",
]
