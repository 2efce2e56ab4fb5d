"""The start method and the signal handling of DataLoader worker processes."""

import os
import signal
import sys
import threading
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

STOP_SIGNALS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, x)]
_MAX_HOST_WORKERS = 16
_EXIT_DELAY_SECONDS = 60
# Forking neither pickles the user's Dataset nor reruns their script, but is safe only on Linux.
_CAN_FORK = sys.platform == "linux"


class _ParentModuleFinder:
    """Lets a spawned process import the modules that its parent loaded by path, as in file.py:name.

    Unpickling appends it to `sys.meta_path`, so it is consulted only if a regular import fails.
    """

    def __init__(self) -> None:
        namespaces = {name: getattr(x, "__dict__", {}) for name, x in sys.modules.copy().items()}
        self.files = {name: x.get("__file__") for name, x in namespaces.items() if "." not in name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, file) if (file := self.files.get(name)) else None


class _SpawnedWorker(SpawnProcess):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.module_finder = _ParentModuleFinder()  # set first, to be unpickled before the Dataset
        super().__init__(*args, **kwargs)


class _WorkerSpawnContext(SpawnContext):
    Process = _SpawnedWorker


def count_host_workers() -> int:
    """Return the number of parallel decoders or encoders: the cores that this process may use."""
    return min(os.process_cpu_count() or 1, _MAX_HOST_WORKERS)


def get_worker_options(count: int) -> dict[str, Any]:
    """Return the DataLoader arguments for `count` worker processes."""
    context = "fork" if _CAN_FORK else _WorkerSpawnContext()
    return {"num_workers": count, "multiprocessing_context": context if count else None}


def defer_stop_signals(_: int) -> None:
    """A `worker_init_fn` that keeps workers alive after a signal to the process group.

    The trainer can then fetch its next batch, save a checkpoint, and shut them down itself.
    """

    def schedule_exit(*_: object) -> None:
        timer = threading.Timer(_EXIT_DELAY_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()

    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, schedule_exit)
