"""Printing other people's text so that it stays text."""

import json
import re
import sys
from typing import Any

# Controls but for tab and newline, line separators, direction overrides, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on spelled out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def json_line(value: Any) -> str:
    """Strict JSON on one line, readable in any script, and safe to print."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def write_json(value: Any) -> None:
    """Print a line of JSON, in UTF-8 whatever the locale."""
    sys.stdout.buffer.write(json_line(value).encode())
    sys.stdout.buffer.flush()


def report(message: str) -> None:
    """Print one line on standard error."""
    print(printable(" ".join(message.split("\n"))), file=sys.stderr, flush=True)
