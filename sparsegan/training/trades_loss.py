"""The TRADES loss with class balancing. No function here synchronises with the host."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_MIN_LOG_PROBABILITY = -1e4  # a masked class has -inf, which would make the KL divergence NaN
_OFFSET_RATE = 0.15  # logits per step, per unit of a class's recall above its target
_MAX_OFFSET_PER_IMAGE, _MAX_OFFSET = 0.05, 4.0


@dataclass(eq=False)
class TradesLoss:
    """Computes the cross-entropy (`clean`) and KL(clean || adversarial) (`robust`).

    With `reference_recalls`, `(classes,)` and NaN where unknown, the cross-entropy uses logit
    offsets that equalise the classes' drops in recall. A class with a larger drop gets a lower
    offset, which the model compensates by increasing its logit. Class weights alone would instead
    move recall from the frequent classes to the rare ones.
    """

    balance_classes: bool
    class_counts: Tensor | None = None
    logit_offsets: Tensor | None = None

    def __call__(
        self,
        clean_logits: Tensor,
        adversarial_logits: Tensor,
        labels: Tensor,
        reference_recalls: Tensor | None,
        average_over_ranks: Callable[[Tensor], Tensor],
    ) -> dict[str, Tensor]:
        clean = adjusted = clean_logits.log_softmax(1).clamp(min=_MIN_LOG_PROBABILITY)
        adversarial = adversarial_logits.log_softmax(1).clamp(min=_MIN_LOG_PROBABILITY)
        if reference_recalls is not None:
            errors = (clean.argmax(1) == labels).float() - reference_recalls[labels]
            offsets = self._update_offsets(errors, labels, clean.shape[1], average_over_ranks)
            adjusted = (clean + offsets).log_softmax(1)
        losses = {
            "clean": F.nll_loss(adjusted, labels, reduction="none"),
            "robust": F.kl_div(adversarial, clean, reduction="none", log_target=True).sum(1),
        }
        weights = self._update_class_weights(labels, clean.shape[1]) if self.balance_classes else 1
        return {name: (loss * weights).mean() for name, loss in losses.items()}

    def _update_class_weights(self, labels: Tensor, class_count: int) -> Tensor:
        """Count `labels`, and return weights `(N,)` that give all observed classes equal totals."""
        counts = labels.new_zeros(class_count) if self.class_counts is None else self.class_counts
        counts = counts.to(labels.device).index_add(0, labels, torch.ones_like(labels))
        self.class_counts = counts
        return counts.sum() / (counts.count_nonzero() * counts[labels])

    def _update_offsets(
        self,
        recall_errors: Tensor,
        labels: Tensor,
        class_count: int,
        average_over_ranks: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Add each class's centred `recall_errors`, `(N,)`, to its offset. Return the offsets."""
        recall_errors = (recall_errors - recall_errors.nanmean()).nan_to_num(0)
        # A sum over a mask, since index_add on floats is not deterministic on CUDA.
        is_class = labels[:, None] == torch.arange(class_count, device=labels.device)
        update = average_over_ranks((recall_errors[:, None] * is_class).sum(0))
        rate = min(_OFFSET_RATE * class_count / len(labels), _MAX_OFFSET_PER_IMAGE)
        offsets = torch.zeros_like(update) if self.logit_offsets is None else self.logit_offsets
        offsets = offsets.to(labels.device).add(update, alpha=rate)
        self.logit_offsets = offsets.clamp_(-_MAX_OFFSET, _MAX_OFFSET)
        return self.logit_offsets
