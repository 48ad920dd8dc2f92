"""The parts of a pattern that depend on the text around them: anchors, look-ahead, look-behind and `\\b`."""

from collections.abc import Callable

from logitsmith.processors.grammar.schema.regex import terms
from logitsmith.processors.grammar.schema.regex.terms import ANY_TEXT, CLASSES, EMPTY, NO_TEXT, Term, Unsupported

# A piece that is not a plain term holds an assertion, and so depends on the text around it. It is given the term for
# all the text after it, and whether it is at the start of the text, or None if it may be there or not.
Assertion = Callable[[Term, bool | None], Term]
Piece = Term | Assertion


class _Marked:
    def __init__(self, assertion: Assertion) -> None:
        self._assertion = assertion

    def __call__(self, rest: Term, at_start: bool | None) -> Term:
        return self._assertion(rest, at_start)


class Check(_Marked):
    """An assertion that takes no text itself."""


class Guarded(_Marked):
    """One character, after such a check."""


def guarded_to_the_end(piece: Guarded, lengths: Term, rest: Term) -> Term:
    """As in `^((?!word).)*$`: there is no character at which the piece fails."""
    if rest != EMPTY:
        raise Unsupported("it repeats an anchor or a look-ahead")
    failing = terms.both(terms.sequence(terms.ANY_CHARACTER, ANY_TEXT), terms.negated(piece(ANY_TEXT, None)))
    return terms.both(lengths, terms.negated(terms.sequence(ANY_TEXT, failing)))


def takes_no_text(*pieces: Piece) -> bool:
    return all(isinstance(piece, Check) or piece == EMPTY for piece in pieces)


def at_start_after(piece: Piece, at_start: bool | None) -> bool | None:
    if at_start is False or takes_no_text(piece):
        return at_start
    return False if isinstance(piece, Term) and not piece.takes_empty else None


def at_text_start(rest: Term, at_start: bool | None) -> Term:
    if at_start is None:
        raise Unsupported("it has a ^ in the middle")
    return rest if at_start else NO_TEXT


def ending_in(term: Term, character: Term) -> Term:
    return terms.both(term, terms.sequence(ANY_TEXT, character))


def at_word_boundary(last: Term, rest: Term) -> Term:
    word, other = terms.one_of(CLASSES["w"]), terms.none_of(CLASSES["w"])
    starts_word = terms.sequence(word, ANY_TEXT)
    ending = terms.sequence(ending_in(last, word), terms.both(rest, terms.negated(starts_word)))
    return terms.either(ending, terms.sequence(ending_in(last, other), terms.both(rest, starts_word)))
