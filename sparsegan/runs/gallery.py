"""Example images, stored with the run so that reports need neither the model nor the data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsegan.attacks import Attack
from sparsegan.data import ImageSet
from sparsegan.distortion.visibility import find_flip_peak
from sparsegan.engine.problem.units import format_unit_name
from sparsegan.runs.records import reconstruct_image
from sparsegan.runs.run import Run
from sparsegan.runs.schema import Record
from sparsegan.utils.errors import reraise_as_user_error
from sparsegan.utils.files import write_atomically
from sparsegan.utils.visualization import Example

GALLERY_FILE, MAX_EXAMPLE_COUNT = "gallery.npz", 8


def save_gallery(
    run: Run,
    images: ImageSet,
    model: nn.Module,
    attack: Attack,
    device: torch.device,
    annotate: Callable[[Record, Tensor], dict[str, np.ndarray]] | None = None,
) -> None:
    """Store the fooled images at evenly spaced quantiles of the perturbation size.

    Args:
        annotate: Returns `captions`, and optionally `overlays`, for a record's original and
            adversarial image `(2, C, H, W)`. Without it, the captions are the predicted classes.
    """
    fooled = run.results[run.results["status"] == "fooled"].sort_values("size", kind="stable")
    ranks = np.linspace(0, len(fooled) - 1, min(MAX_EXAMPLE_COUNT, len(fooled))).round()
    arrays: dict[str, Any] = {}
    for record in run.iter_records(set(fooled["index"].iloc[ranks.astype(int)])):
        index, original = record["index"], images[record["index"]][1]
        pair = torch.stack([original, reconstruct_image(original, record)])
        arrays[f"{index}/before"], arrays[f"{index}/after"] = pair.numpy()
        if annotate:
            arrays |= {f"{index}/{name}": x for name, x in annotate(record, pair).items()}
        classes = torch.tensor([record["label" if record["target"] is None else "target"] or 0])
        named_map = attack.compute_heat_map(model, original[None].to(device), classes.to(device))
        if named_map:
            name, heat_maps = named_map
            arrays[f"{index}/{name}"] = (heat_maps[0] * 255).round().byte().cpu().numpy()
    with write_atomically(run.directory / GALLERY_FILE) as path, path.open("wb") as file:
        np.savez(file, **arrays)


def load_gallery(run: Run) -> list[Example]:
    """Return the stored examples in the order of their perturbation size."""
    arrays_by_index: dict[int, dict[str, np.ndarray]] = {}
    path = run.directory / GALLERY_FILE
    with reraise_as_user_error(f"Cannot read {path}"), path.open("rb") as file:
        for key, array in np.load(file).items():
            index, _, name = key.partition("/")
            arrays_by_index.setdefault(int(index), {})[name] = array
    examples = [_build_example(run, *item) for item in arrays_by_index.items()]
    return sorted(examples, key=lambda example: example.size)


def _build_example(run: Run, index: int, arrays: dict[str, np.ndarray]) -> Example:
    row, original, adversarial = run.results.iloc[index], arrays.pop("before"), arrays.pop("after")
    visibility, y, x = find_flip_peak(original, adversarial)
    if "captions" in arrays:
        original_caption, adversarial_caption = arrays.pop("captions").tolist()
    else:
        original_caption, adversarial_caption = (
            f"{run.get_class_name(row[f'{prefix}prediction'])} {row[f'{prefix}confidence']:.0%}"
            for prefix in ("clean_", "")
        )
    return Example(
        original,
        adversarial,
        original_caption,
        adversarial_caption,
        row["id"],
        overlays=arrays.pop("overlays", None),
        maps=arrays,
        unit_size=(int(row["size"]), format_unit_name(run.unit)),
        visibility=visibility,
        peak_position=(y, x),
    )
