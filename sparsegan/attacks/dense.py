"""Dense baseline attacks, from Foolbox."""

from dataclasses import dataclass
from typing import Any

from sparsegan.attacks.external import Foolbox


@dataclass(kw_only=True)
class FGSM(Foolbox):
    """One step along the gradient's sign (Goodfellow, Shlens and Szegedy, ICLR 2015).

    Args:
        eps: The step size, in 8-bit steps.
    """

    eps: int = 4

    can_target = False

    def create_attack(self, attacks: Any) -> tuple[Any, float | None]:
        return attacks.FGSM(), self.eps / 255


@dataclass(kw_only=True)
class IFGSM(Foolbox):
    """Iterated FGSM (Kurakin, Goodfellow and Bengio, 2016).

    Args:
        eps: Maximum perturbation of a value, in 8-bit steps.
        steps: Number of steps, each of size eps / 5.
    """

    eps: int = 4
    steps: int = 10

    def create_attack(self, attacks: Any) -> tuple[Any, float | None]:
        return attacks.LinfBasicIterativeAttack(steps=self.steps), self.eps / 255


@dataclass(kw_only=True)
class CarliniWagner(Foolbox):
    """The L2 attack of Carlini and Wagner (IEEE S&P 2017).

    Args:
        searches: Number of binary search steps for the loss weight c.
        steps: Number of Adam steps for each weight.
    """

    searches: int = 4
    steps: int = 100

    def create_attack(self, attacks: Any) -> tuple[Any, float | None]:
        settings = {"initial_const": 0.1, "confidence": self.kappa}
        return attacks.L2CarliniWagnerAttack(self.searches, self.steps, **settings), None


@dataclass(kw_only=True)
class DeepFool(Foolbox):
    """DeepFool in L2 (Moosavi-Dezfooli, Fawzi and Frossard, CVPR 2016).

    Args:
        steps: Maximum number of steps.
    """

    steps: int = 50

    can_target = False

    def create_attack(self, attacks: Any) -> tuple[Any, float | None]:
        return attacks.L2DeepFoolAttack(steps=self.steps), None
