"""The criterion for embedding models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparsegan.config import Task
from sparsegan.criteria.base import Criterion, Outputs
from sparsegan.criteria.tensors import select_tensor
from sparsegan.utils.errors import ConfigError, DataError

DEFAULT_MAX_COSINE = 0.5
_REFERENCE_OFFSET = 0.02  # in radians


@dataclass(kw_only=True)
class EmbeddingDistance(Criterion):
    """The cosine with a reference embedding falls below a threshold, or rises above one.

    The annotations are paired uint8 images (N, C, H, W), or their embeddings (N, D). Without
    them, the reference is the clean embedding. The margin is a difference of cosines.

    Args:
        max_cosine: A cosine below this is a success. By default 0.5, unless min_cosine is set.
        min_cosine: A cosine above this, with the paired target image, is a success.
    """

    max_cosine: float | None = None
    min_cosine: float | None = None

    task = Task.EMBEDDING

    def __post_init__(self) -> None:
        if self.max_cosine is not None and self.min_cosine is not None:
            raise ConfigError("Set either max_cosine or min_cosine, not both.")
        for name in ("max_cosine", "min_cosine"):
            if (value := getattr(self, name)) is not None and not -1 < value < 1:
                raise ConfigError(f"{name} must be in (-1, 1), got {value}.")

    def select_outputs(self, output: Any) -> Tensor:
        names = "image_embeds", "pooler_output", "embedding", "embeddings"
        return select_tensor(output, names, [2], "(N, D)")

    def convert_annotations(
        self, annotations: Any, images: Tensor, run_model: Callable[[Tensor], Outputs]
    ) -> Tensor | None:
        pairs = super().convert_annotations(annotations, images, run_model)
        if not (isinstance(pairs, Tensor) and pairs.ndim == 4):
            return pairs
        if pairs.shape != images.shape or pairs.dtype != torch.uint8:
            raise DataError(
                f"Paired images must be uint8 of shape {tuple(images.shape)}, got {pairs.dtype} "
                f"of {tuple(pairs.shape)}."
            )
        return run_model(pairs)

    def build_reference(self, clean_outputs: Tensor, annotations: Any = None) -> Tensor:
        if annotations is None and self.min_cosine is not None:
            raise DataError("min_cosine needs annotations: a paired target for each image.")
        reference = super().build_reference(clean_outputs, annotations)
        if (shape := getattr(reference, "shape", None)) != clean_outputs.shape:
            raise DataError(
                f"Expected paired embeddings of {tuple(clean_outputs.shape)}, got {shape}."
            )
        return F.normalize(reference.float())

    def compute_margin(self, outputs: Tensor, reference: Tensor) -> Tensor:
        cosine = (F.normalize(outputs) * reference).sum(1)
        if self.min_cosine is not None:
            return self.min_cosine - cosine
        return cosine - (DEFAULT_MAX_COSINE if self.max_cosine is None else self.max_cosine)

    def compute_loss(self, outputs: Tensor, reference: Tensor) -> Tensor:
        """Return the signed distance on the unit sphere, from a slightly displaced reference.

        The cosine has a zero gradient at the reference, and the distance has none there.
        """
        direction = torch.arange(1, outputs.shape[1] + 1, device=outputs.device).square().sin()
        displaced = F.normalize(reference + _REFERENCE_OFFSET * F.normalize(direction, dim=0))
        distance = (F.normalize(outputs) - displaced).norm(dim=1)
        return -distance if self.min_cosine is None else distance

    def estimate_margin_error(self, summary_error: Tensor, summary: Tensor) -> Tensor:
        return summary_error / summary.norm(dim=1).clamp(min=1e-12)
