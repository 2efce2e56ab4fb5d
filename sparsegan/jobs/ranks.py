"""Exchange values and stop requests between ranks, through the process group's key-value store.

Unlike a collective, polling the store can be interrupted by a signal. A killed rank is detected by
its launcher: Lightning's subprocess observer, torchrun, or `srun --kill-on-bad-exit`. Without one,
rank 0 fails after the timeout of the process group, and the other ranks when the store closes.
"""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from pytorch_lightning import Trainer

from sparsegan.jobs.lightning_internals import unregister_process_group_shutdown
from sparsegan.jobs.signals import Interrupted, get_raised_signal
from sparsegan.utils.errors import UserError

_POLL_INTERVAL_SECONDS = 0.05
_SHUTDOWN_TIMEOUT_SECONDS = 15  # for the other ranks to acknowledge a stop request
_RESUME_HINT = "To resume, run the same command with the same --out."
_job_indices = count()  # equal on all ranks, which run the same sequence of jobs


class RankError(RuntimeError):
    """Another rank raised an unexpected exception, and has printed its traceback."""


class Ranks:
    """A context manager for communication between ranks. `store` is None for a single process.

    An exception on one rank stops all ranks. Rank 0 reports it and sets the exit status. The others
    exit with status 0, since a launcher kills all ranks at the first failure.
    """

    def __init__(self, store: dist.Store | None, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.is_rank_zero = rank == 0
        self.run_directory = Path()  # for the message of `Interrupted`
        self._store, self._exchange_indices = store, count()

    @classmethod
    def from_trainer(cls, trainer: Trainer) -> Self:
        """Call this after `launch_ranks`."""
        if trainer.world_size == 1:
            return cls(None, 0, 1)
        assert dist.group.WORLD
        group_store = dist.group.WORLD.get_group_store()
        store = dist.PrefixStore(f"sparsegan/{next(_job_indices)}", group_store)
        return cls(store, trainer.global_rank, trainer.world_size)

    def all_gather[T](self, value: T, on_poll: Callable[[], None] = lambda: None) -> list[T]:
        """Return every rank's `value`, calling `on_poll` while waiting. Call it on all ranks."""
        return self._exchange(value, range(self.world_size), on_poll)

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Return the result of rank 0's call of `function`. Call it on all ranks."""
        return self._exchange(function() if self.is_rank_zero else None, range(1), lambda: None)[0]

    def is_stop_requested(self) -> bool:
        with _reraise_store_error():
            return bool(get_raised_signal() or (self._store and self._store.check(["stop"])))

    def raise_if_stopped(self) -> None:
        """Raise this rank's pending `Interrupted`, or the exception that stopped another rank."""
        if signal_number := get_raised_signal():
            raise Interrupted(signal_number, self.run_directory)
        if self._store and self.is_stop_requested():
            raise pickle.loads(self._store.get("stop"))

    def report_progress(self) -> None:
        """Reset the timeout of a waiting rank 0, then call `raise_if_stopped`."""
        if self._store:
            with _reraise_store_error():
                self._store.add("progress", 1)
        self.raise_if_stopped()

    def _exchange(self, value: Any, senders: range, on_poll: Callable[[], None]) -> list[Any]:
        if not (store := self._store):
            return [value]
        exchange_index = next(self._exchange_indices)
        keys = [f"{exchange_index}/{rank}" for rank in senders]
        # Polls are counted instead of elapsed time, so that suspending the job causes no timeout.
        idle_polls = last_progress = 0
        timeout = store.timeout  # type: ignore[attr-defined]
        with _reraise_store_error():
            if self.rank in senders:
                store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
            while not store.check(keys):
                self.raise_if_stopped()
                on_poll()
                progress = store.add("progress", 0)
                idle_polls = idle_polls + 1 if progress == last_progress else 0
                last_progress = progress
                idle_seconds = idle_polls * _POLL_INTERVAL_SECONDS
                if self.is_rank_zero and idle_seconds > timeout.total_seconds():
                    missing_ranks = [rank for rank in senders if not store.check([keys[rank]])]
                    raise UserError(
                        f"Ranks {missing_ranks} timed out after {timeout}. {_RESUME_HINT}"
                    )
                time.sleep(_POLL_INTERVAL_SECONDS)
            return [pickle.loads(store.get(key)) for key in keys]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if not (store := self._store):
            return
        is_expected = isinstance(error, UserError | Interrupted | OSError | RankError)
        with suppress(dist.DistError):
            if error:
                unregister_process_group_shutdown()
                request = error if is_expected else RankError(f"Rank {self.rank} raised {error!r}")
                if not isinstance(request, Interrupted | RankError):
                    request = UserError(str(error))  # a subclass may not be picklable
                store.compare_set("stop", "", pickle.dumps(request))  # type: ignore[arg-type]
            if not self.is_rank_zero:
                is_reported = is_expected and _wait_until(lambda: store.check(["acknowledged"]))
                store.add("exited", 1)
                if is_reported:
                    raise SystemExit(0)
            elif is_expected or not error:  # rank 0 may host the store, so it exits last
                store.set("acknowledged", "")
                _wait_until(lambda: store.add("exited", 0) == self.world_size - 1)


def _wait_until(predicate: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
    while not (is_satisfied := predicate()) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    return is_satisfied


@contextmanager
def _reraise_store_error() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise UserError(f"Lost the connection to rank 0. {_RESUME_HINT}") from error
