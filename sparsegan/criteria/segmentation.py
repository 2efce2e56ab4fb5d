"""The criterion for semantic segmentation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.config import Task
from sparsegan.criteria.base import Criterion
from sparsegan.criteria.classification import compute_class_margin
from sparsegan.criteria.tensors import PADDING, convert_to_indices, create_index_mask, select_tensor
from sparsegan.utils.errors import ConfigError, DataError

_VOID_LABEL = 255
_LOSS_WIDTH = 2.0  # in logits
_ANNEAL_SCALE = 0.3


@dataclass(kw_only=True)
class SegmentationError(Criterion):
    """A fraction of the pixels has the wrong class. The margin is that quantile, in logits.

    The annotations are label maps (N, H, W), or a dict of `labels`, a mask `region`, or both.
    Logits of another resolution are resized bilinearly to theirs.

    Args:
        fraction: Of the evaluated pixels, that must be wrong.
        classes: Evaluate only the pixels of these classes. If None, all classes.
        ignore_index: The label of pixels that are not evaluated, as those of label 255.
    """

    fraction: float = 0.5
    classes: tuple[int, ...] | None = None
    ignore_index: int = 255

    task = Task.SEGMENTATION
    is_collective = True

    def __post_init__(self) -> None:
        self.classes = convert_to_indices(self.classes, "classes")
        if not 0 < self.fraction <= 1:
            raise ConfigError(f"fraction must be in (0, 1], got {self.fraction}.")

    def select_outputs(self, output: Any) -> Tensor:
        """Return the logits. A single channel is the foreground's logit or probability."""
        scores = select_tensor(output, ("logits", "out", "output"), [4], "(N, classes, H, W)")
        if scores.shape[1] > 1:
            return scores
        is_probability = ((scores >= 0) & (scores <= 1)).all((1, 2, 3), keepdim=True)
        return F.pad(scores.logit(1e-7).where(is_probability, scores), (0, 0, 0, 0, 1, 0))

    def build_reference(self, clean_outputs: Tensor, annotations: Any = None) -> Tensor:
        """Return label maps (N, H, W), with -1 at the pixels that are not evaluated."""
        maps = annotations if isinstance(annotations, Mapping) else {"labels": annotations}
        maps = {name: x for name, x in maps.items() if x is not None}
        shapes = {name: tuple(x.shape) for name, x in maps.items()}
        shape = next(iter(shapes.values()), clean_outputs[:, 0].shape)
        if maps.keys() - {"labels", "region"} or len(shape) != 3 or len({*shapes.values()}) > 1:
            raise DataError(f"Expected labels or a region of shape (N, H, W), got {shapes}.")
        if "labels" in maps:
            labels = maps["labels"].long()
        else:
            labels = _resize_logits(clean_outputs, shape[1:]).argmax(1)
        is_evaluated = (labels != self.ignore_index) & (maps.get("region", 1) != 0)
        if "labels" in maps:
            is_evaluated &= labels != _VOID_LABEL
        labels, class_count = labels * is_evaluated, clean_outputs.shape[1]
        low, high = torch.stack(labels.aminmax()).tolist()
        if low < 0 or high >= class_count:
            raise DataError(
                f"The label maps have values in [{low}, {high}], but the model has {class_count} "
                f"classes, and ignore_index is {self.ignore_index}."
            )
        class_mask = create_index_mask(self.classes, "classes", clean_outputs[:, :, 0, 0])
        return labels.where(is_evaluated & class_mask[0, labels], PADDING).int()

    def _compute_pixel_margins(self, outputs: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margins (N, pixels), infinite where not evaluated, and their quantile (N,)."""
        logits = _resize_logits(outputs, reference.shape[1:]).flatten(2)
        labels = reference.flatten(1).long()
        margins = compute_class_margin(logits, labels.clamp(min=0)).where(labels >= 0, torch.inf)
        counts = (labels >= 0).sum(1, keepdim=True)
        ranks = (counts * round(self.fraction * 10**9) - 1) // 10**9  # ceil(fraction * count) - 1
        quantile = margins.sort(1).values.gather(1, ranks.clamp(min=0))
        return margins, quantile.where(counts > 0, -1)[:, 0]

    def compute_margin(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return self._compute_pixel_margins(outputs, reference)[1]

    def _compute_smooth_quantile(self, outputs: Tensor, reference: Tensor, width: float) -> Tensor:
        """Return the quantile, with the mean gradient of the margins within about `width` of it."""
        margins, quantile = self._compute_pixel_margins(outputs, reference)
        distances = (margins - quantile[:, None]).detach().abs()
        weights = (-distances / width).softmax(1).nan_to_num(0)
        mean = (weights * margins.where(margins.isfinite(), 0)).sum(1)
        return quantile.detach() + (mean - mean.detach())

    def compute_loss(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return self._compute_smooth_quantile(outputs, reference, _LOSS_WIDTH)

    def compute_tempered_loss(
        self, outputs: Tensor, reference: Tensor, temperature: float, bias: Tensor | float = 0
    ) -> Tensor:
        width = _LOSS_WIDTH + _ANNEAL_SCALE * temperature
        return self._compute_smooth_quantile(outputs, reference, width) / temperature


def _resize_logits(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return logits if logits.shape[2:] == size else F.interpolate(logits, size, mode="bilinear")
