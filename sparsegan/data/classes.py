"""Map the data's labels to the model's class indices."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from sparsegan.data.class_lists import ClassList, make_ordered_class_list, read_class_list
from sparsegan.data.columns import MULTI_LABEL_MESSAGE
from sparsegan.data.names import (
    fold_case,
    format_truncated_list,
    normalize_class_name,
    parse_integer,
)
from sparsegan.data.source import Source
from sparsegan.utils.errors import DataError

log = logging.getLogger("sparsegan")
CIFAR10_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship",
                   "truck"]  # fmt: skip
COCO_PLACEHOLDERS = ("__background__", "N/A")  # the names of unused category ids
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_IMAGENET_CLASS_COUNTS = (1000, 1001)  # with 1001, class 0 is the background


@cache
def _load_imagenet_classes(count: int) -> ClassList:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    names = [["background"]] if count == 1001 else []
    names += [[info.index_to_description(i), id_] for i, id_ in enumerate(info.label_names())]
    return ClassList(list(enumerate(names)), "imagenet", is_positional=True)


def get_imagenet_names(count: int) -> list[str] | None:
    if count not in _IMAGENET_CLASS_COUNTS:
        return None
    return [names[0] for _, names in _load_imagenet_classes(count).entries]


def _get_coco_names(count: int) -> list[str]:
    """Return COCO's 80 classes or, if `count` is 91, the name of each category id."""
    from torchvision.models.detection import RetinaNet_ResNet50_FPN_Weights

    names = RetinaNet_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return [name for name in names if count == len(names) or name not in COCO_PLACEHOLDERS]


@dataclass
class ClassMapping:
    """Maps labels, which are integers or names, to the indices of a model's `count` classes."""

    count: int
    class_list: ClassList | None = None
    is_user_defined: bool = False  # `class_list` is from --classes, not from the model
    labels_are_indices: bool = False  # even if the class names are integers too
    offset: int = 0  # added to integer labels
    label_names: Sequence[str] = ()  # the names that integer labels index

    @cached_property
    def _indices_by_name(self) -> dict[str, set[int]]:
        """The classes that each name matches. With --classes, a full name overrides a synonym."""
        full_names: dict[str, set[int]] = {}
        synonyms: dict[str, set[int]] = {}
        for index, names in self.class_list.entries if self.class_list else ():
            full_names.setdefault(normalize_class_name(names[0]), set()).add(index)
            for name in names:
                # ImageNet's format is `n01440764 tench, Tinca tinca`.
                text = _WORDNET_ID.sub("", name)
                for synonym in (name, text, *text.split(","), *_WORDNET_ID.findall(name)):
                    synonyms.setdefault(normalize_class_name(synonym), set()).add(index)
        return synonyms | full_names if self.is_user_defined else synonyms

    def find_matches(self, label: str) -> set[int]:
        matches = self._indices_by_name.get(normalize_class_name(label), set())
        if not matches and (wordnet_id := _WORDNET_ID.match(label)):
            return self._indices_by_name.get(wordnet_id[0], set())
        return matches

    def are_class_indices(self, labels: Sequence[str]) -> bool:
        """Return whether all labels are integers, and those are not the names of classes."""
        are_names = (any if self.is_user_defined else all)(map(self.find_matches, labels))
        are_integers = None not in map(parse_integer, labels)
        return are_integers and (self.labels_are_indices or not are_names)

    def map_labels(self, labels: Sequence[str]) -> list[int]:
        """Return the class index of each label."""
        distinct = sorted(dict.fromkeys(labels), key=lambda label: parse_integer(label) is not None)
        names = {label: self.get_label_name(label) for label in distinct}
        if self.are_class_indices(list(names.values())):
            indices = {label: (parse_integer(x) or 0) + self.offset for label, x in names.items()}
        else:
            non_integers = [label for label in labels if parse_integer(names[label]) is None]
            if 0 < len(non_integers) < len(labels) / 2 and not self.find_matches(non_integers[0]):
                raise DataError(f"Most labels are class indices, but {non_integers[0]!r} is not.")
            indices = {label: self._find_class_index(name) for label, name in names.items()}
        low, high = min(indices.values()), max(indices.values())
        if low < 0 or high >= self.count:
            message = f"Expected labels in [0, {self.count - 1}], got [{low}, {high}]."
            if high - low < self.count and not self.offset:
                offset = -low if low < 0 else self.count - 1 - high
                message += f" If they start at {-offset}, pass --label_offset {offset}."
            raise DataError(message)
        return [indices[label] for label in labels]

    def get_label_name(self, label: str) -> str:
        index = parse_integer(label)
        is_valid = index is not None and 0 <= index < len(self.label_names)
        return self.label_names[index or 0] if is_valid else label

    def _find_class_index(self, label: str) -> int:
        matches = self.find_matches(label)
        if len(matches) == 1:
            return min(matches)
        tokens = re.split(r"\s*[|;, ]\s*", label)
        if not matches and len(tokens) > 1 and all(map(self.find_matches, tokens)):
            raise DataError(f"The label {label!r} names several classes. {MULTI_LABEL_MESSAGE}")
        message = f"The label {label!r} matches {len(matches) or 'none'} of"
        if self.is_user_defined and self.class_list:
            raise DataError(f"{message} the classes of {self.class_list.origin}.")
        may_be_imagenet = self.count in _IMAGENET_CLASS_COUNTS and not self.class_list
        raise DataError(
            f"{message} the model's classes. Pass --classes a file that lists them in order, or "
            f"`sorted` for ImageFolder's order{' or `imagenet`' if may_be_imagenet else ''}."
        )

    def get_names(self) -> list[str]:
        """Return the name of each class, or its index if it has none."""
        entries = reversed(self.class_list.entries if self.class_list else [])
        names_by_index = {index: names[0] for index, names in entries}
        return [names_by_index.get(index, str(index)) for index in range(self.count)]


def build_class_mapping(
    source: Source,
    count: int,
    names: Sequence[str] | None = None,
    classes_spec: str | None = None,
    offset: int | None = None,
) -> ClassMapping:
    """Return the mapping from the labels of `source` to a model's classes.

    Args:
        source: The data.
        count: The model's number of classes.
        names: The model's class names.
        classes_spec: The value of --classes.
        offset: The value of --label_offset. If None, labels from 1 to `count` get -1.
    """
    labels = sorted(set(source.sample_labels()[1]))
    data_names = source.class_names or labels
    class_list = make_ordered_class_list(names, "the model") if names else None
    if source.preprocessed:
        return ClassMapping(count, class_list, labels_are_indices=True)
    if classes_spec:
        class_list = _validate_class_list(load_class_list(classes_spec, data_names, count), count)
    elif count in _IMAGENET_CLASS_COUNTS and any(map(_WORDNET_ID.match, data_names)):
        if not any(map(_WORDNET_ID.match, names or ())):
            class_list = _load_imagenet_classes(count)
    elif count == 10 and set(map(normalize_class_name, data_names)) == set(CIFAR10_CLASSES):
        class_list = class_list or make_ordered_class_list(CIFAR10_CLASSES, "CIFAR-10")
    mapping = ClassMapping(count, class_list, is_user_defined=bool(classes_spec))
    if offset is None and source.class_names:
        _map_labels_by_name(mapping, source.class_names, labels)
    elif offset is None and labels and mapping.are_class_indices(labels):
        integers = [parse_integer(label) or 0 for label in labels]
        if (min(integers), max(integers)) == (1, count):
            log.info("The labels range from 1 to %d. Using --label_offset -1.", count)
            offset = -1
    mapping.offset = offset or 0
    mapping.labels_are_indices |= offset is not None
    return mapping


def load_class_list(spec: str, data_names: Sequence[str], count: int) -> ClassList:
    path = Path(spec).expanduser()
    match None if path.is_file() else fold_case(spec):
        case "sorted":
            return make_ordered_class_list(sorted(set(data_names)), "--classes sorted")
        case "cifar10":
            return make_ordered_class_list(CIFAR10_CLASSES, "--classes cifar10")
        case "coco":
            return make_ordered_class_list(_get_coco_names(count), "--classes coco")
        case "imagenet":
            return _load_imagenet_classes(count)
    return read_class_list(path)


def _validate_class_list(class_list: ClassList, count: int) -> ClassList:
    """Return `class_list` with indices from 0, or raise if it does not fit `count` classes."""
    entries, origin = class_list.entries, class_list.origin
    if not entries:
        raise DataError(f"{origin} needs labelled data.")
    low, high = min(index for index, _ in entries), max(index for index, _ in entries)
    if (low, high) == (1, count):
        return replace(class_list, entries=[(index - 1, names) for index, names in entries])
    if class_list.is_positional and len(entries) != count:
        examples = format_truncated_list((names[0] for _, names in entries), 3)
        raise DataError(
            f"{origin} lists {len(entries)} classes ({examples}), but the model has {count}. Pass "
            "--classes a file with exactly the model's classes."
        )
    if low < 0 or high >= count:
        raise DataError(f"{origin}: expected indices in [0, {count - 1}], got [{low}, {high}].")
    return class_list


def _map_labels_by_name(mapping: ClassMapping, names: list[str], labels: list[str]) -> None:
    """Make `mapping` resolve integer labels through the data's class `names`, as in ImageFolder.

    If the model has as many classes but not these names, the labels remain class indices.
    """
    has_same_count = len(names) == mapping.count
    if has_same_count and not mapping.class_list:
        mapping.class_list = make_ordered_class_list(names, "the data")
        mapping.labels_are_indices = True
    elif labels:
        try:
            replace(mapping, label_names=names).map_labels(labels)
            mapping.label_names = names
        except DataError as error:
            if mapping.is_user_defined:
                raise
            if not has_same_count:
                raise DataError(
                    f"The data has {len(names)} classes and the model {mapping.count}. {error} If "
                    "the data's class indices are the model's, pass --label_offset 0."
                ) from None
