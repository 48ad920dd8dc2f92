"""Reading users' text files: requests, results, telemetry and settings."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import BinaryIO, TextIO

BAD_BYTE = re.compile("[\udc80-\udcff]")  # a byte that is not UTF-8, as `as_text` keeps it
_BRACE = re.compile(r'"(?:\\.|[^"\\])*+"?|([{}])')  # strings are matched only to step over them


@contextmanager
def as_text(file: BinaryIO, name: object, newline: str = "") -> Iterator[TextIO]:
    """Stream a seekable file as UTF-8, -16 or -32, with or without a byte order mark. `newline` is as for `open`.

    A bad byte in UTF-8 is kept as a `BAD_BYTE`, so that it spoils only its own line. Damage to UTF-16 or -32 can shift
    every later character, so it raises a ValueError that gives `name`.
    """
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    text = io.TextIOWrapper(file, encoding, errors, newline)
    try:
        yield text
    except UnicodeError:
        raise ValueError(f"{name}: starts as {encoding} but is damaged, or is not text") from None
    finally:
        text.detach()  # or it would close the caller's file


def can_append(text: TextIO) -> bool:
    """We write UTF-8, which would corrupt a file in any other encoding."""
    return text.encoding.startswith("utf-8")


def is_cut_short(line: str, opening: str) -> bool:
    """Whether a line is what a crash leaves of a JSON object that starts with `opening`: one that never closes."""
    steps = (1 if brace == "{" else -1 for brace in _BRACE.findall(line) if brace)
    return opening.startswith(line[: len(opening)]) and all(accumulate(steps))
