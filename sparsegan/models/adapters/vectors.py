"""Adapters for models that return one vector per image."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from sparsegan.config import Task
from sparsegan.models.adapters.base import TaskAdapter, invert_sigmoid
from sparsegan.models.outputs import is_score_candidate


class VectorAdapter(TaskAdapter):
    """Returns `(N, D)` from an output of `(N,)`, `(N, D)` or `(N, D, 1, 1)`."""

    output_names: ClassVar[Sequence[str]] = ("logits", "out", "output")  # in order of preference
    description: ClassVar[str]

    def forward(self, images: Tensor) -> Tensor:
        output = self.call_network(images)
        if isinstance(output, Tensor) and len(images) == 1 and output.ndim <= 1:
            output = output.reshape(1, -1)  # squeeze() removed the batch dimension

        def is_candidate(tensor: Tensor) -> bool:
            return tensor.shape[:1] == images.shape[:1] and is_score_candidate(tensor)

        vectors = self.select_output(output, is_candidate, self.output_names, self.description)
        return vectors.reshape(len(images), -1)


class Embedder(VectorAdapter):
    """Returns embeddings `(N, D)`."""

    task = Task.EMBEDDING
    output_names = ("image_embeds", "embedding", "embeddings", "pooler_output", "features")
    description = "embeddings of N x D"


class Regressor(VectorAdapter):
    """Returns predictions `(N, D)`."""

    task = Task.REGRESSION
    description = "predictions of N x D"


class Tagger(VectorAdapter):
    """Returns logits `(N, tags)`, also from a network that ends in a sigmoid."""

    task = Task.MULTI_LABEL
    description = "scores of N x tags"

    def forward(self, images: Tensor) -> Tensor:
        scores = super().forward(images)
        return invert_sigmoid(scores) if self.are_probabilities(scores, images) else scores
