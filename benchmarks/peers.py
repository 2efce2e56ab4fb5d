"""Compare our attacks with those of other libraries, on the same model and images.

Every attack runs in a separate process, and one scorer rounds its images to 8 bits, verifies
them, and counts pixels, values and passes. sigma-zero, FMN and Foolbox's attacks minimise changed
values, not pixels, so both units are shown.

example: make bench ARGS="--model cifar10-nin --data cifar10 --limit 100"
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from torch import Tensor, nn

from sparsegan import attacks
from sparsegan.analysis.stored import get_default_device
from sparsegan.config import AttackSettings
from sparsegan.evaluation.task_loading import load_task

AttackFunction = Callable[[nn.Module, Tensor, Tensor], Tensor]


class CountingModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.passes = model, 0

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images)
        logits: Tensor = getattr(output, "logits", output)
        self.add_passes(images)
        if logits.requires_grad:
            logits.register_hook(self.add_passes)
        return logits

    def add_passes(self, batch: Tensor) -> None:
        self.passes += len(batch)


def run_sparsegan(
    attack: attacks.Attack, model: nn.Module, images: Tensor, labels: Tensor
) -> Tensor:
    return replace(attack, precision="float32")(model, images, labels).images  # like the baselines


def run_greedyfool_unbatched(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    attack = attacks.GreedyFool()
    return torch.cat(
        [
            run_sparsegan(attack, model, x[None], y[None])
            for x, y in zip(images, labels, strict=True)
        ]
    )


def run_adv_lib(name: str, steps: int, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    sys.modules.setdefault("visdom", ModuleType("visdom"))  # adv-lib imports it for optional plots
    from adv_lib.attacks import fmn, sigma_zero

    if name == "fmn":
        return fmn(model, images, labels, norm=0, steps=steps)
    return sigma_zero(model, images, labels, num_steps=steps)


def run_foolbox_fmn(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    import foolbox

    wrapped = foolbox.PyTorchModel(model, (0, 1), images.device)
    return foolbox.attacks.L0FMNAttack(steps=100).run(wrapped, images, labels)


def run_foolbox_pointwise(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    import foolbox

    wrapped = foolbox.PyTorchModel(model, (0, 1), images.device)
    initial_attack = foolbox.attacks.SaltAndPepperNoiseAttack(steps=200, across_channels=False)
    return foolbox.attacks.PointwiseAttack(initial_attack, l2_binary_search=False).run(
        wrapped, images, labels
    )


def run_torchattacks_one_pixel(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    import torchattacks

    return torchattacks.OnePixel(model, steps=10, popsize=50)(images, labels)


ATTACKS: dict[str, AttackFunction] = {
    **{
        f"GreedySwap/{n}": partial(run_sparsegan, attacks.GreedySwap(budget=n))
        for n in (60, 200, 600)
    },
    "GreedySwap-values": partial(run_sparsegan, attacks.GreedySwap(budget=200, unit="values")),
    "GreedyFool": partial(run_sparsegan, attacks.GreedyFool()),
    "GreedyFool/batch-1": run_greedyfool_unbatched,
    "OnePixelScan": partial(run_sparsegan, attacks.OnePixelScan()),
    **{f"sigma-zero/{2 * n}": partial(run_adv_lib, "sigma_zero", n) for n in (100, 300)},
    "FMN": partial(run_adv_lib, "fmn", 100),
    "Foolbox-L0FMN": run_foolbox_fmn,
    "Foolbox-Pointwise": run_foolbox_pointwise,
    "torchattacks-OnePixel": run_torchattacks_one_pixel,
}


def measure_attack(name: str, settings: AttackSettings) -> dict[str, Any]:
    torch.manual_seed(0)
    device = get_default_device()
    task = load_task(settings, device)
    batches = [b for b in task.iter_batches(range(len(task.images))) if not b.error]
    clean = torch.cat([b.images for b in batches])
    labels = torch.cat([task.get_labels_and_targets(b)[0] for b in batches])
    is_correct = task.compute_logits(clean).argmax(1) == labels
    clean, labels = clean[is_correct], labels[is_correct]
    model = CountingModel(task.model.requires_grad_(False)).eval()

    start_time, batch_size = time.perf_counter(), settings.batch_size or 100
    batch_pairs = zip(clean.split(batch_size), labels.split(batch_size), strict=True)
    outputs = [
        ATTACKS[name](model, x.to(device) / 255, y.to(device)).detach().cpu()
        for x, y in batch_pairs
    ]
    seconds = time.perf_counter() - start_time

    images = (torch.cat(outputs) * 255).round().clamp(0, 255)
    fooled, changed = task.compute_logits(images).argmax(1) != labels, images != clean
    pixels = changed.any(1).sum((1, 2)).double().where(fooled, torch.inf)
    rss_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit
    return {
        "attack": name,
        "images": len(clean),
        "fooled": fooled.double().mean().item(),
        "median px": pd.Series(pixels.numpy()).median(),
        "mean px": pixels[fooled].mean().item(),
        "mean values": changed[fooled].sum((1, 2, 3)).double().mean().item(),
        "passes": model.passes / len(clean),
        "s/image": seconds / len(clean),
        "peak MB": (torch.cuda.max_memory_allocated() if device.type == "cuda" else peak_bytes)
        // 2**20,
    }


def plot_results(table: pd.DataFrame, path: Path) -> None:
    """Plot pixels against passes, for the attacks with a success rate of at least 90%."""
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    successful = table[(table["fooled"] >= 0.9) & ~table["attack"].str.endswith("batch-1")]
    for name, rows in successful.groupby(successful["attack"].str.partition("/")[0], sort=False):
        axes.plot(rows["passes"], rows["mean px"], "o-", label=name)
    axes.set(xscale="log", xlabel="Model passes per image", ylabel="Mean pixels changed", ylim=0)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cifar10-nin")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--only", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    options = vars(parser.parse_args())
    names, output_directory, rows = options.pop("only"), options.pop("out"), []
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                rows.append(pool.submit(measure_attack, name, AttackSettings(**options)).result())
                print(f"{name}: done", file=sys.stderr)
            except Exception as error:  # third-party code; the other attacks still run
                print(f"{name} failed: {error!r}", file=sys.stderr)
    if not rows:
        sys.exit(1)
    table = pd.DataFrame(rows)
    output_directory.mkdir(parents=True, exist_ok=True)
    table.to_csv(output_directory / "peers.csv", index=False)
    plot_results(table, output_directory / "peers.png")
    print(table.round(3).to_string(index=False), f"\nSaved in {output_directory}")


if __name__ == "__main__":
    main()
