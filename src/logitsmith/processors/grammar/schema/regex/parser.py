"""Reads a `pattern` in JavaScript's syntax, with anchors, look-ahead, and a look back at one character."""

import math
import re
from collections.abc import Callable
from functools import reduce

from logitsmith.processors.grammar.schema.regex import terms
from logitsmith.processors.grammar.schema.regex.assertions import (
    Check,
    Guarded,
    Piece,
    at_start_after,
    at_text_start,
    at_word_boundary,
    ending_in,
    guarded_to_the_end,
    takes_no_text,
)
from logitsmith.processors.grammar.schema.regex.terms import ANY_TEXT, CLASSES, EMPTY, Ranges, Term, Unsupported

_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_COUNTS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
_WITH_PROPERTY = r"\\[pP]\{[\w=]+\}|\[(?:[^\\\[\]]|\\[^pP])*+\\[pP](?:[^\\\[\]]|\\.)*+\]"
_MOST_PIECES_TRIED = 2000  # each optional assertion doubles them


def term_of(pattern: str) -> Term:
    """The whole texts in which a search finds the pattern."""
    if pattern.startswith(r"\b"):  # a search may as well take in the character that it looks back at
        pattern = r"(?:^(?=\w)|[^]\b)" + pattern[2:]
    parser = _Parser(pattern)
    piece = parser.alternatives()
    if parser.take(r"\)"):
        raise Unsupported("it has an unmatched bracket")
    later = terms.sequence(terms.ANY_CHARACTER, ANY_TEXT, parser.before(piece, ANY_TEXT, False))
    return terms.either(parser.before(piece, ANY_TEXT, True), later)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._position, self._tried = pattern, 0, 0

    def take(self, expected: str) -> re.Match[str] | None:
        found = re.compile(expected, re.DOTALL | re.ASCII).match(self._pattern, self._position)
        self._position = found.end() if found else self._position
        return found

    def before(self, piece: Piece, rest: Term, at_start: bool | None) -> Term:
        self._tried += 1
        if self._tried > _MOST_PIECES_TRIED:
            raise Unsupported("it is too complex")
        return terms.sequence(piece, rest) if isinstance(piece, Term) else piece(rest, at_start)

    def alternatives(self) -> Piece:
        options = [self._sequence()]
        while self.take(r"\|"):
            options.append(self._sequence())
        return self._either(options) if len(options) > 1 else options[0]

    def _either(self, options: list[Piece]) -> Piece:
        if len(plain := [option for option in options if isinstance(option, Term)]) == len(options):
            return terms.either(*plain)
        return lambda rest, at_start: terms.either(*(self.before(option, rest, at_start) for option in options))

    def _sequence(self) -> Piece:
        pieces: list[Piece] = [EMPTY]
        while not self.take(r"(?=[|)]|\Z)"):
            if found := self.take(r"\\b|\(\?<[=!]"):
                pieces.append(self._looking_back(pieces.pop(), found[0]))
            else:
                pieces.append(self._counted(self._atom()))
        return reduce(self._followed_by, pieces)

    def _looking_back(self, last: Piece, opening: str) -> Piece:
        """The last piece, held to what `\\b` or a look-behind asks of its last character."""
        if not isinstance(last, Term) or last.takes_empty:
            raise Unsupported("it has \\b or a look-behind after a part that may be empty")
        if opening == r"\b":
            return lambda rest, _: at_word_boundary(last, rest)
        if not isinstance(behind := self._group(""), Term) or behind.kind is not terms.Kind.CLASS:
            raise Unsupported("it looks behind at more than one character")
        return ending_in(last, behind if opening == "(?<=" else terms.none_of(behind.ranges))

    def _followed_by(self, first: Piece, second: Piece) -> Piece:
        if isinstance(first, Term) and isinstance(second, Term):
            return terms.sequence(first, second)

        def piece(rest: Term, at_start: bool | None) -> Term:
            return self.before(first, self.before(second, rest, at_start_after(first, at_start)), at_start)

        if first == EMPTY:
            return second
        if isinstance(first, Check) and isinstance(second, Term) and second.kind is terms.Kind.CLASS:
            return Guarded(piece)
        return Check(piece) if takes_no_text(first, second) else piece

    def _counted(self, piece: Piece) -> Piece:
        found = self.take(r"(?:([*+?])|\{(\d{1,9})(,?)(\d{0,9})\})\??")
        if not found:
            return piece
        sign, least, comma, most = found.groups()
        counts = _COUNTS[sign] if sign else (int(least), int(most) if most else math.inf if comma else int(least))
        if isinstance(piece, Term):
            return terms.repeated(piece, *counts)
        if isinstance(piece, Guarded) and counts != (0, 1):
            return lambda rest, _: guarded_to_the_end(piece, terms.repeated(terms.ANY_CHARACTER, *counts), rest)
        if counts != (0, 1):
            raise Unsupported("it repeats an anchor or a look-ahead")
        return self._either([piece, EMPTY])

    def _atom(self) -> Piece:
        if group := self.take(r"\((\?[:=!]|\?P?<\w+>|(?!\?))"):
            return self._group(group[1])
        if anchor := self.take(r"[$^]"):
            return Check(at_text_start if anchor[0] == "^" else lambda rest, _: terms.both(rest, EMPTY))
        if found := self.take(_WITH_PROPERTY):
            return Term(terms.Kind.PROPERTY, text=found[0])
        if opening := self.take(r"\[\^?"):
            return self._class(terms.none_of if opening[0] == "[^" else terms.one_of)
        if self.take(r"[(*+?]|\{,\d"):
            raise Unsupported("it has a flag, an unknown kind of group or a misplaced count")
        return terms.none_of([(10, 10)]) if self.take(r"\.") else self._character()

    def _group(self, opening: str) -> Piece:
        inner = self.alternatives()
        if not self.take(r"\)"):
            raise Unsupported("it has an unmatched bracket")

        def look_ahead(rest: Term, at_start: bool | None) -> Term:
            ahead = self.before(inner, ANY_TEXT, at_start)
            return terms.both(rest, ahead if opening == "?=" else terms.negated(ahead))

        return Check(look_ahead) if opening in ("?=", "?!") else inner

    def _class(self, build: Callable[[Ranges], Term]) -> Term:
        ranges: Ranges = ()
        while not self.take(r"\]"):
            if self.take(r"\[:\^?[a-z]+:\]|&&"):
                raise Unsupported("it has a class that JavaScript and Rust read differently")
            first = self._character().ranges
            ranges += _span(first, self._character().ranges) if self.take(r"-(?!\])") else first
        return build(ranges)

    def _character(self) -> Term:
        if found := self.take(r"\\([dws])|\\([DWS])"):
            return terms.one_of(CLASSES[found[1]]) if found[1] else terms.none_of(CLASSES[found[2].lower()])
        if found := self.take(
            r"(?i:\\x([\da-f]{2})|\\u(?!d[89a-f])([\da-f]{4})|\\[ux]\{((?:10|0?[\da-f])?[\da-f]{1,4})\})"
        ):
            return terms.literal(chr(int(found[1] or found[2] or found[3], 16)))
        if found := self.take(r"\\([nrtfv]|0(?!\d))"):
            return terms.literal(_CONTROLS[found[1]])
        if found := self.take(r"\\([\W_])|([^\\])"):
            return terms.literal(found[1] or found[2])
        escape = self._pattern[self._position :][:2]
        raise Unsupported(f"it has the escape {escape}" if escape else "it has an unmatched bracket")


def _span(first: Ranges, last: Ranges) -> Ranges:
    """What `first-last` means in a class. Beside a class such as `\\w`, the hyphen stands for itself."""
    if first[0][0] != first[-1][1] or last[0][0] != last[-1][1]:
        return (*first, (45, 45), *last)
    if first[0][0] > last[0][0]:
        raise Unsupported("it has a range that runs backwards")
    return ((first[0][0], last[0][0]),)
