"""Reads a `pattern` in JavaScript's syntax, with anchors, look-ahead, and a look back at one character."""

import math
import re
from collections.abc import Callable
from functools import reduce

from logitsmith.processors.grammar.schema.regex import terms
from logitsmith.processors.grammar.schema.regex.terms import ANY_TEXT, EMPTY, NO_TEXT, Ranges, Term, Unsupported

# A piece that is not a plain term holds an assertion, and so depends on the text around it. It is given the term for
# all the text after it, and whether it is at the start of the text, or None if it may be there or not.
Assertion = Callable[[Term, bool | None], Term]
Piece = Term | Assertion

_SPACES = (9, 13), (32, 32), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029)
_CLASSES: dict[str, Ranges] = {  # as llguidance has them
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": (*_SPACES, (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)),
}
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
        return self._either(options)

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
            return lambda rest, _: _at_word_boundary(last, rest)
        if not isinstance(behind := self._group(""), Term) or behind.kind is not terms.Kind.CLASS:
            raise Unsupported("it looks behind at more than one character")
        return _ending_in(last, behind if opening == "(?<=" else terms.none_of(behind.ranges))

    def _followed_by(self, first: Piece, second: Piece) -> Piece:
        if isinstance(first, Term) and isinstance(second, Term):
            return terms.sequence(first, second)

        def piece(rest: Term, at_start: bool | None) -> Term:
            return self.before(first, self.before(second, rest, _at_start_after(first, at_start)), at_start)

        return second if first == EMPTY else _Check(piece) if _takes_no_text(first, second) else piece

    def _counted(self, piece: Piece) -> Piece:
        found = self.take(r"(?:([*+?])|\{(\d{1,9})(,?)(\d{0,9})\})\??")
        if not found:
            return piece
        sign, least, comma, most = found.groups()
        counts = _COUNTS[sign] if sign else (int(least), int(most) if most else math.inf if comma else int(least))
        if isinstance(piece, Term):
            return terms.repeated(piece, *counts)
        if counts != (0, 1):
            raise Unsupported("it repeats an anchor or a look-ahead")
        return self._either([piece, EMPTY])

    def _atom(self) -> Piece:
        if group := self.take(r"\((\?[:=!]|\?P?<\w+>|(?!\?))"):
            return self._group(group[1])
        if anchor := self.take(r"[$^]"):
            return _Check(_start if anchor[0] == "^" else lambda rest, _: terms.both(rest, EMPTY))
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

        return _Check(look_ahead) if opening in ("?=", "?!") else inner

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
            return terms.one_of(_CLASSES[found[1]]) if found[1] else terms.none_of(_CLASSES[found[2].lower()])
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


class _Check:
    """An assertion that takes no text itself."""

    def __init__(self, assertion: Assertion) -> None:
        self._assertion = assertion

    def __call__(self, rest: Term, at_start: bool | None) -> Term:
        return self._assertion(rest, at_start)


def _takes_no_text(*pieces: Piece) -> bool:
    return all(isinstance(piece, _Check) or piece == EMPTY for piece in pieces)


def _at_start_after(piece: Piece, at_start: bool | None) -> bool | None:
    if at_start is False or _takes_no_text(piece):
        return at_start
    return False if isinstance(piece, Term) and not piece.takes_empty else None


def _start(rest: Term, at_start: bool | None) -> Term:
    if at_start is None:
        raise Unsupported("it has a ^ in the middle")
    return rest if at_start else NO_TEXT


def _ending_in(term: Term, character: Term) -> Term:
    return terms.both(term, terms.sequence(ANY_TEXT, character))


def _at_word_boundary(last: Term, rest: Term) -> Term:
    word, other = terms.one_of(_CLASSES["w"]), terms.none_of(_CLASSES["w"])
    starts_word = terms.sequence(word, ANY_TEXT)
    ending = terms.sequence(_ending_in(last, word), terms.both(rest, terms.negated(starts_word)))
    return terms.either(ending, terms.sequence(_ending_in(last, other), terms.both(rest, starts_word)))


def _span(first: Ranges, last: Ranges) -> Ranges:
    """What `first-last` means in a class. Beside a class such as `\\w`, the hyphen stands for itself."""
    if first[0][0] != first[-1][1] or last[0][0] != last[-1][1]:
        return (*first, (45, 45), *last)
    if first[0][0] > last[0][0]:
        raise Unsupported("it has a range that runs backwards")
    return ((first[0][0], last[0][0]),)
