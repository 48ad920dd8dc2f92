"""The strings that `propertyNames` allows, as one term. llguidance takes nothing but a pattern for keys."""

import math
from collections.abc import Iterable

from logitsmith.processors.grammar.schema.dates import DATE_FORMATS
from logitsmith.processors.grammar.schema.patterns import Pattern
from logitsmith.processors.grammar.schema.regex import terms
from logitsmith.processors.grammar.schema.regex.parser import term_of
from logitsmith.processors.grammar.schema.regex.terms import Term, Unsupported
from logitsmith.processors.grammar.schema.shapes import Constants, Shape, String

_LONGEST_KEY = 48  # under both a pattern and a `maxLength`, since the two are written out as one automaton

# The usual spellings of the formats that keys have.
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_KEY_FORMATS = {
    **DATE_FORMATS,
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z\d]+([.-][a-zA-Z\d]+)*",
    "uri": r"[a-z][a-z\d+.-]*://[\w.~-]+(:\d+)?([/?]([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*)?",
}


def term_of_keys(shapes: list[Shape], meets_patterns: bool) -> Term:
    """Raises Unsupported."""
    return terms.either(*(_term(shape, meets_patterns) for shape in shapes))


def none_of_texts(texts: Iterable[str]) -> Term:
    return terms.negated(terms.either(*map(terms.literal, texts)))


def _term(shape: Shape, meets_patterns: bool) -> Term:
    if isinstance(shape, Constants):
        return terms.either(*(terms.literal(str(name)) for name in shape.values.values()))
    assert isinstance(shape, String)
    unmatched = [terms.negated(pattern.term) for pattern in shape.unmatched]
    term = terms.both(*map(_pattern_term, shape.patterns), *unmatched, none_of_texts(shape.besides))
    is_too_long = (meets_patterns or term != terms.ANY_TEXT) and shape.least <= _LONGEST_KEY < shape.most < math.inf
    most = _LONGEST_KEY if is_too_long else shape.most
    return terms.both(term, terms.repeated(terms.ANY_CHARACTER, shape.least, most))


def _pattern_term(pattern: Pattern) -> Term:
    if not pattern.is_format:
        return pattern.term
    if pattern.text not in _KEY_FORMATS:
        raise Unsupported(f"it has the format {pattern.text}")
    return term_of(f"^({_KEY_FORMATS[pattern.text]})$")
