"""Time the one-pixel attacks with incremental passes and with dense passes.

example: python -m benchmarks.incremental timm:resnet18.a1_in1k 224
"""

import argparse
import math
import time

import torch

from benchmarks.gpu_workloads import create_crops
from sparsegan import attacks
from sparsegan.engine.fast_paths import incremental
from sparsegan.models import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("side", type=int)
    options = parser.parse_args()
    model, images = load_model(options.model).eval(), create_crops(options.side, 2)
    with torch.no_grad():
        labels = model(images / 255).argmax(1)
    thresholds = math.inf, incremental.MIN_MULTIPLICATIONS  # dense, incremental
    for attack_class in (attacks.ATOA, attacks.OnePixel, attacks.OnePixelScan):
        # With this kappa nothing is fooled, so both variants spend the full budget.
        attack, seconds = attack_class(budget=260, kappa=1000, precision="float32"), []
        for threshold in thresholds * 2:
            incremental.MIN_MULTIPLICATIONS = threshold
            start_time = time.perf_counter()
            attack(model, images, labels)
            seconds.append(time.perf_counter() - start_time)
        dense_seconds, sparse_seconds = min(seconds[::2]), min(seconds[1::2])
        speedup = dense_seconds / sparse_seconds
        print(f"{attack_class.__name__:13} {dense_seconds:.1f} s, {speedup:.2f} times as fast")


if __name__ == "__main__":
    main()
