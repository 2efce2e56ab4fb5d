"""Per-image forward and backward pass counts, and the smallest adversarial example found."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

SIZE_NOT_FOUND = 2**40  # the size of an image that has no adversarial example yet
UNLIMITED_BUDGET = 2**40


class SearchHistory:
    """Counts passes, and keeps the smallest success of each image.

    Attributes:
        forwards: Shape (N,).
        backwards: Shape (N,).
        images: The best examples, shape (N, C, pixels); the clean image where there is none.
        sizes: Their sizes in the attack's unit, shape (N,).
    """

    def __init__(self, clean: Tensor) -> None:
        self.forwards = clean.new_zeros(len(clean), dtype=torch.long)
        self.backwards = torch.zeros_like(self.forwards)
        self.images, self.sizes = clean.clone(), torch.full_like(self.forwards, SIZE_NOT_FOUND)
        # For each `update_best`: the indices, the sizes, the pass counts, and which improved.
        self._updates: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def count_passes(self) -> Tensor:
        return self.forwards + self.backwards

    def add_passes(self, indices: Tensor, *, backward: bool = False) -> None:
        """Count one pass for each entry of `indices`. A forward pass calls the progress hook."""
        if not backward and (hook := _PROGRESS_HOOK.get()):
            hook(self)
        counts = self.backwards if backward else self.forwards
        counts.index_add_(0, indices, torch.ones_like(indices))

    def update_best(self, indices: Tensor, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Keep each image's smallest candidate if it improves on the best. The first wins a tie.

        Returns:
            For each entry of `indices`: the position of its image's smallest candidate, and
            whether that candidate is an improvement.
        """
        image_keys = indices * (2 * SIZE_NOT_FOUND)
        sorted_keys, order = (image_keys + sizes).sort(stable=True)
        argmin = order[torch.searchsorted(sorted_keys, image_keys)]
        new_sizes, old_sizes = sizes[argmin], self.sizes[indices]
        is_better = new_sizes < old_sizes
        self.images[indices] = images[argmin].where(is_better[:, None, None], self.images[indices])
        self.sizes[indices] = new_sizes.where(is_better, old_sizes)
        self._updates.append((indices, new_sizes, self.count_passes()[indices], is_better))
        return argmin, is_better

    def list_improvements(self, final_sizes: Tensor) -> list[list[tuple[int, int]]]:
        """Return, for each image, the pass count and the size at each improvement.

        A size below the image's entry in `final_sizes` failed verification, and is omitted.
        """
        passes_by_size: list[dict[int, int]] = [{} for _ in range(len(final_sizes))]
        if self._updates:
            indices, sizes, passes, is_better = map(torch.cat, zip(*self._updates, strict=True))
            is_verified = is_better & (sizes >= final_sizes[indices])
            updates = torch.stack([indices, sizes, passes], 1)[is_verified]
            for index, size, count in updates.tolist():
                passes_by_size[index].setdefault(size, count)
        return [[(count, size) for size, count in image.items()] for image in passes_by_size]


ProgressHook = Callable[[SearchHistory], None]
_PROGRESS_HOOK: ContextVar[ProgressHook | None] = ContextVar("progress_hook", default=None)


@contextmanager
def register_progress_hook(hook: ProgressHook) -> Iterator[None]:
    """Call `hook` with the batch's history before each model call. It may raise to stop."""
    token = _PROGRESS_HOOK.set(hook)
    try:
        yield
    finally:
        _PROGRESS_HOOK.reset(token)
