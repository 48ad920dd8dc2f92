"""Printing other people's text so that it stays text."""

import json
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

# Controls but for tab and newline, line separators, direction overrides, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BLOCK_BYTES = 2**22


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on spelled out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def json_line(value: Any) -> str:
    """Strict JSON on one line, readable in any script, and safe to print."""
    return _json(value) + "\n"


def write_json(value: Any, file: IO[bytes] | None = None) -> None:
    """Print a `json_line`, in UTF-8 whatever the locale. A line of ordinary length takes one write.

    An iterator is written as a list, an item at a time, since a result's sampling masks can run to gigabytes.
    """
    file, block = file or sys.stdout.buffer, bytearray()
    for piece in _pieces(value):
        block += piece.encode()
        if len(block) > _BLOCK_BYTES:
            file.write(block)
            block = bytearray()
    file.write(block + b"\n")
    file.flush()


def report(message: str) -> None:
    """Print one line on standard error."""
    print(printable(" ".join(message.split("\n"))), file=sys.stderr, flush=True)


def _json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=lambda array: array.tolist())
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and _holds_iterator(value):
        for position, (name, item) in enumerate(value.items()):
            yield f"{', ' if position else '{'}{_json(name)}: "
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for position, item in enumerate(value):
            yield ", " if position else ""
            yield from _pieces(item)
        yield "]"
    else:
        yield _json(value)


def _holds_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) or (isinstance(value, dict) and any(map(_holds_iterator, value.values())))
