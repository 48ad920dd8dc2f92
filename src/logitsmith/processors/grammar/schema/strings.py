"""Writes a string's shape for llguidance, and finds out from it whether the shape has values."""

import math
from collections import defaultdict
from functools import cache
from typing import Any

from logitsmith.params.limits import MAX_COUNT
from logitsmith.processors.grammar.schema.dates import DATE_FORMATS
from logitsmith.processors.grammar.schema.formulas import Gap
from logitsmith.processors.grammar.schema.patterns import Pattern, Patterns
from logitsmith.processors.grammar.schema.regex import terms
from logitsmith.processors.grammar.schema.regex.terms import Term, Unsupported
from logitsmith.processors.grammar.schema.shapes import String

_MOST_RULED_OUT = 5000  # characters in all


class Strings:
    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._opposite = cache(self._opposite_of)

    def has_values(self, shape: String) -> bool:
        if shape.least > shape.most or any(pattern in shape.patterns for pattern in shape.unmatched):
            return False
        parts, _ = self._parts(shape)
        return not parts or not self._patterns.has_no_values(_schema(shape, parts))

    def schema(self, shape: String) -> tuple[dict[str, Any], Gap | None]:
        """As many of its patterns are kept as llguidance can take together."""
        parts, gap = self._parts(shape)
        while parts and not self._patterns.compiles(_schema(shape, parts)):
            parts, gap = parts[:-1], Gap(shape.path_of("pattern", "format"), "it is too complex beside the others")
        return _schema(shape, _with_real_dates(parts)), gap

    def _parts(self, shape: String) -> tuple[list[dict[str, Any]], Gap | None]:
        opposites = [self._opposite(each) for each in (*shape.unmatched, shape.besides) if each]
        patterns = [*shape.patterns, *(each for each in opposites if isinstance(each, Pattern))]
        gaps = (Gap(shape.path_of(), each) for each in opposites if isinstance(each, str))
        return [part for pattern in patterns for part in pattern.schemas], next(gaps, None)

    def _opposite_of(self, ruled_out: Pattern | tuple[str, ...]) -> Pattern | str:
        """Or why there is none."""
        try:
            term = terms.negated(ruled_out.term) if isinstance(ruled_out, Pattern) else _other_than(ruled_out)
            return self._patterns.of_term(term)
        except Unsupported as error:
            return f"a pattern cannot be negated, since {error}"


def _with_real_dates(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Only for a format that stands alone: beside a pattern, the narrower form might leave no value."""
    if len(parts) == 1 and parts[0].get("format") in DATE_FORMATS:
        return [{"pattern": f"^{DATE_FORMATS[parts[0]['format']]}$"}]
    return parts


def _other_than(texts: tuple[str, ...]) -> Term:
    """Any other text either stops short of one of them, or leaves them all at some character. It needs no automaton."""
    if sum(map(len, texts)) > _MOST_RULED_OUT:
        raise Unsupported("it lists too many texts")
    following: dict[str, set[int]] = defaultdict(set)
    for text in texts:
        for end in range(len(text) + 1):
            following[text[:end]].update(map(ord, text[end : end + 1]))
    short = [terms.literal(start) for start in following.keys() - set(texts)]
    leaving = [
        terms.sequence(terms.literal(start), terms.none_of((point, point) for point in points))
        for start, points in following.items()
    ]
    return terms.either(*short, terms.sequence(terms.either(*leaving), terms.ANY_TEXT))


def _schema(shape: String, parts: list[dict[str, Any]]) -> dict[str, Any]:
    schema = {"type": "string"} | size_keywords(shape.least, _bounded(shape.most), "Length")
    return schema | ({"allOf": parts} if len(parts) > 1 else parts[0] if parts else {})


def _bounded(most: float) -> float:
    """llguidance counts characters in 32 bits."""
    return most if most == math.inf else min(most, MAX_COUNT)


def size_keywords(least: int, most: float, unit: str) -> dict[str, Any]:
    return ({f"min{unit}": least} if least else {}) | ({f"max{unit}": most} if most < math.inf else {})
