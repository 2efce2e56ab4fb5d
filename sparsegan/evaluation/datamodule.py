"""The DataModule of an attack run."""

import logging
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest

from torch.utils.data import DataLoader, Dataset

from sparsegan.data import ImageSet
from sparsegan.data.masks import Masks
from sparsegan.data.workers import count_host_workers, defer_stop_signals, get_worker_options
from sparsegan.evaluation.batches import AttackBatch, DecodedBatch, load_batches
from sparsegan.evaluation.task import EvaluationTask
from sparsegan.utils.errors import UserError
from sparsegan.utils.lightning_bases import LightningDataModule

log = logging.getLogger("sparsegan")


@dataclass
class ShardDataset(Dataset[list[DecodedBatch] | UserError]):
    """Maps a shard index to its batches, independently of the rank count and of resumption."""

    images: ImageSet
    masks: Masks | None
    shard_size: int
    thread_count: int

    def load_shard(
        self, index: int, cancel_event: threading.Event | None = None
    ) -> list[DecodedBatch]:
        indices = range(len(self.images))[index * self.shard_size :][: self.shard_size]
        return load_batches(self.images, indices, self.masks, self.thread_count, cancel_event)

    def __getitem__(self, index: int) -> list[DecodedBatch] | UserError:
        try:
            return self.load_shard(index)
        except UserError as error:  # DataLoader would add the worker's traceback to the message
            return error


def _prefetch_in_thread(
    dataset: ShardDataset, shard_indices: Sequence[int]
) -> Generator[list[DecodedBatch]]:
    """Yield each shard's batches, while a background thread loads the next shard.

    A shard that fails to load is loaded again in the calling thread. That supports a Dataset which
    is bound to its thread, such as one on an SQLite connection, and raises any other error here.
    """
    cancel_event, future = threading.Event(), None
    with ThreadPoolExecutor(1, "sparsegan-loader") as executor:
        try:
            for index, next_index in zip_longest(shard_indices, shard_indices[1:]):
                if future and (error := future.exception()):
                    log.debug("Prefetching shard %d failed (%r). Loading it again.", index, error)
                    future = None
                batches = future.result() if future else dataset.load_shard(index)
                if next_index is not None:
                    future = executor.submit(dataset.load_shard, next_index, cancel_event)
                yield batches
        finally:
            cancel_event.set()


def _prefetch_in_processes(
    dataset: ShardDataset, shard_indices: Sequence[int], worker_count: int
) -> Generator[list[DecodedBatch]]:
    """Yield each shard's batches, while each of `worker_count` processes loads a later shard."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=shard_indices,
        collate_fn=_skip_collation,
        worker_init_fn=defer_stop_signals,
        prefetch_factor=1,
        **get_worker_options(worker_count),
    )
    for batches in loader:
        if isinstance(batches, UserError):
            raise batches
        yield batches


def _skip_collation[T](item: T) -> T:
    return item


@dataclass
class _BatchStream:
    """An iterable whose length is an upper bound, since the image shapes decide the batch count.

    Without a length, Lightning waits for batch `n + 1` to load before it runs batch `n`.
    """

    batches: Generator[AttackBatch]
    max_length: int

    def __iter__(self) -> Iterator[AttackBatch]:
        return self.batches

    def __len__(self) -> int:
        return self.max_length


class AttackDataModule(LightningDataModule):
    """Assigns shards of `shard_size` images to the ranks, round-robin.

    A shard yields an `AttackBatch` for each image shape in it, and one for each unreadable image.
    No shard starts after `is_stopped()` returns True.
    """

    def __init__(
        self,
        task: EvaluationTask,
        shard_size: int,
        shard_indices: Sequence[int],
        is_stopped: Callable[[], bool],
    ) -> None:
        super().__init__()
        self.task, self.is_stopped = task, is_stopped
        self.shard_size, self.shard_indices = shard_size, shard_indices
        self._batches: Generator[AttackBatch] | None = None

    def predict_dataloader(self) -> _BatchStream:
        # The bound is positive even on a rank without shards, where Lightning would reject 0.
        self._batches = self._iter_batches()
        return _BatchStream(self._batches, len(self.task.images))

    def on_exception(self, exception: BaseException) -> None:
        """Release the DataLoader, which terminates its workers. They ignore stop signals."""
        if self._batches:
            self._batches.close()
        if not isinstance(exception, Exception):  # an interrupted frame may reference the loader
            traceback.clear_frames(exception.__traceback__)

    def _iter_batches(self) -> Generator[AttackBatch]:
        assert self.trainer
        shard_indices = self.shard_indices[self.trainer.global_rank :: self.trainer.world_size]
        worker_count = self.task.settings.workers
        thread_count = max(count_host_workers() // max(worker_count, 1), 1)
        dataset = ShardDataset(self.task.images, self.task.masks, self.shard_size, thread_count)
        loader = (
            _prefetch_in_processes(dataset, shard_indices, worker_count)
            if worker_count
            else _prefetch_in_thread(dataset, shard_indices)
        )
        with closing(loader):
            for shard_index, decoded_batches in zip(shard_indices, loader, strict=True):
                if self.is_stopped():
                    return
                for decoded in decoded_batches:
                    batch = self.task.build_attack_batch(decoded)
                    batch.shard_index = shard_index
                    batch.is_last_in_shard = decoded is decoded_batches[-1]
                    yield batch
