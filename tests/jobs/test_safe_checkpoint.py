import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import make_train_arguments, run_command

from sparsegan.jobs import training_callbacks
from sparsegan.jobs.signals import Interrupted
from sparsegan.jobs.training_callbacks import SafeCheckpoint


def test_checkpoint_is_not_staged_in_the_temporary_directory(data, monkeypatch):
    monkeypatch.delattr(tempfile, "mkstemp")
    run_command(*make_train_arguments(data, "--trainer.max_steps", 2))
    assert torch.load("run/last.ckpt")["global_step"] == 2


def test_ranks_are_polled_once_a_second_and_stop_on_a_peers_signal(monkeypatch):
    poll_steps, saved_steps = [], []

    def reduce_with_peer(flags, reduce_op):
        poll_steps.append(trainer.global_step)
        peer_signal = 15 if trainer.global_step >= 500 else 0
        return flags.maximum(torch.tensor([peer_signal, 0, -1000]))

    strategy = SimpleNamespace(root_device="cpu", reduce=reduce_with_peer)
    trainer = SimpleNamespace(global_step=0, max_steps=1000, world_size=2, strategy=strategy)
    trainer.fit_loop = SimpleNamespace(epoch_loop=SimpleNamespace())
    clock = SimpleNamespace(monotonic=lambda: trainer.global_step / 64)
    monkeypatch.setattr(training_callbacks, "time", clock)
    monkeypatch.setattr(training_callbacks, "set_stop_signal_handler", lambda _: None)
    callback = SafeCheckpoint(Path())
    callback._save_checkpoint = lambda _: saved_steps.append(trainer.global_step)
    callback.on_train_start(trainer, None)
    with pytest.raises(Interrupted, match="143"):
        for trainer.global_step in range(1, 1001):
            callback.on_train_batch_end(trainer)
    assert poll_steps == [1, 3, 7, 15, 31, *range(63, 512, 64)]
    assert saved_steps == [511]
