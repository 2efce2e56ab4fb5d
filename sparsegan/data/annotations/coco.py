"""Read boxes from COCO JSON, or from JSON with a list of `boxes` and `labels` per image."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from sparsegan.data.annotations.frames import Size
from sparsegan.data.annotations.objects import ImageObjects, ObjectFile
from sparsegan.data.matching import match_names, require_matches
from sparsegan.data.names import parse_integer
from sparsegan.utils.errors import DataError, reraise_as_user_error
from sparsegan.utils.files import read_json

_FORMATS = "Expected COCO JSON, with `images`, `annotations` and `categories`."


def read_json_objects(path: Path, image_ids: list[str]) -> ObjectFile:
    """Return the objects of `image_ids`. Crowd regions are not objects."""
    content = read_json(path)
    if not (isinstance(content, dict) and isinstance(content.get("images"), list)):
        raise DataError(f"{path} has no list `images`. {_FORMATS}")
    is_coco = "annotations" in content or "categories" in content
    with reraise_as_user_error(f"{path} has a missing or invalid field", _FORMATS, DataError):
        entries = content["images"]
        files = [str(x["file_name"] if "file_name" in x or is_coco else x["file"]) for x in entries]
        matches = match_names(image_ids, files, path, "annotated image")
        entries_by_file = dict(zip(files, entries, strict=True))
        selected_files = require_matches(image_ids, matches, path, "annotation")
        selected = [entries_by_file[name] for name in selected_files]
        if is_coco:
            names = {_parse_id(x["id"]): str(x["name"]) for x in content.get("categories", [])}
            return ObjectFile(path, _read_coco(content, selected, path), names, has_indices=False)
        objects = [_read_box_lists(entry) for entry in selected]
        return ObjectFile(path, objects, dict(enumerate(map(str, content.get("classes", [])))))


def _read_coco(content: Any, selected: list[Any], path: Path) -> list[ImageObjects]:
    known_ids = {_normalize_id(entry["id"]) for entry in content["images"]}
    if len(known_ids) < len(content["images"]):
        raise DataError(f"{path} has several images with the same `id`.")
    annotations = defaultdict(list)
    for annotation in content["annotations"]:
        if (image_id := _normalize_id(annotation["image_id"])) not in known_ids:
            raise DataError(f"{path} annotates the image_id {image_id}, which is not in `images`.")
        if not int(annotation.get("iscrowd") or 0):
            annotations[image_id].append(annotation)
    objects = []
    for entry in selected:
        members = annotations[_normalize_id(entry["id"])]
        xywh_boxes = (map(float, annotation["bbox"]) for annotation in members)
        boxes = [[x, y, x + w, y + h] for x, y, w, h in xywh_boxes]
        category_ids = [_parse_id(annotation["category_id"]) for annotation in members]
        objects.append(ImageObjects(boxes, category_ids, _get_size(entry)))
    return objects


def _read_box_lists(entry: Any) -> ImageObjects:
    pairs = list(zip(entry["boxes"], entry["labels"], strict=True))
    boxes = [[x1, y1, x2, y2] for x1, y1, x2, y2 in (map(float, box) for box, _ in pairs)]
    return ImageObjects(boxes, [_parse_id(label) for _, label in pairs], _get_size(entry))


def _get_size(entry: Any) -> Size | None:
    width, height = (round(float(entry.get(key) or 0)) for key in ("width", "height"))
    return (width, height) if width and height else None


def _normalize_id(value: Any) -> int | str:
    """Exporters write the same id as 7, 7.0 or "7"."""
    integer = parse_integer(str(value))
    return str(value) if integer is None else integer


def _parse_id(value: Any) -> int:
    return int(_normalize_id(value))
