"""Measure how accurately a detector separates adversarial (stego) from original (cover) images."""

from copy import deepcopy
from itertools import groupby
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from sparsegan.analysis.detector import NETWORKS, Detector, iter_pair_batches
from sparsegan.analysis.steganalysis import FEATURE_SETS, predict_with_ensemble
from sparsegan.analysis.stored import iter_image_pairs, resolve_device, restore_images
from sparsegan.evaluation.statistics import compute_wilson_interval
from sparsegan.jobs.trainer import make_trainer
from sparsegan.runs.run import CONTROL_SUFFIX, Run
from sparsegan.utils.errors import ConfigError, DataError
from sparsegan.utils.files import write_json

DETECTORS = (*NETWORKS, *FEATURE_SETS)
MIN_PAIRS = 100
TRAIN_FRACTION = 0.7
MIN_STEPS, MAX_STEPS = 10, 15_500
FIRST_CYCLE_STEPS = 500
MIN_AUC_GAIN = 0.01


def load_cover_stego_pairs(
    run: Run, limit: int, control: bool, seed: int, data: str | None
) -> list[Tensor]:
    """Return shuffled uint8 tensors `(2, C, H, W)` of an original and its adversarial image.

    Duplicate images are dropped, so that none leaks across a split. With `control`, each original
    is paired with another original.
    """
    fooled = run.results[run.results["status"] == "fooled"].drop_duplicates("checksum")
    rows_per_pair = 2 if control else 1
    indices = fooled["index"].sample(frac=1, random_state=seed).tolist()[: limit * rows_per_pair]
    if (count := len(indices) // rows_per_pair) < MIN_PAIRS:
        raise DataError(f"Expected at least {MIN_PAIRS} pairs, got {count}. Attack more images.")
    pairs_by_index = {
        record["index"]: torch.stack(pair)
        for records, *images in iter_image_pairs(run, restore_images(run, data), set(indices))
        for record, *pair in zip(records, *images, strict=True)
    }
    pairs = [pairs_by_index[index] for index in indices]
    if not control:
        return pairs
    if len({pair.shape for pair in pairs}) != 1:
        raise DataError("--control requires images of one size.")
    return [torch.stack([a[0], b[0]]) for a, b in zip(pairs[::2], pairs[1::2], strict=False)]


@torch.no_grad()
def _compute_scores(detector: Detector, pairs: list[Tensor]) -> np.ndarray:
    """Return the logits of the uncropped images, shape `(N, 2)`."""
    scores = []
    for shape, group in groupby(pairs, lambda pair: pair.shape):
        for batch in torch.stack(list(group)).split(2**16 // shape[2:].numel() + 1):
            scores.append(detector.eval()(batch.flatten(0, 1).to(detector.device)).view(-1, 2))
    return torch.cat(scores).cpu().numpy()


def train_detector(
    name: str,
    pairs: list[Tensor],
    max_steps: int | None,
    seed: int,
    device: str | torch.device | None = None,
) -> tuple[Detector, int]:
    """Train in cycles of doubling length until the ROC AUC on the last 10% of `pairs` plateaus.

    Returns:
        The network with the highest AUC, and the total number of steps.
    """
    device = resolve_device(device)
    devices = 1 if device.type != "cuda" or device.index is None else [device.index]
    torch.manual_seed(seed)
    best_detector = detector = NETWORKS[name]()
    best_auc, train_count = -1.0, round(0.9 * len(pairs))
    step_count, cycle_steps = 0, FIRST_CYCLE_STEPS
    batches = iter_pair_batches(pairs[:train_count], seed)
    while (steps := min(cycle_steps, (max_steps or MAX_STEPS) - step_count)) >= MIN_STEPS:
        trainer = make_trainer({"accelerator": device.type, "devices": devices, "max_steps": steps})
        trainer.fit(detector.train(), batches)
        step_count, cycle_steps = step_count + steps, 2 * cycle_steps
        detector.to(trainer.strategy.root_device)
        cover, stego = _compute_scores(detector, pairs[train_count:]).T
        auc = mannwhitneyu(stego, cover).statistic / len(cover) ** 2
        if (gain := auc - best_auc) > 0:
            best_detector, best_auc = deepcopy(detector), auc
        if gain < MIN_AUC_GAIN or auc > 1 - MIN_AUC_GAIN:
            break
    return best_detector, step_count


def _predict_with_network(detector: Detector, pairs: list[Tensor], train_count: int) -> np.ndarray:
    """Return a bool array `(N, 2)` for the test pairs: true where an image is detected."""
    scores = _compute_scores(detector, pairs)
    # Full images score higher than training crops, so the threshold is fitted to full images.
    cover, stego = np.sort(scores[:train_count], 0).T
    advantage = np.searchsorted(cover, cover, "right") - np.searchsorted(stego, cover, "right")
    lower = cover[advantage.argmax()]
    return scores[train_count:] > (lower + stego[stego > lower].min(initial=lower + 2)) / 2


def detect(
    run: Run,
    detector: str = "cnn",
    limit: int = 5000,
    steps: int | None = None,
    control: bool = False,
    seed: int = 0,
    data: str | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Store and return one detector's accuracy on held-out pairs. Chance is 0.5.

    Args:
        run: The attack run.
        detector: One of `DETECTORS`.
        limit: The maximum number of image pairs.
        steps: The maximum number of a network's training steps.
        control: Pair originals with other originals, on which the accuracy must be chance.
        seed: Of the split and the training.
        data: The run's data, if it has moved.
        device: On which a network trains. If None, CUDA where it is available.
    """
    if detector not in DETECTORS:
        raise ConfigError(f"detector must be one of {', '.join(DETECTORS)}, got {detector!r}.")
    if limit < 1:
        raise ConfigError(f"limit must be >= 1, got {limit}.")
    if steps is not None and steps < MIN_STEPS:
        raise ConfigError(f"steps must be >= {MIN_STEPS}, got {steps}.")
    device = resolve_device(device)
    pairs = load_cover_stego_pairs(run, limit, control, seed, data)
    train_count = round(TRAIN_FRACTION * len(pairs))
    if detector in NETWORKS:
        network, steps = train_detector(detector, pairs[:train_count], steps, seed, device)
        predictions = _predict_with_network(network, pairs, train_count)
    else:
        cache_directory = run.directory / "features" / detector
        predictions = predict_with_ensemble(pairs, train_count, detector, cache_directory, seed)
    correct_count = int((predictions == [False, True]).sum())
    result = {
        "detector": detector + CONTROL_SUFFIX if control else detector,
        "accuracy": correct_count / predictions.size,
        "interval": compute_wilson_interval(correct_count, predictions.size),
        "training_pairs": train_count,
        "test_pairs": len(predictions),
        "seed": seed,
        "steps": steps if detector in NETWORKS else None,
    }
    file_name = f"{detector}-control.json" if control else f"{detector}.json"
    write_json(run.directory / "detect" / file_name, result)
    return result
