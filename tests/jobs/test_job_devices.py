"""A job's device, and the global backend flags that it sets."""

from types import SimpleNamespace

import pytest
import torch
from helpers import run_attack
from pytorch_lightning.accelerators import CPUAccelerator
from torch.backends import cudnn

from sparsegan.evaluation import task_loading
from sparsegan.evaluation.module import AttackModule
from sparsegan.utils import backends
from sparsegan.utils.backends import disable_tf32, use_deterministic_cudnn


def test_device_is_selected_before_model_is_built(data, monkeypatch):
    events = []

    def stop_loading(*_, **__):
        events.append("load_model")
        raise SystemExit

    monkeypatch.setattr(CPUAccelerator, "setup_device", lambda *_: events.append("setup_device"))
    monkeypatch.setattr(task_loading, "load_model", stop_loading)
    with pytest.raises(SystemExit):
        run_attack(data, "run", "--trainer.accelerator", "cpu")
    assert events == ["setup_device", "load_model"]


@pytest.mark.parametrize("benchmark", [False, True])
def test_benchmark_option_applies_throughout_job(data, monkeypatch, benchmark):
    states = []

    def record_states(*_):
        states.append((cudnn.benchmark, cudnn.deterministic))
        with use_deterministic_cudnn():  # as around every call of the model
            states.append((cudnn.benchmark, cudnn.deterministic))
        raise SystemExit

    monkeypatch.setattr(AttackModule, "on_predict_start", record_states)
    with use_deterministic_cudnn(), pytest.raises(SystemExit):  # restores what Lightning sets
        run_attack(data, "run", *(("--trainer.benchmark", True) if benchmark else ()))
    assert states == [(benchmark, not benchmark)] * 2
    with use_deterministic_cudnn():
        assert not cudnn.benchmark


@pytest.mark.parametrize("has_snapshots", [True, False])
def test_tf32_inheritance_is_restored(monkeypatch, has_snapshots):
    backend_flags = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul
    with disable_tf32(), monkeypatch.context() as patch:  # the outer call restores the flags
        if not has_snapshots:
            patch.setattr(
                backends,
                "backends",
                SimpleNamespace(
                    cudnn=cudnn, cuda=torch.backends.cuda, mkldnn=torch.backends.mkldnn
                ),
            )
        for flag in backend_flags:
            flag.fp32_precision = "none"
        patch.setattr(torch.backends, "fp32_precision", "tf32")
        with disable_tf32():
            assert [flag.fp32_precision for flag in backend_flags] == ["ieee"] * 3
        assert [flag.fp32_precision for flag in backend_flags] == ["tf32"] * 3
        torch.backends.fp32_precision = "ieee"
        assert [flag.fp32_precision for flag in backend_flags] == ["ieee"] * 3
