"""Normalize, parse and format the names and labels in users' files."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal


def fold_case(text: str) -> str:
    """Return `text` case-folded and in Unicode normal form NFKC."""
    return unicodedata.normalize("NFKC", text).casefold()


def normalize_class_name(name: object) -> str:
    return " ".join(fold_case(str(name)).replace("_", " ").split())


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", fold_case(name))


def find_column(names: Iterable[str], candidates: Iterable[str]) -> str | None:
    """Return the member of `names` that equals the earliest candidate after normalization."""
    names_by_key = {normalize_column_name(name): name for name in names}
    keys = map(normalize_column_name, candidates)
    return next((names_by_key[key] for key in keys if key in names_by_key), None)


def parse_integer(label: str) -> int | None:
    """Parse an integer as spreadsheets and NumPy write it: 3, 3.0, 3,00, 3E+00 or 3.0e+00."""
    if re.fullmatch(r"-?\d+([.,]0{1,2}|\.0{4,}|([.,]\d+)?[eE][+-]\d{1,2})?", label.strip()):
        value = Decimal(label.replace(",", "."))
        return int(value) if value == int(value) else None
    return None


def escape_file_name(name: str) -> str:
    """Return `name` with each byte that is not UTF-8 escaped, as in \\xe9."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_truncated_list(items: Iterable[object], max_count: int = 12) -> str:
    texts = [escape_file_name(str(item)) for item in items]
    return ", ".join(texts[:max_count]) + (", ..." if len(texts) > max_count else "")
