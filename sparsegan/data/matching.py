"""Match image ids to the files or entries that describe those images."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sparsegan.data.images import IMAGE_SUFFIXES
from sparsegan.data.names import escape_file_name, fold_case, format_truncated_list
from sparsegan.utils.errors import DataError

ANNOTATION_DIRECTORIES = ("labels", "masks", "annotations")  # parallel to `images`
_IGNORED_DIRECTORIES = ("", ".", "..", "images", *ANNOTATION_DIRECTORIES)
_EXTENSIONS = re.compile(f"({'|'.join(map(re.escape, (*IMAGE_SUFFIXES, '.txt')))})*$")
# The endings with which Cityscapes, CamVid and others distinguish a label map from its image.
_ROLE_SUFFIX = re.compile(r"[_.-](mask|labels?|seg|gt|l|leftimg8bit|gtfine_labeltrainids)$")


class _ParsedName(NamedTuple):
    name: str
    directories: list[str]  # innermost first
    stem: str
    extensions: str


def _parse_name(name: str) -> _ParsedName:
    *directories, file = fold_case(escape_file_name(name)).replace("\\", "/").split("/")
    stem = _EXTENSIONS.sub("", file)
    directories = [x for x in reversed(directories) if x not in _IGNORED_DIRECTORIES]
    return _ParsedName(name, directories, stem, file[len(stem) :])


def _rank_match(image: _ParsedName, other: _ParsedName) -> tuple[int, ...] | None:
    """Return None unless one path ends with the other. A closer match has a higher rank."""
    pairs = list(zip(image.directories, other.directories, strict=False))
    if any(first != second for first, second in pairs):
        return None
    has_extension = other.extensions.startswith(image.extensions)
    return len(pairs), -len(other.directories), has_extension, other.extensions == image.extensions


def match_names(
    image_ids: Sequence[str],
    names: Iterable[str],
    origin: object,
    noun: str,
    *,
    allow_role_suffix: bool = False,
) -> list[str | None]:
    """Return the member of `names` for each image, or None.

    Letter case, extensions and leading directories may differ.

    Args:
        image_ids: Relative paths, or indices.
        names: The paths of the annotation files, or the file names in an annotation file.
        origin: The directory or file of `names`, for error messages.
        noun: What a name stands for, for error messages.
        allow_role_suffix: Also match `a_mask.png` to `a.jpg`, if no name has the stem `a`.
    """
    by_stem: dict[str, list[_ParsedName]] = {}
    by_base: dict[str, list[_ParsedName]] = {}
    for parsed in map(_parse_name, names):
        by_stem.setdefault(parsed.stem, []).append(parsed)
        if allow_role_suffix:
            by_base.setdefault(_ROLE_SUFFIX.sub("", parsed.stem), []).append(parsed)
    matches, ids_by_name = list[str | None](), dict[str, str]()
    for image in map(_parse_name, image_ids):
        candidates = by_stem.get(image.stem) or by_base.get(_ROLE_SUFFIX.sub("", image.stem), [])
        ranks = [(rank, x.name) for x in candidates if (rank := _rank_match(image, x))]
        best = [name for rank, name in ranks if rank == max(ranks)[0]]
        if len(best) > 1:
            listed = format_truncated_list(best, 3)
            raise DataError(f"{origin} has {len(best)} {noun}s for {image.name}: {listed}.")
        if best and (other_id := ids_by_name.setdefault(best[0], image.name)) != image.name:
            raise DataError(f"The {noun} {best[0]} matches both {other_id} and {image.name}.")
        matches.append(best[0] if best else None)
    return matches


def require_matches(
    image_ids: Sequence[str], matches: Sequence[str | None], origin: object, noun: str
) -> list[str]:
    """Return `matches`, or raise for the first image that has none."""
    if None in matches:
        raise DataError(f"{origin} has no {noun}s for {image_ids[matches.index(None)]}.")
    return [name for name in matches if name is not None]
