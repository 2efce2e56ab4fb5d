"""Exclude the images that a model was hardened on from its evaluation.

`harden` stores a checksum of each such image with the weights. It covers the decoded pixels, so
it does not depend on the file's name, its lossless format or the model's preprocessing.
"""

import base64
import hashlib
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from sparsegan.config import Selection
from sparsegan.data import ImageDecodeError, ImageSet, select_indices
from sparsegan.data.crops import select_subset
from sparsegan.data.images import decode_image
from sparsegan.data.source import Item
from sparsegan.utils.errors import DataError, ModelSetupError, UserError
from sparsegan.utils.weights import HARDENED_WEIGHTS_FILE, find_weights, read_weights_metadata

CHECKSUMS_KEY = "training_checksums"  # in the metadata of a weight file
CHECKSUM_DTYPE, UNREADABLE_CHECKSUM = np.dtype("<u8"), 0
IMAGES_PER_CHUNK, THREAD_COUNT = 256, 8


def compute_image_checksums(images: ImageSet) -> np.ndarray:
    """Return a 64-bit checksum for each image, or `UNREADABLE_CHECKSUM`."""
    source = images.source

    def compute_checksum(item: Item) -> int:
        try:
            image = decode_image(item, bits=source.bits).convert("RGB")
        except ImageDecodeError:
            return UNREADABLE_CHECKSUM
        content = repr(image.size).encode() + image.tobytes()
        return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())

    checksums: list[int] = []
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for start in range(0, len(images), IMAGES_PER_CHUNK):
            items = []  # read here, since a source's cache of blocks is not thread-safe
            for position in images.positions[start : start + IMAGES_PER_CHUNK]:
                try:
                    items.append(source.items[position])
                except ImageDecodeError:
                    items.append(b"")
            is_encoded = isinstance(items[0], Path | bytes)
            checksums += (pool.map if is_encoded else map)(compute_checksum, items)
    return np.array(checksums, CHECKSUM_DTYPE)


def encode_checksums(checksums: np.ndarray) -> str:
    """Return the value to store under `CHECKSUMS_KEY`. It is sorted, so it reveals no order."""
    distinct = np.unique(checksums[checksums != UNREADABLE_CHECKSUM])
    return base64.b64encode(distinct.astype(CHECKSUM_DTYPE).tobytes()).decode()


def find_weights_file(model: object, weights: str | None) -> Path | None:
    """Return the safetensors file that `--model` and `--weights` resolve to, if any."""
    if weights:
        path = Path(weights).expanduser()
        path = path / HARDENED_WEIGHTS_FILE if path.is_dir() else path
    elif isinstance(model, str):
        try:
            path = find_weights(model, "classifier")
        except UserError, OSError:  # a spec of another kind
            return None
    else:
        return None
    return path if path.suffix.lower() == ".safetensors" and path.is_file() else None


def read_training_checksums(weights_path: Path | None) -> np.ndarray:
    """Return the checksums in a weight file. The array is empty if it has none."""
    try:
        encoded = read_weights_metadata(weights_path).get(CHECKSUMS_KEY, "") if weights_path else ""
        return np.frombuffer(base64.b64decode(encoded, validate=True), CHECKSUM_DTYPE)
    except (SafetensorError, TypeError, ValueError) as error:
        raise ModelSetupError(
            f"Cannot read {CHECKSUMS_KEY} from {weights_path}: {error}"
        ) from error


def find_overlap(images: ImageSet, training_checksums: np.ndarray) -> np.ndarray:
    """Return a boolean mask of the readable images whose checksum is in `training_checksums`."""
    checksums = compute_image_checksums(images)
    return np.isin(checksums, training_checksums) & (checksums != UNREADABLE_CHECKSUM)


def _extend_selection(
    images: ImageSet, selection: Selection, limit: int, training_checksums: np.ndarray
) -> tuple[ImageSet, np.ndarray]:
    """Return the smallest selection with `limit` unseen images, or all, and its overlap mask."""
    is_seen: dict[int, bool] = {}  # by position

    def select_positions(count: int) -> list[int]:
        positions = select_indices(images.source, replace(selection, limit=count), verbose=False)
        unchecked = [position for position in positions if position not in is_seen]
        overlap = find_overlap(replace(images, positions=unchecked), training_checksums)
        is_seen.update(zip(unchecked, overlap.tolist(), strict=True))
        return positions

    def count_unseen(count: int) -> int:
        return sum(not is_seen[position] for position in select_positions(count))

    upper_bound = limit
    while count_unseen(upper_bound) < limit and upper_bound < len(images.source.ids):
        upper_bound *= 2
    positions = select_positions(bisect_left(range(upper_bound), limit, limit, key=count_unseen))
    return replace(images, positions=positions), np.array([is_seen[x] for x in positions])


def exclude_training_images(
    weights_path: Path | None, images: ImageSet, selection: Selection | None = None
) -> ImageSet:
    """Return `images` without those that the weights were hardened on or selected by.

    If any are removed, the result's `source.warnings` reports the count.

    Args:
        weights_path: From `find_weights_file`.
        images: The selected images.
        selection: The options that selected `images`, which must then have no labels yet. Its
            `limit` counts only the images that remain.

    Raises:
        DataError: If no image is left.
    """
    training_checksums = read_training_checksums(weights_path)
    if not len(training_checksums):
        return images
    is_seen = find_overlap(images, training_checksums)
    if not is_seen.any():
        return images
    if selection and selection.limit:
        images, is_seen = _extend_selection(images, selection, selection.limit, training_checksums)
    if is_seen.all():
        raise DataError(
            f"{weights_path} was trained on all {len(images):,} selected images, so its accuracy "
            "on them would be overstated. Pass --data with other images."
        )
    warning = (
        f"{is_seen.sum():,} of {len(images):,} images are excluded because the model was hardened "
        "on them."
    )
    source = replace(images.source, warnings=[*images.source.warnings, warning])
    return select_subset(replace(images, source=source), np.flatnonzero(~is_seen).tolist())
