"""Tests for a GPU. Without one they run on the CPU, which checks the tests themselves."""

import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    DISABLE_WANDB,
    create_silent_trainer,
    read_records,
    read_summary,
    run_attack,
    run_command,
    start_command,
    wait_for_exit,
)
from model_fixtures import WrappedModel
from pytorch_lightning import Callback
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.gpu_workloads import build_random_resnet50, create_crops
from sparsegan import attacks as A
from sparsegan.analysis.stored import get_default_device
from sparsegan.evaluation import AttackModule
from sparsegan.models import load_model
from sparsegan.training import DistortionGAN
from sparsegan.utils.weights import hash_weights

DEVICE = get_default_device()
IS_GPU = DEVICE.type == "cuda"
IMAGE_COUNT = 64 if IS_GPU else 4
ACCELERATOR = ("--trainer.accelerator", DEVICE.type)
SINGLE_DEVICE = (*ACCELERATOR, "--trainer.devices", 1)
TRAIN_ARGUMENTS = (
    "train",
    "--data",
    "d.npz",
    "--batch_size",
    2,
    "--trainer.max_steps",
    4,
    *DISABLE_WANDB,
)


class SigtermCallback(Callback):
    def on_predict_batch_start(self, trainer, module, batch, batch_idx, *_):
        if batch_idx == 1:
            signal.raise_signal(signal.SIGTERM)

    on_train_batch_start = on_predict_batch_start


SIGTERM_ARGUMENTS = (
    "--trainer.callbacks",
    json.dumps([{"class_path": f"{__name__}.SigtermCallback"}]),
)


@pytest.fixture
def images():
    crops = create_crops(32, IMAGE_COUNT)
    np.savez("d.npz", x=crops.permute(0, 2, 3, 1).numpy())
    return crops


@pytest.fixture
def model():
    return load_model("cifar10-nin").to(DEVICE)


def test_a_resumed_attack_equals_an_uninterrupted_one(images):
    arguments = (*SINGLE_DEVICE, "--batch_size", IMAGE_COUNT // 2)
    with pytest.raises(SystemExit, match="143"):
        run_attack("d.npz", "run", *arguments, *SIGTERM_ARGUMENTS, model="cifar10-nin")
    resumed, uninterrupted = (
        run_attack("d.npz", out, *arguments, model="cifar10-nin")
        for out in ("run", "uninterrupted")
    )
    pd.testing.assert_frame_equal(
        read_records(resumed), read_records(uninterrupted), check_exact=True
    )
    assert read_summary(uninterrupted)["fooled"] and read_summary(uninterrupted)[
        "device"
    ].startswith(DEVICE.type)
    run_command("verify", resumed)


def test_resumed_training_equals_uninterrupted_training(images, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    arguments = (*TRAIN_ARGUMENTS, *SINGLE_DEVICE, "--trainer.deterministic", "warn")
    with pytest.raises(SystemExit, match="143"):
        run_command(*arguments, *SIGTERM_ARGUMENTS, "--out", "run")
    for out in ("run", "uninterrupted"):
        run_command(*arguments, "--out", out)
    resumed, uninterrupted = (
        load_file(read_summary(out)["weights"]) for out in ("run", "uninterrupted")
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def test_an_allocator_error_halves_the_chunk_size(images, model):
    def allocate_memory(x):
        x.new_empty(2**50 if len(x) > IMAGE_COUNT // 2 else 1)
        return x

    labels = model(images.to(DEVICE) / 255).argmax(1)
    assert A.GreedyFool()(
        WrappedModel(model, preprocess=allocate_memory), images, labels
    ).success.all()


@pytest.mark.skipif(not IS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("attack", [A.GreedySwap(budget=20), A.SigmaZero(steps=5), A.FGSM()])
def test_resnet_50_in_two_gigabytes(attack, request):
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    images = create_crops(224, 96).cuda()
    module = AttackModule(build_random_resnet50().cuda(), attack)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    before = torch.cuda.memory_stats().get("num_ooms", 0)
    result = module(images)
    assert torch.cuda.memory_stats()["num_ooms"] > before
    assert len(result.success) == 96 and (result.forwards > 1).all()


def test_both_modules_under_a_plain_trainer(images, model):
    labels = model(images.to(DEVICE) / 255).argmax(1).cpu()
    loader = DataLoader(TensorDataset(images / 255, labels), IMAGE_COUNT // 2)
    options = {"accelerator": DEVICE.type, "devices": 1}
    before = hash_weights(gan := DistortionGAN())
    create_silent_trainer(max_epochs=1, **options).fit(gan, loader)
    assert hash_weights(gan) != before
    results = create_silent_trainer(**options).predict(AttackModule(model, A.GreedyFool()), loader)
    outputs = torch.cat([result.images.cpu() for result in results])
    assert (model.cpu()(outputs).argmax(1) != labels).all()


def test_both_commands_in_a_process_group(images):
    """NCCL on GPUs, with two ranks where there are two."""
    rank_count = min(torch.cuda.device_count(), 2) or 1
    ddp = (*ACCELERATOR, "--trainer.devices", rank_count, "--trainer.strategy", "ddp")
    arguments = (
        "attack",
        "--model",
        "cifar10-nin",
        "--data",
        "d.npz",
        "--attack",
        "GreedyFool",
        *DISABLE_WANDB,
    )
    for process in [
        start_command(*command, *ddp, "--out", command[0])
        for command in (arguments, TRAIN_ARGUMENTS)
    ]:
        wait_for_exit(process)
    assert read_summary("attack")["fooled"] == IMAGE_COUNT
    assert Path(read_summary("train")["weights"]).exists()
