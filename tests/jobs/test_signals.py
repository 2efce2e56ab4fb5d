import signal
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import make_attack_arguments, make_train_arguments, run_command

from sparsegan.jobs.attack_callbacks import LiveMetrics
from sparsegan.jobs.signals import (
    Interrupted,
    get_raised_signal,
    preserve_signal_handlers,
    raise_on_stop_signals,
)
from sparsegan.training import DistortionGAN


class SignalInFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def suppress_signal(*_):
    with suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("send_signal", [SignalInFinalizer, suppress_signal])
def test_suppressed_signal_stops_attack(data, send_signal, monkeypatch):
    def send_once(self, shard_index, table):
        if shard_index == 0:
            send_signal()

    monkeypatch.setattr(LiveMetrics, "add_shard", send_once)
    with pytest.raises(Interrupted, match="143"):
        run_command(*make_attack_arguments(data, "run", "--batch_size", 1))
    assert len(list(Path("run/parts").glob("*.parquet"))) <= 3


def test_suppressed_signal_stops_training(data, monkeypatch):
    monkeypatch.setattr(DistortionGAN, "on_fit_start", suppress_signal)
    with pytest.raises(Interrupted, match="143"):
        run_command(*make_train_arguments(data))
    assert Path("run/last.ckpt").exists()


def test_signal_does_not_affect_next_job():
    with pytest.raises(Interrupted), preserve_signal_handlers():
        raise_on_stop_signals(Path("run"))
        signal.raise_signal(signal.SIGTERM)
    assert get_raised_signal() == 0


def test_finished_run_ignores_sigusr1():
    original_handler = signal.getsignal(signal.SIGUSR1)
    with preserve_signal_handlers():
        raise_on_stop_signals(Path())
        Path("summary.json").touch()
        signal.raise_signal(signal.SIGUSR1)
        assert get_raised_signal() == 0
        Path("summary.json").unlink()
        with pytest.raises(Interrupted):
            signal.raise_signal(signal.SIGUSR1)
    assert signal.getsignal(signal.SIGUSR1) == original_handler


def test_resume_hint_quotes_directory():
    assert Interrupted(signal.SIGINT, Path("my run")).advice.endswith("--out 'my run'")
