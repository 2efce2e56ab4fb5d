"""Dispatch a task and an annotation path to the reader of that format."""

from pathlib import Path

from sparsegan.config import Task
from sparsegan.data.annotations.base import Annotations
from sparsegan.data.annotations.coco import read_json_objects
from sparsegan.data.annotations.label_maps import DatasetLabelMaps, FileLabelMaps
from sparsegan.data.annotations.objects import DatasetObjects, FileObjects
from sparsegan.data.annotations.pairs import DatasetPairs, FilePairs
from sparsegan.data.annotations.vectors import ColumnVectors, DatasetVectors
from sparsegan.data.annotations.yolo import read_yolo_objects
from sparsegan.data.classes import ClassMapping
from sparsegan.data.dataset import ImageSet
from sparsegan.data.layout import VECTOR_TASKS
from sparsegan.utils.errors import ConfigError, DataError

_FORMATS = {
    Task.DETECTION: "a COCO JSON file or a directory of YOLO text files",
    Task.SEGMENTATION: "a directory of label maps",
    Task.EMBEDDING: "a CSV file of pairs",
}


def load_annotations(
    task: Task,
    images: ImageSet,
    path: str | Path | None,
    classes: ClassMapping,
    orientation: str | None = None,
    ignore_index: int | None = None,
) -> Annotations | None:
    """Read and validate the annotations of `images`, or return None if they have none.

    Args:
        task: Selects the formats.
        images: Their source must have been opened for `task`.
        path: The value of --annotations. If None, label columns or a Dataset's items are used.
        classes: The model's classes, with --classes and --label_offset applied.
        orientation: "stored" or "displayed": the frame of annotations of EXIF-rotated images.
        ignore_index: A value in label maps that is converted to `IGNORE_INDEX`.
    """
    annotations: Annotations | None = None
    if path is not None:
        path = Path(path).expanduser()
        annotations = _read_files(task, images, path, classes, orientation, ignore_index)
    elif images.source.dataset_annotations is not None:
        annotations = _read_dataset(task, images, classes, ignore_index)
    elif images.source.label_columns:
        annotations = ColumnVectors(images, classes, task)
    if annotations is not None:
        annotations.compute_digest()  # reads every annotation, so that errors precede the run
    return annotations


def _read_files(
    task: Task,
    images: ImageSet,
    path: Path,
    classes: ClassMapping,
    orientation: str | None,
    ignore_index: int | None,
) -> Annotations:
    if task not in _FORMATS:
        raise ConfigError(
            f"--annotations is for detection, segmentation and embeddings, got the task {task}. "
            "Pass a label file as --data, and its columns as --label_column."
        )
    if not path.exists():
        raise DataError(f"There are no annotations at {path}.")
    if task == Task.DETECTION and path.is_dir():
        return FileObjects(images, classes, read_yolo_objects(path, images), orientation)
    if task == Task.DETECTION and path.suffix.lower() == ".json":
        return FileObjects(images, classes, read_json_objects(path, images.get_ids()), orientation)
    if task == Task.SEGMENTATION and path.is_dir():
        return FileLabelMaps(images, classes, ignore_index, path, orientation)
    if task == Task.EMBEDDING and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return FilePairs(images, classes, path)
    raise DataError(f"--annotations must be {_FORMATS[task]} for {task}, got {path}.")


def _read_dataset(
    task: Task, images: ImageSet, classes: ClassMapping, ignore_index: int | None
) -> Annotations:
    if task in VECTOR_TASKS:
        return DatasetVectors(images, classes, task)
    if task == Task.SEGMENTATION:
        return DatasetLabelMaps(images, classes, ignore_index)
    return (DatasetObjects if task == Task.DETECTION else DatasetPairs)(images, classes)
