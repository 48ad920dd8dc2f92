"""Searches a sorted list of strings, or of bytes, by prefix."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import AnyStr


def any_starts_with(ordered: Sequence[AnyStr], prefix: AnyStr) -> bool:
    """Whether any item starts with `prefix`."""
    index = bisect_left(ordered, prefix)
    return index < len(ordered) and ordered[index].startswith(prefix)


def prefix_slice(ordered: Sequence[AnyStr], prefix: AnyStr) -> slice:
    """Where the items that start with `prefix` lie."""
    start = bisect_left(ordered, prefix)
    if start == len(ordered) or not ordered[start].startswith(prefix):
        return slice(0)
    return slice(start, bisect_right(ordered, prefix, start, key=lambda item: item[: len(prefix)]))
