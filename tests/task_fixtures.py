"""Models of each task, which a known number of pixels fools. See `KnownSizeModel`."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from run_fixtures import KnownSizeModel, make_indexed_images

from sparsegan.criteria import Criterion

MIN_SIZES = [1, 2, 4, 4]
BOXES = [[1.0, 1, 5, 5], [6, 6, 11, 11]]


class TaskModel(KnownSizeModel):
    def __init__(self):
        super().__init__(MIN_SIZES)

    def compute_margin(self, images):
        """Return `min_size - 0.5`, minus 1 for each white pixel below the top row."""
        return super().forward(images)[:, 0]

    def compute_progress(self, images):
        """Return 0 for a clean image, and more than 1 from its minimum size on."""
        total = images[:, 0, 1:].sum((1, 2))
        return total / (self.compute_margin(images) + total)


class Detector(TaskModel):
    """Object 0 vanishes at the image's minimum size, and object 1 already at one pixel."""

    def forward(self, images):
        logits = torch.stack([self.compute_margin(images), 0.5 - images[:, 0, 1:].sum((1, 2))], 1)
        boxes = torch.tensor(BOXES).expand(len(images), -1, -1)
        return {"boxes": boxes, "scores": logits.sigmoid().diag_embed()}


class Segmenter(TaskModel):
    """The upper half is class 1 until the image is fooled, and the lower half is always class 0."""

    def forward(self, images):
        logits = torch.zeros(len(images), 2, 12, 12)
        logits[:, 1, :6], logits[:, 0, 6:] = self.compute_margin(images)[:, None, None], 200
        return logits


class Embedder(TaskModel):
    def forward(self, images):
        angles = self.compute_progress(images).clamp(max=2) * math.pi / 3
        return torch.stack([angles.cos(), angles.sin()], 1)


class Tagger(TaskModel):
    def forward(self, images):
        return torch.stack([self.compute_margin(images), torch.full((len(images),), -200.0)], 1)


class Regressor(TaskModel):
    def forward(self, images):
        return self.compute_progress(images)[:, None]


@dataclass(kw_only=True)
class Overshoot(Criterion):
    limit: float = 5

    def compute_margin(self, outputs, reference):
        return self.limit - (outputs - reference)[:, 0]


def save_task_data():
    """Write images/, and their annotations as coco.json, maps/ and columns.csv."""
    for name in ("images", "maps"):
        Path(name).mkdir()
    label_map = torch.zeros(12, 12, dtype=torch.uint8)
    label_map[:6] = 1
    names = [f"{index}.png" for index in range(len(MIN_SIZES))]
    for name, image in zip(names, make_indexed_images(len(names)), strict=True):
        Image.fromarray(image[0].numpy()).save(f"images/{name}")
        Image.fromarray(label_map.numpy()).save(f"maps/{name}")
    coco = {
        "images": [
            {"id": i, "file_name": x, "width": 12, "height": 12} for i, x in enumerate(names)
        ],
        "categories": [{"id": 0, "name": "<b>cat"}, {"id": 1, "name": "dog"}],
        "annotations": [
            {"image_id": index, "category_id": label, "bbox": [x, y, right - x, bottom - y]}
            for index in range(len(names))
            for label, (x, y, right, bottom) in enumerate(BOXES)
        ],
    }
    Path("coco.json").write_text(json.dumps(coco))
    Path("classes.txt").write_text("<b>cat\ndog\n")
    rows = [f"images/{name},1,0,0" for name in names]
    Path("columns.csv").write_text("\n".join(["file,wet,torn,angle", *rows]))
