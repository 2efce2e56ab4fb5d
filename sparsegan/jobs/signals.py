"""Handle the stop signals: SIGINT, SIGTERM, and SIGUSR1, which Slurm sends before a time limit."""

import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparsegan.data.workers import STOP_SIGNALS
from sparsegan.runs.run_directory import SUMMARY_FILE

_raised_signals: list[int] = []  # during the current job


class Interrupted(SystemExit):
    """A signal stopped the run. As in a shell, the exit status is `128 + signal_number`."""

    def __init__(self, signal_number: int, run_directory: object) -> None:
        super().__init__(128 + signal_number)
        self.signal_number, self.run_directory = signal_number, run_directory
        option = f"--out {shlex.quote(str(run_directory))}"
        self.advice = f"Interrupted. To resume, run the same command with {option}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Interrupted, (self.signal_number, self.run_directory)


def set_stop_signal_handler(handler: Callable[[int], None]) -> None:
    """Replace Lightning's handlers, which exit with status 0 and can block in a collective."""
    if threading.current_thread() is threading.main_thread():
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, lambda received_number, _: handler(received_number))


def raise_on_stop_signals(run_directory: Path) -> None:
    """Record a stop signal and raise `Interrupted`.

    A finished run must not be requeued, so it ignores every stop signal but SIGINT.
    """

    def handle_signal(signal_number: int) -> None:
        if not (run_directory / SUMMARY_FILE).exists():
            _raised_signals.append(signal_number)
            raise Interrupted(signal_number, run_directory)
        if signal_number == signal.SIGINT:
            raise KeyboardInterrupt

    set_stop_signal_handler(handle_signal)


def get_raised_signal() -> int:
    """Return the first signal for which the current job has raised `Interrupted`, or 0.

    Loops poll this, since a `__del__` method or a bare `except` can suppress `Interrupted`.
    """
    return _raised_signals[0] if _raised_signals else 0


@contextmanager
def preserve_signal_handlers() -> Iterator[None]:
    """On exit, restore the handlers of the stop signals and clear the recorded signals."""
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in STOP_SIGNALS}
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            if handler is not None and signal.getsignal(signal_number) != handler:
                signal.signal(signal_number, handler)
        _raised_signals.clear()
