"""Run fixed workloads under an independent scorer.

DIR holds referee.py, its victim models and its data.

example: python benchmarks/workloads.py DIR cifar:GreedySwap:budget=200 resnet18@10:GreedyFool
"""

import argparse
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from sparsegan import attacks
from sparsegan.engine.runtime.victim_model import VictimModel

_model_seconds: list[float] = []  # the duration of each forward and backward pass


def add_timer(function: Callable[..., Any]) -> Callable[..., Any]:
    def run_timed(*args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        output = function(*args, **kwargs)
        _model_seconds.append(time.perf_counter() - start_time)
        return output

    return run_timed


def measure_entry(referee: Any, entry: str, seed: int, black_box: bool) -> str:
    workload_name, attack_name, *options = entry.split(":")
    workload = referee.load(workload_name)
    settings = {key: yaml.safe_load(value) for key, value in (x.split("=") for x in options)}
    attack_class = getattr(attacks, attack_name)
    attack = attack_class(eps=workload.eps, unit=workload.unit, seed=seed, **settings)

    def run_attack(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        def query_model(x: Tensor) -> Tensor:
            return torch.tensor(model(x).tolist())

        return attack(query_model if black_box else model, images, labels).images

    _model_seconds.clear()
    score = referee.score(workload, run_attack)
    rates = "/".join(f"{100 * score.success(k):.0f}" for k in (1, 2, 3, 5, 10))
    overhead = 1 - sum(_model_seconds) / (score.seconds * len(workload.labels))
    line = f"{entry:44} {score}  within 1/2/3/5/10: {rates}%  overhead {overhead:.0%}"
    if attack_name == "GreedyFool" and "greedyfool-authors" in referee.recorded(workload_name):
        line += f"  {referee.authors_seconds(workload) / score.seconds:.1f}x the authors' speed"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir")
    parser.add_argument("entries", nargs="+", metavar="WORKLOAD:ATTACK[:OPTION=VALUE...]")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--black-box", action="store_true", help="Expose logits without gradients.")
    options = parser.parse_args()
    sys.path.append(options.dir)
    for name in ("__call__", "backpropagate"):
        setattr(VictimModel, name, add_timer(getattr(VictimModel, name)))
    referee = import_module("referee")
    for entry in options.entries:
        print(measure_entry(referee, entry, options.seed, options.black_box), flush=True)


if __name__ == "__main__":
    main()
