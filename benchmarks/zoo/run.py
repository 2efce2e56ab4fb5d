"""Train the zoo, attack it, and print each model's regret, the worst first.

Models and counts are cached, so an interrupted run resumes. Counts are recomputed when the attacks'
code changes. Constants are tuned on the even seeds only, and the odd ones are reported.

example: make zoo ARGS="--data cifar10:train --half report"
"""

import argparse
import hashlib
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import sparsegan
from benchmarks.zoo import models, preprocessing
from benchmarks.zoo.regret import compute_best_counts, compute_regret
from sparsegan import attacks
from sparsegan.attacks.sizes import get_default_sizes
from sparsegan.config import Selection
from sparsegan.data import ImageSet, Preprocess, open_source, select_indices
from sparsegan.utils.errors import ConfigError, UserError
from sparsegan.utils.files import write_atomically

EVALUATED_ATTACKS = {"default": attacks.GreedySwap(), "Audit": attacks.Audit()}
BASELINES = {
    "GreedyFool": attacks.GreedyFool(steps=300),
    "SigmaZero": attacks.SigmaZero(steps=300),
    "OnePixelScan": attacks.OnePixelScan(),
    "SparseRS": attacks.SparseRS(budget=500),
    "SparsePGD": attacks.SparsePGD(steps=100),
}
# Every other sparse attack that the package ships, at its defaults.
ALL_BASELINES = {
    f"{name} (default)": getattr(attacks, name)()
    for name in (*BASELINES, "ATOA", "OnePixel", "JSMA", "SparseFool", "PGD0", "SigmaPGD0")
}
HALVES = {"tune": slice(0, None, 2), "report": slice(1, None, 2), "both": slice(None)}
LONG_QUERY_COUNT = 10_000
SIDE, MAX_IMAGES, TEST_COUNT = 32, 10_000, 200


def read_data(spec: str) -> tuple[Tensor, Tensor]:
    """Return uint8 images of `SIDE` x `SIDE` pixels, and their class indices."""
    source = open_source(spec, purpose="train")
    positions = select_indices(source, Selection(limit=MAX_IMAGES))
    channels = len(Preprocess()(source.items[positions[0]]))
    image_set = ImageSet(source, positions, Preprocess((SIDE, SIDE), channels=channels))
    labels = pd.factorize(pd.Series(image_set.get_column("label") or []), sort=True)[0]
    if len(set(labels)) < 2:
        raise ConfigError(f"--data must have labels of at least 2 classes, got {spec}.")
    return torch.stack([image_set[n][1] for n in range(len(image_set))]), torch.from_numpy(labels)


def compute_digest(*parts: bytes | Path) -> str:
    contents = (part if isinstance(part, bytes) else part.read_bytes() for part in parts)
    return hashlib.sha256(b"".join(contents)).hexdigest()[:12]


def load_or_compute(path: Path, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    if not path.exists():
        with write_atomically(path) as temporary_path:
            save_file({name: x.contiguous() for name, x in compute().items()}, temporary_path)
    return load_file(path)


def search_below_best(
    network: models.Network, images: Tensor, labels: Tensor, best: Tensor
) -> dict[str, Tensor]:
    """Run Sparse-RS for `LONG_QUERY_COUNT` queries at the next reported size below `best`."""
    pixels = torch.full_like(best, torch.inf)
    sizes = get_default_sizes(SIDE**2)
    for size, next_size in reversed(list(zip(sizes, (*sizes[1:], torch.inf), strict=True))):
        counts = best.minimum(pixels)
        is_next = (size < counts) & (counts <= next_size)
        if is_next.any():
            attack = attacks.SparseRS(pixels=size, budget=LONG_QUERY_COUNT)
            result = attack(network, images[is_next], labels[is_next])
            pixels[is_next] = result.pixels.float().where(result.success, pixels[is_next])
    return {"pixels": pixels}


def measure_model(
    seed: int, data: tuple[Tensor, Tensor], image_count: int, baselines: dict[str, Any], cache: Path
) -> dict[str, Any]:
    """Return one model's row of the table."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    spec = models.sample_spec(seed, len(data[1].unique()))
    train_images, train_labels, images, labels = models.split_dataset(spec, *data, TEST_COUNT)
    network = models.build_network(spec, images).eval().requires_grad_(False)
    train = partial(models.train_network, spec, train_images, train_labels)
    network.load_state_dict(
        load_or_compute(cache / f"{seed}.safetensors", lambda: train().state_dict())
    )
    is_correct = network(images / 255).argmax(1) == labels
    images, labels = images[is_correct][:image_count], labels[is_correct][:image_count]

    def run_attack(attack: attacks.Attack) -> dict[str, Tensor]:
        result = attack(network, images, labels)
        fooled = network(result.images / 255).argmax(1) != labels
        pixels = (result.images != images).any(1).sum((1, 2)).float().where(fooled, torch.inf)
        return {"pixels": pixels, "passes": result.forwards + result.backwards}

    package = Path(sparsegan.__file__).parent
    source_digest = compute_digest(
        *sorted([*package.glob("attacks/**/*.py"), *package.glob("engine/**/*.py")])
    )
    results = {
        name: load_or_compute(
            cache / source_digest / f"{seed}-{image_count}-{name}.safetensors",
            partial(run_attack, attack),
        )
        for name, attack in (EVALUATED_ATTACKS | baselines).items()
    }
    counts = {name: result["pixels"] for name, result in results.items()}
    if spec.is_defended:
        best = compute_best_counts(counts.values())
        search = partial(search_below_best, network, images, labels, best)
        path = cache / source_digest / f"{seed}-{image_count}-long.safetensors"
        counts["long SparseRS"] = load_or_compute(path, search)["pixels"]
    row: dict[str, Any] = {
        "seed": seed,
        "model": str(spec),
        "accuracy": is_correct.float().mean().item(),
    }
    for name in EVALUATED_ATTACKS:
        mean, outlier_fraction = compute_regret(counts[name], compute_best_counts(counts.values()))
        row |= {
            f"{name} fooled": counts[name].isfinite().float().mean().item(),
            f"{name} px": counts[name].mean().item(),
            f"{name} regret": mean,
            f"{name} outliers": outlier_fraction,
        }
    row["default passes"] = results["default"]["passes"].float().mean().item()
    row["best baseline px"] = min(counts[name].mean().item() for name in baselines)
    print(f"model {seed}: regret {row['default regret']:.2f}", file=sys.stderr)
    return row


def main() -> None:
    parser = argparse.ArgumentParser("make zoo", description=__doc__)
    parser.add_argument("--data", default="cifar10:train", help="Any labelled data spec.")
    parser.add_argument("--models", type=int, default=60)
    parser.add_argument(
        "--skip", type=int, default=0, help="The first seed; from 50, models are defended."
    )
    parser.add_argument("--half", choices=HALVES, default="both")
    parser.add_argument("--images", type=int, default=24, help="Number of images per model.")
    parser.add_argument(
        "--all-baselines", action="store_true", help="Every attack, at its defaults."
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=Path("runs/zoo"))
    options = parser.parse_args()
    try:
        data = read_data(options.data)
    except UserError as error:
        parser.error(str(error))
    sources = (Path(module.__file__ or "") for module in (preprocessing, models))
    cache = options.out / compute_digest(*(x.numpy().tobytes() for x in data), *sources)
    baselines = ALL_BASELINES if options.all_baselines else BASELINES
    job = partial(
        measure_model, data=data, image_count=options.images, baselines=baselines, cache=cache
    )
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        map_seeds = pool.map if options.jobs > 1 else map
        seeds = range(options.models)[HALVES[options.half]]
        rows = list(map_seeds(job, [seed for seed in seeds if seed >= options.skip]))
    table = pd.DataFrame(rows).sort_values("default regret", ascending=False)
    table.to_csv(options.out / "regret.csv", index=False)
    print(table.round(2).to_string(index=False), f"\nSaved in {options.out}")


if __name__ == "__main__":
    main()
