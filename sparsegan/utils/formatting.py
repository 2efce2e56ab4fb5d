"""Format counts and lists for messages."""

from collections.abc import Iterable


def format_count(count: float | str, plural: str) -> str:
    """
    >>> format_count(1, "rows"), format_count(1200, "images"), format_count(3, "3x3 tiles")
    ('1 row', '1,200 images', '3 tiles of 3x3')
    """
    number = count if isinstance(count, str) else f"{count:,.10g}"
    shape, _, noun = plural.partition(" ") if plural[0].isdigit() else ("", "", plural)
    noun = noun.removesuffix("s") if number == "1" else noun
    return f"{number} {noun} of {shape}" if shape else f"{number} {noun}"


def format_sample_size(count: int, total: int) -> str:
    """
    >>> format_sample_size(128, 500), format_sample_size(1, 1)
    ('a sample of 128 of the 500 images', '1 image')
    """
    images = format_count(total, "images")
    return images if count == total else f"a sample of {count:,} of the {images}"


def format_list(items: Iterable[object]) -> str:
    """
    >>> format_list([1, 3, 5]), format_list("a")
    ('1, 3 and 5', 'a')
    """
    *leading, last = map(str, items)
    return f"{', '.join(leading)} and {last}" if leading else last
