"""Read YOLO annotations: a text file per image, with `class x_center y_center width height`."""

import re
from contextlib import suppress
from pathlib import Path

from sparsegan.data.annotations.objects import ImageObjects, ObjectFile
from sparsegan.data.class_lists import read_class_list
from sparsegan.data.dataset import ImageSet
from sparsegan.data.directories import list_files
from sparsegan.data.matching import match_names
from sparsegan.data.names import parse_integer
from sparsegan.utils.errors import DataError
from sparsegan.utils.files import read_text

# The class lists of labelImg, Ultralytics and Darknet, in order of preference.
_CLASS_FILES = ("classes.txt", "data.yaml", "data.yml", "dataset.yaml", "obj.names")
_MAX_OVERSHOOT = 0.05  # of normalized values beyond [0, 1], for boxes at the image's edge


def read_yolo_objects(directory: Path, images: ImageSet) -> ObjectFile:
    """Return the objects of `images`. An image without a text file has none."""
    files = [name for name in list_files(directory)[0] if name.lower().endswith(".txt")]
    # Matching all images, not only the selected ones, tells a wrong directory from empty images.
    all_matches = match_names(images.source.ids, files, directory, "text file")
    if not any(all_matches):
        raise DataError(
            f"{directory} has no text file named after an image, such as {images.get_id(0)}. Pass "
            "--annotations a directory of YOLO text files, or a COCO JSON file."
        )
    matches = (all_matches[position] for position in images.positions)
    objects = [_read_text_file(directory / x) if x else ImageObjects([], []) for x in matches]
    return ObjectFile(directory, objects, _read_class_names(directory), is_normalized=True)


def _read_text_file(path: Path) -> ImageObjects:
    objects = ImageObjects([], [])
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        cells = re.findall(r'[^\s;|"]+', line.partition("#")[0])
        # Commas are decimal separators only if something else separates all five values.
        has_decimal_commas = len(cells) == 5 and not any(x.endswith(",") for x in cells)
        text = " ".join(cells).replace(",", "." if has_decimal_commas else " ")
        if cells := text.split():
            category_id, box = _parse_object(cells, f"{path}, line {line_number}")
            objects.category_ids.append(category_id)
            objects.boxes.append(box)
    return objects


def _parse_object(cells: list[str], origin: str) -> tuple[int, list[float]]:
    expected = "expected `class x_center y_center width height`"
    if len(cells) != 5:
        hint = " Convert polygons, keypoints and predictions to boxes." if len(cells) > 5 else ""
        raise DataError(f"{origin}: {expected}, got {len(cells)} values.{hint}")
    category_id, values = parse_integer(cells[0]), None
    with suppress(ValueError):
        values = list(map(float, cells[1:]))
    if category_id is None or values is None:
        raise DataError(f"{origin}: {expected} as numbers, got {' '.join(cells)!r}.")
    if not all(-_MAX_OVERSHOOT <= value <= 1 + _MAX_OVERSHOOT for value in values):
        raise DataError(
            f"{origin}: expected fractions of the image's size in [0, 1], got {values}."
        )
    x, y, width, height = values
    return category_id, [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _read_class_names(directory: Path) -> dict[int, str]:
    """Search `directory` and two parents, as in `dataset/labels/val` or `dataset/valid/labels`."""
    directory = directory.resolve()
    for parent in (directory, *directory.parents[:2]):
        paths = {path.name.lower(): path for path in parent.glob("*")}
        if name := next((name for name in _CLASS_FILES if name in paths), None):
            return {index: names[0] for index, names in read_class_list(paths[name]).entries}
    return {}
