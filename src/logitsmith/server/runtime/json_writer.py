"""Strict JSON, in one call or block by block. An iterator is written as a list, so its items need never all exist.

One call of the C encoder holds the GIL to its end, and a reply with logprobs can run to gigabytes.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

BLOCK_CHARACTERS = 2**18
_PIECE_NUMBERS = 2**12  # of an array, which may be as long as the vocabulary


def _as_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else list(value)


# ASCII only: some clients would break an event's line at a raw U+2028.
encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_as_list).encode


class Nested(Iterator[Any]):
    """An iterator whose items may be large, and are themselves written in pieces."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __next__(self) -> Any:
        return next(self._items)


def pieces(value: Any) -> Iterator[str]:
    """`encode(value)`, in small pieces. Each item of an iterator is a piece of its own."""
    if isinstance(value, dict):
        yield from _enclosed("{", (_member(*item) for item in value.items()), "}")
    elif isinstance(value, Nested):
        yield from _enclosed("[", map(pieces, value), "]")
    elif isinstance(value, Iterator):
        yield from _enclosed("[", ([encode(item)] for item in value), "]")
    elif isinstance(value, np.ndarray):
        parts = (value[start : start + _PIECE_NUMBERS] for start in range(0, len(value), _PIECE_NUMBERS))
        yield from _enclosed("[", ([encode(part)[1:-1]] for part in parts), "]")
    else:
        yield encode(value)


def blocks(texts: Iterable[str]) -> Iterator[str]:
    """Join small texts into blocks of at least `BLOCK_CHARACTERS`, so that a reply takes few writes."""
    buffer, size = [], 0
    for text in texts:
        buffer.append(text)
        if (size := size + len(text)) >= BLOCK_CHARACTERS:
            yield "".join(buffer)
            buffer, size = [], 0
    if buffer:
        yield "".join(buffer)


def _member(key: Any, value: Any) -> Iterator[str]:
    yield encode({key: 0})[1:-2]  # a key that is not text is quoted too
    yield from pieces(value)


def _enclosed(opening: str, members: Iterable[Iterable[str]], closing: str) -> Iterator[str]:
    yield opening
    for position, member in enumerate(members):
        if position:
            yield ","
        yield from member
    yield closing
