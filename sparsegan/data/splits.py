"""Select a split by its name or by its purpose."""

import logging
import re
from collections.abc import Iterable

from sparsegan.data.names import find_column, format_truncated_list
from sparsegan.utils.errors import DataError

log = logging.getLogger("sparsegan")
ALL_SPLITS = "all"
SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test",
                 "val": "val", "valid": "val", "validation": "val", "dev": "val"}  # fmt: skip
_SPLITS_BY_PURPOSE = {"train": ("train",), "test": ("test", "val")}  # in order of preference


def tokenize_name(name: str) -> list[str]:
    """Return the lower-case tokens: "x" and "test" for each of x_test, test-x, testX and Xtest."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])|^([xXyY])(?=train|test|val)", r"\1 ", name)
    return re.findall(r"[^\W_]+", separated.lower())


def find_split_token(name: str) -> str | None:
    return next((token for token in tokenize_name(name) if token in SPLIT_ALIASES), None)


def select_split(
    splits: Iterable[str], requested: str | None, purpose: str, origin: object
) -> str | None:
    """Return the `requested` split, else the default for `purpose`, or None if there are none."""
    names = sorted(set(splits))
    if not names:
        if requested not in (None, ALL_SPLITS):
            raise DataError(f"{origin} has no splits. Omit --split {requested}.")
        return None
    if requested and (exact_match := find_column(names, [requested])):
        return exact_match
    if not requested and len(names) == 1:
        return names[0]
    for alias in [requested] if requested else _SPLITS_BY_PURPOSE[purpose]:
        key = SPLIT_ALIASES.get(alias.lower(), alias)
        matches = [x for x in names if SPLIT_ALIASES.get(find_split_token(x) or "") == key]
        # `test` takes precedence over `test_corrupted`.
        matches = [name for name in matches if name.lower() in SPLIT_ALIASES] or matches
        if len(matches) == 1:
            log.info("Using the split %s of %s.", matches[0], origin)
            return matches[0]
        if matches:
            break
    raise DataError(f"{origin} has the splits {format_truncated_list(names)}. Pass one as --split.")
