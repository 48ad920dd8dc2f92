"""Text that arrives in pieces. A reader is a generator, which yields when it needs more of it."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

_Found = TypeVar("_Found")
Reading = Generator[None, None, _Found]
Emit = Callable[[str], None]

_SCALAR = re.compile(r"[\w.+-]*")
_NEXT_IN_JSON = re.compile(r'["{}\[\]]')
_STRING_BODY = re.compile(r'(?:[^"\\]|\\.)*+', re.DOTALL)


class Incoming:
    """Once it `has_ended`, no method waits."""

    def __init__(self) -> None:
        self.text = ""  # not read yet
        self.has_ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, options: Collection[str]) -> Reading[str | None]:
        """The longest of the options that the text starts with, as soon as no longer one could follow."""
        while not self.has_ended and any(each != self.text and each.startswith(self.text) for each in options):
            yield
        return max(filter(self.text.startswith, options), key=len, default=None)

    def until(self, markers: Collection[str], emit: Emit) -> Reading[str | None]:
        """Pass the text on up to the first marker, and take that. None if the text ends first."""
        while True:
            emit(self.take(min((self._possible_start(marker) for marker in markers), default=len(self.text))))
            if not self.text and self.has_ended:
                return None
            if not self.text:
                yield
            elif marker := (yield from self.peek(markers)):
                return self.take(len(marker))
            else:
                emit(self.take(1))

    def json_value(self, emit: Emit) -> Reading[None]:
        """Pass on one JSON value, which is known to be well formed as far as it goes."""
        yield from self._wait()
        if self.text[:1] in ('"', "{", "["):
            yield from self._enclosed_value(emit)
            return
        while (end := _length(_SCALAR, self.text)) == len(self.text) and not self.has_ended:
            yield
        emit(self.take(end))

    def _enclosed_value(self, emit: Emit) -> Reading[None]:
        depth = 0
        while (yield from self._wait()):
            found = _NEXT_IN_JSON.search(self.text)
            emit(self.take(found.end() if found else len(self.text)))
            if found and found[0] == '"':
                yield from self._rest_of_string(emit)
            elif found:
                depth += 1 if found[0] in "{[" else -1
            if not depth:
                return

    def _rest_of_string(self, emit: Emit) -> Reading[None]:
        while True:
            emit(self.take(_length(_STRING_BODY, self.text)))
            if self.text.startswith('"') or self.has_ended:
                emit(self.take(1))
                return
            yield

    def _wait(self) -> Reading[bool]:
        """Whether there is any text."""
        while not self.text and not self.has_ended:
            yield
        return bool(self.text)

    def _possible_start(self, marker: str) -> int:
        """The first place from which the text is the marker, or as much of it as has come."""
        at = self.text.find(marker[0])
        while at >= 0 and not marker.startswith(self.text[at : at + len(marker)]):
            at = self.text.find(marker[0], at + 1)
        return at if at >= 0 else len(self.text)


def _length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
