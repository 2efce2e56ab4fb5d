"""Derive the split of each Parquet shard from its path."""

import re
from itertools import takewhile
from pathlib import PurePosixPath

from sparsegan.data.splits import find_split_token

_COUNTED_SHARD = re.compile(r"[-_.]?\d+[-_]of[-_]\d+.*")  # as Hugging Face numbers shards
_NUMBERED_SHARD = re.compile(r"([-_.]?(part|shard|chunk)[-_.]?\d+.*|[-_.]?\d+(\.\w+)*)$")


def group_shards(names: list[str]) -> dict[str, str]:
    """Return the split of each relative path in `names`, or nothing if they are one dataset.

    Shards of `test` and `test_corrupted`, or of `clean/test` and `fog/test`, are different splits.

    >>> list(group_shards(["data/test-0-of-1.parquet", "data/test_fog-0-of-1.parquet"]).values())
    ['test', 'test_fog']
    """
    components = [_get_split_components(name) for name in names]
    has_split_names = any(map(find_split_token, names))
    are_counted = all(_COUNTED_SHARD.search(name) for name in names)
    if not has_split_names and not (are_counted and len(set(components)) > 1):
        return {}
    levels = zip(*(parts[:-1] for parts in components), strict=False)
    shared_count = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return {name: "/".join(x[shared_count:]) for name, x in zip(names, components, strict=True)}


def _get_split_components(name: str) -> tuple[str, ...]:
    """Return the components of a path up to the last that names a split, without shard numbers."""
    path = PurePosixPath(name)
    pattern = _COUNTED_SHARD if _COUNTED_SHARD.search(path.stem) else _NUMBERED_SHARD
    # A Hive partition is a directory named `column=value`.
    directories = [part.rpartition("=")[2] for part in path.parent.parts]
    parts = [part for part in (*directories, pattern.sub("", path.stem)) if part] or [path.stem]
    indices = [index for index, part in enumerate(parts) if find_split_token(part)]
    if not indices:
        return tuple(parts)
    # In `test/test-0.parquet`, the file name repeats the directory's.
    return tuple(dict.fromkeys(parts[: indices[-1] + 1]))
