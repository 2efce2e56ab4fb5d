"""Bounding boxes from any format, with their categories mapped to the model's classes."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegan.data.annotations.base import Annotations, convert_to_tensor, get_dataset_annotation
from sparsegan.data.annotations.frames import Frame, Size, read_frame, require_frame, resolve_frames
from sparsegan.data.classes import COCO_PLACEHOLDERS, ClassMapping
from sparsegan.data.dataset import ImageSet
from sparsegan.utils.errors import DataError

log = logging.getLogger("sparsegan")


class ImageObjects(NamedTuple):
    boxes: list[list[float]]  # xyxy
    category_ids: list[int]
    size: Size | None = None  # of the image, if the file declares it


@dataclass
class ObjectFile:
    """The contents of an annotation file or directory, for the selected images.

    Attributes:
        category_names: By category id. Empty if the annotations name none.
        has_indices: The ids count from 0 without gaps. COCO's are arbitrary.
        is_normalized: The boxes are fractions of the image's sides, not pixels.
    """

    path: Path
    objects: list[ImageObjects]
    category_names: dict[int, str]
    has_indices: bool = True
    is_normalized: bool = False


class FileObjects(Annotations):
    """Each item has `boxes` `(M, 4)`, as xyxy pixels, and `labels` `(M,)`."""

    def __init__(
        self, images: ImageSet, classes: ClassMapping, file: ObjectFile, orientation: str | None
    ) -> None:
        super().__init__(images, classes)
        self.file, self.class_indices = file, _map_categories(file, classes)
        if not classes.class_list:
            for category_id, index in self.class_indices.items():
                self.class_names[index] = file.category_names.get(category_id, str(index))
        self.frames = resolve_frames(images, [x.size for x in file.objects], orientation, file.path)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        objects, frame = self.file.objects[index], require_frame(self.frames[index])
        boxes = torch.tensor(objects.boxes, dtype=torch.float64).view(-1, 4)
        if self.file.is_normalized:
            boxes = boxes * torch.tensor(frame.stored_size * 2)
        labels = torch.tensor([self.class_indices[x] for x in objects.category_ids]).long()
        origin = f"{self.file.path}, {self.images.get_id(index)}"
        return _transform_objects(boxes, labels, frame, self.images, origin)


class DatasetObjects(Annotations):
    """The objects in a user's Dataset, in torchvision's format. Labels are class indices."""

    def __init__(self, images: ImageSet, classes: ClassMapping) -> None:
        super().__init__(images, classes)
        self.classes = replace(classes, labels_are_indices=True)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        target, origin = get_dataset_annotation(self.images, index)
        expected = "a dict of `boxes` (M x 4, xyxy) and `labels` (M)"
        if not (hasattr(target, "keys") and {"boxes", "labels"} <= set(target.keys())):
            raise DataError(f"{origin}: expected {expected}, got {type(target).__name__}.")
        boxes = target["boxes"]
        if isinstance(boxes, tv_tensors.BoundingBoxes):
            boxes = convert_bounding_box_format(boxes, new_format=tv_tensors.BoundingBoxFormat.XYXY)
        boxes, labels = (convert_to_tensor(x, origin, expected) for x in (boxes, target["labels"]))
        if labels.ndim != 1 or ((len(labels) or boxes.numel()) and boxes.shape != (len(labels), 4)):
            raise DataError(f"{origin}: expected {expected}, got {boxes.shape} and {labels.shape}.")
        indices = self.classes.map_labels(list(map(str, labels.tolist()))) if len(labels) else []
        boxes, labels = boxes.double().view(-1, 4), torch.tensor(indices).long()
        return _transform_objects(
            boxes, labels, read_frame(self.images, index), self.images, origin
        )


def _transform_objects(
    boxes: Tensor, labels: Tensor, frame: Frame, images: ImageSet, origin: str
) -> dict[str, Tensor]:
    """Clip the boxes to the preprocessed image, and drop those that are empty then."""
    is_inside = (boxes[:, :2] <= torch.tensor(frame.stored_size)) & (boxes[:, 2:] >= 0)
    is_valid = (boxes[:, 2:] >= boxes[:, :2]).all(1) & is_inside.all(1) & boxes.isfinite().all(1)
    if not is_valid.all():
        raise DataError(
            f"{origin}: the box with the corners {boxes[~is_valid][0].tolist()} has a negative "
            f"size, or lies outside the image of size {frame.stored_size}."
        )
    if len(boxes) and boxes.max() <= 1 < min(frame.size) / 8:
        raise DataError(f"{origin}: expected boxes in pixels, got only values up to 1.")
    boxes = frame.compute_geometry(images).transform_boxes(frame.rotate_boxes(boxes)).float()
    is_visible = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return {"boxes": boxes[is_visible], "labels": labels[is_visible]}


def _map_categories(file: ObjectFile, classes: ClassMapping) -> dict[int, int]:
    """Return the model's class index by category id, for at least the categories in use."""
    ids = sorted({x for objects in file.objects for x in objects.category_ids})
    names, has_offset = file.category_names, classes.labels_are_indices
    if names and (unknown := set(ids) - names.keys()):
        raise DataError(f"{file.path} uses the category {min(unknown)}, which has no name.")
    hint = "or --label_offset, which is added to the ids (0 if they are the model's indices)."
    if has_offset:
        labels = list(map(str, ids))
    elif names and classes.class_list:
        labels = [names[category_id] for category_id in ids]
    elif len(names) == classes.count:
        if not file.has_indices:
            log.info("The model has no class names. Using the categories in order of their ids.")
        return {category_id: index for index, category_id in enumerate(sorted(names))}
    elif names or not file.has_indices:
        raise DataError(
            f"{file.path} names {len(names)} categories, and the model has {classes.count} unnamed "
            f"classes. Pass --classes with the model's class names (a file, or coco), {hint}"
        )
    elif set(classes.get_names()) & set(COCO_PLACEHOLDERS):
        raise DataError(
            f"{file.path} has no class names, and the model's classes include unused indices. Add "
            f"a classes.txt with the names of the annotations' classes, {hint}"
        )
    else:
        labels, classes = list(map(str, ids)), replace(classes, labels_are_indices=True)
    return dict(zip(ids, classes.map_labels(labels) if ids else [], strict=True))
