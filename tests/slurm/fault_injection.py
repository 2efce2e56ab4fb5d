"""A callback that injects faults, controlled by files in the working directory."""

import os
import signal
import time
from pathlib import Path

from pytorch_lightning import Callback


class FaultInjector(Callback):
    """Acts on the last rank after its first two batches, depending on which file exists.

    - `pause`: create `paused`, then block an attack, or delay each training step by 2 seconds.
    - `kill`: exit by SIGKILL.
    - `hang`: create `paused`, ignore SIGUSR1 and block, like a rank inside an NCCL collective.
    """

    batch_count = 0

    def on_predict_batch_start(self, trainer, *_):
        while self.inject_fault(trainer):
            time.sleep(0.2)
        self.batch_count += 1

    def on_train_batch_start(self, trainer, *_):
        deadline = time.monotonic() + 2
        while self.inject_fault(trainer) and time.monotonic() < deadline:
            time.sleep(0.2)
        self.batch_count += 1

    def inject_fault(self, trainer):
        """Return whether this rank is paused."""
        if trainer.global_rank < trainer.world_size - 1 or self.batch_count < 2:
            return False
        if Path("kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if Path("hang").exists():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            Path("paused").touch()
            time.sleep(3600)
        if is_paused := Path("pause").exists():
            Path("paused").touch()
        return is_paused
