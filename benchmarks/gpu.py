"""Four speed ratios of end-to-end commands, on a CIFAR network and on ResNet-50.

The images are crops of the sample photos, and ResNet-50 has random weights unless `--model` names
another. Without a GPU it runs at a tiny size, and its ratios mean nothing.
"""

import argparse
import contextlib
import copy
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

import sparsegan
from benchmarks.gpu_workloads import build_random_resnet50, create_crops
from benchmarks.peers import run_adv_lib
from sparsegan import attacks
from sparsegan.cli.main import main as run_command
from sparsegan.engine.runtime.victim_model import VictimModel
from sparsegan.models import load_model

IS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if IS_GPU else "cpu")
BUDGET = 200 if IS_GPU else 8
REDUCED_DTYPE = torch.bfloat16 if IS_GPU else torch.float32
ROW_FORMAT = "{:12} {:46} {:>9} {:>9} {:>7} {:>7}"


@dataclass
class Workload:
    """A model on `DEVICE`, and uint8 images that are labelled with its predictions."""

    name: str
    model: nn.Module
    model_arguments: list[str]  # the same model, for a command
    images: Tensor
    batch_sizes: tuple[int, ...]  # to try for the baselines
    training_steps: int
    directory: Path

    def __post_init__(self) -> None:
        self.labels = (
            VictimModel(self.model, self.images.shape[1:]).compute_logits(self.images).argmax(1)
        )
        self.data_path = self.directory / f"{self.name}.npz"
        np.savez(
            self.data_path, x=self.images.permute(0, 2, 3, 1).numpy(), y=self.labels.cpu().numpy()
        )

    def get_batch(self, size: int) -> tuple[Tensor, Tensor]:
        return self.images[:size].to(DEVICE) / 255, self.labels[:size]


def measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the mean duration of a call, including the device's queued work."""
    synchronize = torch.cuda.synchronize if IS_GPU else torch.cpu.synchronize
    synchronize()
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize()
    return (time.perf_counter() - start_time) / call_count


def measure_best_pass_rate(workload: Workload, run_step: Callable[[Tensor, Tensor], None]) -> float:
    """Return the highest passes per second of `run_step`, a forward and a backward pass."""
    rates = []
    for size in workload.batch_sizes:
        images, labels = workload.get_batch(size)
        step = partial(run_step, images.contiguous(memory_format=torch.channels_last), labels)
        with contextlib.suppress(torch.OutOfMemoryError):
            measure_seconds(step, 1 + IS_GPU)
            rates.append(2 * len(images) / measure_seconds(step, 5 if IS_GPU else 1))
    return max(rates)


def measure_model_alone(workload: Workload) -> float:
    """Return the passes per second of input gradients, in bfloat16 and channels last."""
    model = copy.deepcopy(workload.model).requires_grad_(False).to(REDUCED_DTYPE)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def run_step(images: Tensor, labels: Tensor) -> None:
        images = images.detach().to(REDUCED_DTYPE).requires_grad_()
        torch.autograd.grad(F.cross_entropy(model(images), labels), images)

    return measure_best_pass_rate(workload, run_step)


def measure_plain_training(workload: Workload) -> float:
    """Return the passes per second of SGD under bfloat16 autocast, on data in device memory."""
    model = copy.deepcopy(workload.model).requires_grad_().train()
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def run_step(images: Tensor, labels: Tensor) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=IS_GPU):
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return measure_best_pass_rate(workload, run_step)


def measure_attack_run(
    workload: Workload, attack: attacks.Attack, **options: Any
) -> tuple[float, float]:
    """Return the images and the passes per second of a whole run, from loading to the report."""
    output_directory, start_time = tempfile.mkdtemp(dir=workload.directory), time.perf_counter()
    run = sparsegan.evaluate(
        workload.model, workload.data_path, attack, out=output_directory, **options
    )
    seconds = time.perf_counter() - start_time
    pass_count = run.results[["forwards", "backwards"]].sum().sum()
    return len(run.results) / seconds, pass_count / seconds


def measure_sigma_zero(workload: Workload) -> float:
    """Return adv-lib's images per second on one full batch, without loading or saving."""
    images, labels = workload.get_batch(workload.batch_sizes[len(workload.batch_sizes) // 2])
    run_attack = partial(
        run_adv_lib, "sigma_zero", model=workload.model, images=images, labels=labels
    )
    measure_seconds(partial(run_attack, steps=2))
    return len(images) / measure_seconds(partial(run_attack, steps=BUDGET // 2))


def measure_single_images(workload: Workload, attack: attacks.Attack) -> float:
    """Return the images per second of `attack` at batch size 1, without loading or saving."""
    pairs = zip(*(x.split(1) for x in workload.get_batch(9)), strict=True)
    seconds = [measure_seconds(partial(attack, workload.model, *pair)) for pair in pairs][1:]
    return len(seconds) / sum(seconds)


def measure_hardening(workload: Workload) -> float:
    """Return the passes per second of the whole `harden` command, including its attacks."""
    output_directory = workload.directory / f"{workload.name}-hardened"
    arguments = ["harden", *workload.model_arguments, "--data", workload.data_path]
    arguments += ["--out", output_directory, "--trainer.max_steps", workload.training_steps]
    arguments += ["--trainer.devices", 1, "--trainer.enable_progress_bar", "false"]
    arguments += ["--wandb.mode", "disabled", "--check_accuracy", "false"]
    if not IS_GPU:
        arguments += ["--batch_size", 2, "--held_out", 2, "--test_limit", 2]
        arguments += ["--check_budget", BUDGET, "--attack.budget", BUDGET]
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = measure_seconds(partial(run_command, list(map(str, arguments))))
    summary = json.loads((output_directory / "summary.json").read_text())
    return (summary["training_passes"] + summary["evaluation_passes"]) / seconds


def iter_comparisons(
    workload: Workload, use_compiler: bool
) -> Iterator[tuple[str, float, float, float]]:
    """Yield each comparison's name, our rate, the baseline's rate, and the target ratio."""
    model_rate = measure_model_alone(workload)
    greedy_swap = attacks.GreedySwap(budget=BUDGET, compile=use_compiler)
    image_rate, pass_rate = measure_attack_run(workload, greedy_swap)
    yield "GreedySwap against the model alone, passes/s", pass_rate, model_rate, 0.7
    yield "GreedySwap against sigma-zero, images/s", image_rate, measure_sigma_zero(workload), 2
    greedy_fool = attacks.GreedyFool(budget=BUDGET)
    image_rate = measure_attack_run(workload, greedy_fool)[0]
    single_rate = measure_single_images(workload, greedy_fool)
    yield "GreedyFool against batch size 1, images/s", image_rate, single_rate, 30
    rates = measure_hardening(workload), measure_plain_training(workload)
    yield "harden against plain training, passes/s", *rates, 0.7


def iter_workloads(directory: Path, large_spec: str | None) -> Iterator[Workload]:
    model: nn.Module
    model = load_model("cifar10-nin").to(DEVICE).eval()
    images = create_crops(32, 32768 if IS_GPU else 24)
    sizes, steps = ((1024, 4096, 8192), 1000) if IS_GPU else ((2,), 2)
    yield Workload(
        "cifar10-nin", model, ["--model", "cifar10-nin"], images, sizes, steps, directory
    )
    if not IS_GPU:
        return
    if large_spec:
        model, arguments = load_model(large_spec), ["--model", large_spec]
    else:
        model, weights_path = build_random_resnet50(), directory / "resnet50.safetensors"
        save_file(model.state_dict(), weights_path)
        arguments = ["--model", "torchvision.models:resnet50", "--weights", str(weights_path)]
    model, images = model.to(DEVICE).eval(), create_crops(224, 2048)
    yield Workload("ResNet-50", model, arguments, images, (128, 256, 512), 300, directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="Replaces ResNet-50, such as timm:resnet50.a1_in1k.")
    parser.add_argument("--compile", action="store_true", help="Compile GreedySwap's passes.")
    options = parser.parse_args()
    print(
        torch.cuda.get_device_name() if IS_GPU else "No GPU: these ratios only show that it runs."
    )
    print(ROW_FORMAT.format("Model", "Comparison", "Ours", "Baseline", "Ratio", "Target"))
    with tempfile.TemporaryDirectory() as directory:
        for index, workload in enumerate(iter_workloads(Path(directory), options.model)):
            if not index:  # start-up: imports, and loading the device's kernels
                measure_attack_run(workload, attacks.GreedySwap(budget=8), limit=8)
            for name, rate, baseline, target in iter_comparisons(workload, options.compile):
                cells = f"{rate:,.1f}", f"{baseline:,.1f}", f"{rate / baseline:.2f}", target
                print(ROW_FORMAT.format(workload.name, name, *cells), flush=True)


if __name__ == "__main__":
    main()
