"""Measure GreedySwap on the detection, segmentation and embedding workloads of `tasks.py`.

example: python -m benchmarks.tasks ../shared detection embedding
"""

import argparse
import importlib
import resource
import sys
import time
from pathlib import Path
from typing import Any

from sparsegan import attacks, criteria

CRITERIA: dict[str, criteria.Criterion] = {
    "detection": criteria.ObjectVanishing(score_threshold=0.5),
    "segmentation": criteria.SegmentationError(fraction=0.5),
    "embedding": criteria.EmbeddingDistance(max_cosine=0.5),
}


def score_workload(name: str, budget: int, image_count: int) -> Any:
    """Return the score by `tasks.score_attack`, which rechecks each 8-bit image."""
    tasks, attack = importlib.import_module("tasks"), attacks.GreedySwap(budget=budget)
    return tasks.score_attack(
        tasks.load_task(name, image_count=image_count),
        lambda model, images: attack(model, images, criterion=CRITERIA[name]).images,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="with tasks.py, referee.py and data/")
    parser.add_argument("workloads", nargs="*", choices=list(CRITERIA), help="by default, all")
    parser.add_argument("--budget", type=int, default=200)
    parser.add_argument("--images", type=int, default=8)
    options = parser.parse_args()
    if not (options.directory / "tasks.py").is_file():
        parser.error(f"{options.directory} has no tasks.py")
    sys.path.insert(0, str(options.directory))
    for name in options.workloads or CRITERIA:
        start_time = time.process_time()
        score = score_workload(name, options.budget, options.images)
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak_bytes *= 1 if sys.platform == "darwin" else 1024
        print(
            f"{name:13} fooled {score.success():.0%}, mean {score.mean:.1f} pixels {score.pixels}, "
            f"{score.forwards:.0f} forward passes, {time.process_time() - start_time:.0f} CPU s, "
            f"peak {peak_bytes / 1e9:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
