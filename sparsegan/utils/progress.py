"""Progress reporting: a bar on a terminal, or else a line every `LOG_INTERVAL_SECONDS`."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich import progress as rich
from rich.console import Console

ProgressCallback = Callable[[float, str], None]
LOG_INTERVAL_SECONDS = 30


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Suppress Lightning's info logs and warnings, which a user of sparsegan cannot act on."""
    names = "pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning|torchmetrics")
        try:
            for logger in levels:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


def _format_remaining_time(seconds: float) -> str:
    """
    >>> [_format_remaining_time(seconds) for seconds in (4.2, 100, 9000)]
    ['about 5 s left', 'about 2 min left', 'about 2.5 h left']
    """
    if seconds < 90:
        return f"about {math.ceil(seconds)} s left"
    amount = f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
    return f"about {amount} left"


@contextmanager
def track_progress(title: str, total: int, is_enabled: bool = True) -> Iterator[ProgressCallback]:
    """Yield a callback that takes the completed amount and a status text.

    The remaining time follows from the rate since its first call, which excludes resumed work.
    """
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (title, rich.BarColumn(20), rich.MofNCompleteColumn(), rich.TimeElapsedColumn())
    bar = rich.Progress(*columns, "{task.description}", console=console)
    task = bar.add_task("", total=total)
    log_time, maximum = time.monotonic(), 0.0
    start: tuple[float, float] | None = None

    def report_progress(completed: float, status: str) -> None:
        nonlocal log_time, start, maximum
        now, is_finished = time.monotonic(), completed == total > maximum
        maximum = max(maximum, completed)  # an earlier estimate may have been higher
        start = start or (now, maximum)
        if start[1] < maximum < total:
            seconds = (now - start[0]) * (total - maximum) / (maximum - start[1])
            remaining = _format_remaining_time(seconds)
            status = f"{status}; {remaining}" if status else remaining
        bar.update(task, completed=maximum, description=status)
        is_log_due = is_finished or now - log_time > LOG_INTERVAL_SECONDS
        if is_enabled and is_log_due and not console.is_terminal:
            log_time = now
            console.print(f"{title} {int(maximum)}/{total} {status}", soft_wrap=True)

    with bar if is_enabled and console.is_terminal else nullcontext():
        yield report_progress
