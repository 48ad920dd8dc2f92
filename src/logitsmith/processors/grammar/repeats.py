"""`uniqueItems` for sets of free strings and integers: bars the tokens that would complete a repeated item."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from logitsmith.contracts import Vocabulary
from logitsmith.kernels import bitmask
from logitsmith.processors.grammar.child.messages import LONG_INTEGER, Place
from logitsmith.processors.grammar.sorted_tokens import sorted_tokens
from logitsmith.processors.per_vocabulary import PerVocabulary, per_vocabulary

_QUOTE, _BACKSLASH = b'"\\'
# Tokens that would hide a repeat from a look at their start: with a whole later item, or with a second spelling of a
# character. They are rare, and their text can be written with other tokens.
_HIDING = rb'(?s:, ?(?:".*"|-?0|-?\d+[],]|-?\d{%d})|\\[u/])' % LONG_INTEGER
# Another branch of a union may put any value where a set could be. A `true` cannot grow, so it must be free to repeat.
_STRING_OR_INTEGER = re.compile(rb'".*|-?\d+')


class _Tokens(PerVocabulary):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.sorted = sorted_tokens(vocabulary)
        self.inside_a_set = self._without(_HIDING, vocabulary)
        self.anywhere = self._without(rb"\[-0|(?s:\[.*)" + _HIDING, vocabulary)

    @staticmethod
    def _without(pattern: bytes, vocabulary: Vocabulary) -> bitmask.Mask:
        search = re.compile(pattern).search
        return ~bitmask.from_ids(
            [at for at, data in enumerate(vocabulary.token_bytes) if search(data)], vocabulary.size
        )


repeat_tokens = per_vocabulary(_Tokens)


@dataclass(slots=True)
class _Container:
    place: Place | None  # None if no set can lie within it
    is_array: bool
    index: int = 0  # of an array's item
    key: str | None = None  # of an object's member, once it has been read
    seen: set[bytes] = field(default_factory=lambda: {b"-0"})  # a set's items as written; 0 must have one spelling

    @property
    def is_set(self) -> bool:
        return self.is_array and self.place is not None and self.place.is_set

    def member_place(self) -> int | None:
        if self.place is None:
            return None
        if self.is_array:
            return self.place.items[min(self.index, len(self.place.items) - 1)]
        return self.place.properties.get(self.key or "", self.place.other_keys)


class Repeats:
    """Reads one JSON value, which the grammar keeps well formed."""

    def __init__(self, places: Sequence[Place], vocabulary: Vocabulary) -> None:
        self.length = 0  # in tokens
        self._places, self._vocabulary = places, vocabulary
        self._open: list[_Container] = []
        self._scalar = bytearray()  # the key or scalar that is being written
        self._is_in_string = self._is_escaped = self._has_repeated = False

    def read(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            self.length += 1
            for byte in self._vocabulary.token_bytes[token]:
                (self._read_in_string if self._is_in_string else self._read_outside)(byte)

    def allowed(self) -> bitmask.Mask:
        if self._has_repeated:  # in tokens that the caller gave
            raise ValueError("an item of a set is repeated")
        tokens = repeat_tokens(self._vocabulary)
        if not (self._open and self._open[-1].is_set):
            return tokens.anywhere
        barred = [token for text in self._barred_texts() for token in tokens.sorted.starting_with(text)]
        return tokens.inside_a_set & ~bitmask.from_ids(barred, self._vocabulary.size)

    def _barred_texts(self) -> Iterator[bytes]:
        if self._is_escaped:
            yield from (b"u", b"/")
        for item in self._open[-1].seen:
            if item.startswith(self._scalar):
                for ending in _endings(item):
                    rest = item[len(self._scalar) :] + ending
                    yield from filter(None, [rest] if self._scalar else [rest, b" " + rest])

    def _read_in_string(self, byte: int) -> None:
        self._scalar.append(byte)
        self._is_in_string = self._is_escaped or byte != _QUOTE
        self._is_escaped = byte == _BACKSLASH and not self._is_escaped

    def _read_outside(self, byte: int) -> None:
        if byte in b"[{":
            number = self._open[-1].member_place() if self._open else 0
            self._open.append(_Container(None if number is None else self._places[number], byte in b"["))
        elif byte in b":,]}" and self._open:
            self._end_member(self._open[-1], byte)
        elif byte not in b" ":
            self._scalar.append(byte)
            self._is_in_string = byte == _QUOTE

    def _end_member(self, container: _Container, byte: int) -> None:
        scalar, self._scalar = bytes(self._scalar), bytearray()
        if container.is_set and _STRING_OR_INTEGER.fullmatch(scalar):
            self._has_repeated |= scalar in container.seen
            container.seen.add(scalar)
        if byte in b":":
            container.key = json.loads(scalar) if container.place else None
        elif byte in b",":
            container.index += 1
        else:
            self._open.pop()


def _endings(item: bytes) -> tuple[bytes, ...]:
    """What makes a repeat of the item certain. Most integers could still get another digit."""
    could_grow = item[-1:].isdigit() and item.lstrip(b"-") != b"0" and len(item) < LONG_INTEGER
    return (b",", b"]") if could_grow else (b"",)
