"""Regular expressions with intersection and negation, and their Brzozowski derivatives."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property

Ranges = tuple[tuple[int, int], ...]  # of code points: inclusive, ascending and apart
LAST_CODE_POINT = 0x10FFFF
_SPACES = (9, 13), (32, 32), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029)
CLASSES: dict[str, Ranges] = {  # as llguidance has them
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": (*_SPACES, (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)),
}


class Unsupported(Exception):
    """A regular expression that cannot be read, or is too large to write out. The message says which."""


class Kind(IntEnum):
    CLASS = auto()  # one character in `ranges`
    PROPERTY = auto()  # one character in the class that `text` spells with Unicode properties, as in `\p{L}`
    SEQUENCE = auto()
    EITHER = auto()
    BOTH = auto()
    NOT = auto()
    REPEAT = auto()  # its one part, from `least` to `most` times


@dataclass(frozen=True)
class Term:
    """Build one with the functions below. They give equal terms one form, so that a term has few derivatives."""

    kind: Kind
    parts: tuple["Term", ...] = ()
    ranges: Ranges = ()
    least: int = 0
    most: float = 0
    text: str = ""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.kind.value, self.parts, self.ranges, self.least, self.most))

    @cached_property
    def size(self) -> int:
        return 1 + sum(part.size for part in self.parts)

    @cached_property
    def is_plain(self) -> bool:
        """Whether an ordinary regular expression can say it as it stands."""
        return self.kind not in (Kind.BOTH, Kind.NOT) and all(part.is_plain for part in self.parts)

    @cached_property
    def takes_empty(self) -> bool:
        if self.kind is Kind.NOT:
            return not self.parts[0].takes_empty
        if self.kind in (Kind.CLASS, Kind.PROPERTY, Kind.EITHER):
            return any(part.takes_empty for part in self.parts)
        return (self.kind is Kind.REPEAT and not self.least) or all(part.takes_empty for part in self.parts)


EMPTY = Term(Kind.SEQUENCE)
NO_TEXT = Term(Kind.EITHER)
ANY_CHARACTER = Term(Kind.CLASS, ranges=((0, LAST_CODE_POINT),))
ANY_TEXT = Term(Kind.REPEAT, (ANY_CHARACTER,), most=math.inf)


def one_of(ranges: Iterable[tuple[int, int]]) -> Term:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return Term(Kind.CLASS, ranges=tuple(merged)) if merged else NO_TEXT


def none_of(ranges: Iterable[tuple[int, int]]) -> Term:
    taken = one_of(ranges).ranges
    firsts = [0, *(last + 1 for _, last in taken)]
    lasts = [*(first - 1 for first, _ in taken), LAST_CODE_POINT]
    return one_of((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last)


def literal(text: str) -> Term:
    return sequence(*(one_of([(ord(character), ord(character))]) for character in text))


def sequence(*terms: Term) -> Term:
    parts = _flattened(Kind.SEQUENCE, terms)
    return NO_TEXT if NO_TEXT in parts else _joined(Kind.SEQUENCE, parts)


def either(*terms: Term) -> Term:
    parts = set(_flattened(Kind.EITHER, terms))
    return ANY_TEXT if ANY_TEXT in parts else _joined(Kind.EITHER, sorted(parts, key=hash))


def both(*terms: Term) -> Term:
    parts = set(_flattened(Kind.BOTH, terms)) - {ANY_TEXT}
    if EMPTY in parts:
        return EMPTY if all(part.takes_empty for part in parts) else NO_TEXT
    return NO_TEXT if NO_TEXT in parts else _joined(Kind.BOTH, sorted(parts, key=hash) or [ANY_TEXT])


def negated(term: Term) -> Term:
    if term in (ANY_TEXT, NO_TEXT):
        return NO_TEXT if term == ANY_TEXT else ANY_TEXT
    return term.parts[0] if term.kind is Kind.NOT else Term(Kind.NOT, (term,))


def repeated(term: Term, least: int = 0, most: float = math.inf) -> Term:
    if least > most or (least and term == NO_TEXT):
        return NO_TEXT
    if not most or term in (EMPTY, NO_TEXT):
        return EMPTY
    return term if least == most == 1 else Term(Kind.REPEAT, (term,), least=least, most=most)


def derivative(term: Term, code_point: int) -> Term:
    """What may follow that character, in the texts of `term` that start with it."""
    if term.kind is Kind.CLASS:
        return EMPTY if any(first <= code_point <= last for first, last in term.ranges) else NO_TEXT
    if term.kind is Kind.PROPERTY:
        raise Unsupported("it has a Unicode property")
    if term.kind is Kind.SEQUENCE:
        return _sequence_derivative(term.parts, code_point)
    parts = [derivative(part, code_point) for part in term.parts]
    if term.kind is Kind.REPEAT:
        return sequence(parts[0], repeated(term.parts[0], max(term.least - 1, 0), term.most - 1))
    if term.kind is Kind.NOT:
        return negated(parts[0])
    return either(*parts) if term.kind is Kind.EITHER else both(*parts)


def _sequence_derivative(parts: tuple[Term, ...], code_point: int) -> Term:
    ways = []
    for index, part in enumerate(parts):
        ways.append(sequence(derivative(part, code_point), *parts[index + 1 :]))
        if not part.takes_empty:
            break
    return either(*ways)


def _flattened(kind: Kind, terms: Iterable[Term]) -> list[Term]:
    return [part for term in terms for part in (term.parts if term.kind is kind else (term,))]


def _joined(kind: Kind, parts: list[Term]) -> Term:
    return parts[0] if len(parts) == 1 else Term(kind, tuple(parts))
