"""The limits of CUDA and MPS devices, emulated on a CPU."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import make_attack_arguments
from model_fixtures import WrappedModel, build_small_cnn, make_labelled_images
from torch.overrides import TorchFunctionMode

from sparsegan import attacks as A
from sparsegan.utils.backends import disable_tf32
from sparsegan.utils.errors import UserError

cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul


class DeviceLimitsMode(TorchFunctionMode):
    """Rejects the operations that MPS or deterministic CUDA lack, even with the CPU fallback."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith("scatter_reduce"):
            assert args[0].is_floating_point()
            assert args[4] != "prod"
        output = func(*args, **(kwargs or {}))
        assert getattr(output, "dtype", None) != torch.float64, func
        return output


@pytest.mark.parametrize(
    "attack",
    [
        A.GreedyFool(distortion="natural", eps=255),
        A.GreedySwap(budget=300, precision="bfloat16"),
        A.SigmaZero(steps=30),
    ],
    ids=["demo", "default", "sigma-zero"],
)
def test_attacks_use_only_portable_operations(attack):
    model = build_small_cnn()
    images, labels = make_labelled_images(model, 3)
    with DeviceLimitsMode():
        assert attack(model, images, labels).success.all()


def test_a_command_enables_the_mps_fallback_before_importing_torch(data):
    """torch reads the variable only when its library is loaded."""
    code = """
import os, runpy, sys
def exit_at_torch_import(event, args):
    if event == "import" and args[0] == "torch":
        print(os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK"), flush=True)
        os._exit(0)
sys.addaudithook(exit_at_torch_import)
runpy.run_module("sparsegan", run_name="__main__")
"""
    command = [sys.executable, "-c", code, *map(str, make_attack_arguments(data, "run"))]
    environment = {k: v for k, v in os.environ.items() if k != "PYTORCH_ENABLE_MPS_FALLBACK"}
    assert subprocess.check_output(command, env=environment, text=True).strip() == "1"


def make_memory_limited_model(model, capacity, create_error):
    """Raise `create_error()` if live graphs exceed `capacity` images; bfloat16 counts half."""
    live_sizes = []

    class Allocation:
        def __init__(self, size):
            self.size = size
            live_sizes.append(size)

        def __del__(self):
            live_sizes.remove(self.size)

    def allocate_graph(images):
        size = len(images) / (2 if torch.is_autocast_enabled("cpu") else 1)
        if images.requires_grad:
            if sum(live_sizes) + size > capacity:
                raise create_error()
            images = images.clone()
            images.grad_fn.metadata["graph"] = Allocation(size)
        return images

    return WrappedModel(model, preprocess=allocate_graph)


def make_mps_oom_error():
    return RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")


def take_sign_step(model, images, labels):
    loss = torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels)
    return images + torch.autograd.grad(loss, images)[0].sign() / 4


@pytest.mark.parametrize("create_error", [torch.OutOfMemoryError, make_mps_oom_error])
@pytest.mark.parametrize(
    "attack",
    [A.GreedyFool(), A.FGSM(eps=60, precision="bfloat16"), A.External(function=take_sign_step)],
)
def test_out_of_memory_retries_give_the_same_result(attack, create_error):
    model = build_small_cnn()
    images, labels = make_labelled_images(model, 8)
    expected = attack(model, images, labels).pixels
    assert expected.any()
    assert attack(make_memory_limited_model(model, 4, create_error), images, labels).pixels.equal(
        expected
    )
    with pytest.raises(UserError, match="too little memory"):
        attack(make_memory_limited_model(model, 0, create_error), images, labels)


def test_unchanged_floats_keep_cudas_rounding():
    model = build_small_cnn()
    intensities, labels = make_labelled_images(model)
    images = intensities * torch.tensor(1 / 255)
    assert not images.equal(intensities / 255)
    result = A.GreedyFool()(model, images, labels)
    assert (result.images != images).any(1).sum((1, 2)).equal(result.pixels)


def test_cudnn_is_deterministic_during_an_attack(monkeypatch):
    observed = set()
    monkeypatch.setattr(cudnn, "benchmark", True)
    model = WrappedModel(
        build_small_cnn(), lambda z: observed.add((cudnn.deterministic, cudnn.benchmark)) or z
    )
    A.GreedyFool()(model, *make_labelled_images(build_small_cnn()))
    assert observed == {(True, False)}
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


@pytest.mark.parametrize("setting", ["highest", "high", "fp32_precision"])
def test_tf32_settings_stay_readable_and_are_restored(setting):
    def get_precisions():
        return [backend.fp32_precision for backend in (cudnn.conv, cudnn.rnn, matmul)]

    with disable_tf32():  # also restores this test's settings
        cudnn.allow_tf32 = True
        if setting == "fp32_precision":
            matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision(setting)
        before = get_precisions()
        with disable_tf32():
            assert get_precisions() == ["ieee"] * 3
            assert not (cudnn.allow_tf32 or matmul.allow_tf32)
            with cudnn.flags(enabled=False):
                pass
        assert (get_precisions(), cudnn.allow_tf32) == (before, True)
