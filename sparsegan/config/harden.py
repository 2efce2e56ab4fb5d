"""Settings of `sparsegan harden`."""

from dataclasses import dataclass, field, fields

from sparsegan.config.attack import AttackSettings
from sparsegan.config.data import Selection
from sparsegan.config.model import ModelOptions, ModelSpec
from sparsegan.config.wandb import TrainingWandbConfig

# Passes per image. A hardened model masks gradients, so the attack needs enough passes for its
# gradient-free search: with a few dozen, robust accuracy equals clean accuracy.
CHECK_BUDGET = 500


@dataclass(kw_only=True)
class HardenSettings(ModelOptions, Selection, ModelSpec):
    """The options of `sparsegan harden` and `sparsegan.harden`.

    Args:
        pixels: The target perturbation size, in --attack.unit.
        lr: The peak learning rate, relative to each layer's weight norm.
        tradeoff: The relative weight of the robust loss.
        attack_steps: Gradient steps in the training attack.
        pixel_factor: The training attack size, divided by --pixels.
        noise_pixels: Maximum random pixels before that attack.
        max_recall_drop: Maximum drop in any class's clean recall.
        check_budget: Attack passes per held-out image.
        shift: Maximum random translation; by default inferred.
        flip: Flip images at random; by default inferred.
        held_out: Images that select the checkpoint; by default 10%, up to 200.
        test_data: Data that evaluates both models; by default the test split, else further
            held-out images.
        test_limit: Maximum test images; by default up to 200.
        at: The perturbation sizes to test, such as [1,3,5].
        classes: Maps label names to classes, as for `attack`.
        label_offset: Added to integer labels.
        check_accuracy: Abort if the clean accuracy suggests incorrect labels or preprocessing.
        out: The run directory. An interrupted run in it resumes.
        batch_size: Images per step and device; 64, or up to 1,024 on a GPU.
        workers: Loader processes per device; 0, or up to 12 on a GPU.
    """

    pixels: int = 10
    lr: float = 0.003
    tradeoff: float = 3.0
    attack_steps: int = 1
    pixel_factor: int = 3
    noise_pixels: int = 0
    max_recall_drop: float = 0.1
    check_budget: int = CHECK_BUDGET
    shift: int | None = None
    flip: bool | None = None
    held_out: int | None = None
    test_data: str | None = None
    test_limit: int | None = None
    at: list[int] | int | str | None = None
    classes: str | None = None
    label_offset: int | None = None
    check_accuracy: bool = True
    out: str | None = None
    batch_size: int | None = None
    workers: int | None = None
    wandb: TrainingWandbConfig = field(default_factory=TrainingWandbConfig)

    def build_attack_settings(self) -> AttackSettings:
        names = {entry.name for entry in fields(AttackSettings)} & vars(self).keys() - {"workers"}
        return AttackSettings(**{name: getattr(self, name) for name in names})
