"""Rich-model features and their ensemble classifier, from sealwatch.

Fridrich and Kodovsky, IEEE TIFS 2012; Kodovsky, Fridrich and Holub, IEEE TIFS 2012.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sparsegan.data.workers import get_worker_options
from sparsegan.runs.records import compute_checksum
from sparsegan.utils.errors import import_optional_dependency
from sparsegan.utils.files import write_atomically
from sparsegan.utils.progress import track_progress

FEATURE_SETS = ("srm", "srmq1", "spam")  # 34,671, 12,753 and 686 features
# Each SRM residual class: sealwatch's function and key, the filter's central coefficient, and the
# quantization steps.
_SRM_RESIDUALS = (
    ("all1st", "f1", 1, (1, 2)),
    ("all2nd", "f2", 2, (1, 1.5, 2)),
    ("all3rd", "f3", 3, (1, 1.5, 2)),
    ("all3x3", "f3x3", 4, (1, 1.5, 2)),
    ("all5x5", "f5x5", 12, (1, 1.5, 2)),
)


def _count_cooccurrences(residuals: np.ndarray, direction: str, threshold: int) -> np.ndarray:
    """Return the normalized histogram of four adjacent residuals in [-threshold, threshold]."""
    shape = (2 * threshold + 1,) * 4
    lines = (residuals if direction == "hor" else residuals.T).astype(int) + threshold
    codes = np.ravel_multi_index([lines[:, i : lines.shape[1] - 3 + i] for i in range(4)], shape)
    return np.bincount(codes.ravel(), minlength=shape[0] ** 4).reshape(shape) / codes.size


def extract_features(plane: np.ndarray, name: str) -> np.ndarray:
    """Return the feature vector of a grayscale image `(H, W)`, as sealwatch's `extract` does."""
    sealwatch = import_optional_dependency("sealwatch", "srm")
    if name == "spam":
        return np.asarray(sealwatch.tools.flatten(sealwatch.spam.extract(plane)), np.float32)
    # `srm.extract` cannot pass `CoocN` on, and the default takes 90% of its time.
    submodels, plane = None, plane.astype(int)
    for function_name, key, coefficient, steps in _SRM_RESIDUALS:
        count_residuals = getattr(sealwatch.srm, function_name)
        for step in steps if name == "srm" else steps[:1]:
            histograms = count_residuals(plane, step * coefficient, CoocN=_count_cooccurrences)
            submodels = sealwatch.srm.post_process(histograms, key, step, submodels)
    return np.asarray(sealwatch.tools.flatten(submodels), np.float32)


class _FeatureDataset(Dataset[np.ndarray]):
    """The features of each image, cached on disk by the image's checksum."""

    def __init__(self, images: list[Tensor], name: str, cache_directory: Path) -> None:
        # Each tensor would need a file descriptor to be shared with a worker.
        self.images = [image.numpy() for image in images]
        self.name, self.cache_directory = name, cache_directory

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> np.ndarray:
        path = self.cache_directory / f"{compute_checksum(self.images[index])}.npy"
        if not path.exists():
            # The features are defined for grayscale images, so the channels are concatenated.
            features = extract_features(np.hstack(list(self.images[index])), self.name)
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.save(file, features)
        return np.load(path)


def predict_with_ensemble(
    pairs: list[Tensor], train_count: int, name: str, cache_directory: Path, seed: int
) -> np.ndarray:
    """Train on `pairs[:train_count]`, and return the other pairs' detections, bool `(N, 2)`."""
    sealwatch = import_optional_dependency("sealwatch", "srm")
    dataset = _FeatureDataset([image for pair in pairs for image in pair], name, cache_directory)
    core_count = torch.get_num_threads()  # unlike os.cpu_count, limited to the job's allocation
    worker_options = get_worker_options(core_count if core_count > 1 else 0)
    features = []
    with track_progress(f"{name} features", len(dataset)) as report_progress:
        for vector in DataLoader(dataset, None, collate_fn=np.asarray, **worker_options):
            features.append(vector)
            report_progress(len(features), "")
    cover, stego = np.stack(features[::2]), np.stack(features[1::2])
    trainer = sealwatch.ensemble_classifier.FldEnsembleTrainer(
        cover[:train_count], stego[:train_count], seed=seed, verbose=0
    )
    ensemble = trainer.train()[0]
    return np.stack([ensemble.predict(x[train_count:]) > 0 for x in (cover, stego)], 1)
