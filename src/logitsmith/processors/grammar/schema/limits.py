"""Bounds on what the rewrites may spell out. A constraint that would pass one is left as a gap."""

from collections.abc import Iterable

from logitsmith.processors.grammar.schema.shapes import Array, Object, Shape

MOST_ALTERNATIVES = 256  # that a rewrite makes for one value
MOST_PAIRS = 50_000  # of alternatives that are tried, to intersect two unions
MOST_COMMON = 1200  # of those pairs that may have values; llguidance's parser has room for no more
MOST_WORK = 400_000  # parts of shapes that are compared while conditions are applied
MOST_ADDED_PARTS = 12_000  # to a whole schema; llguidance takes about twice that many in all
MOST_NEXT_KEYS = 500  # that may come next at one point; llguidance's parser has room for about 620
DEEPEST_PROOF = 8  # levels of a value that are searched to show that a schema has none
FIRST_ITEMS = 8  # of an array, among which an item that it must contain has to come


class TooMany(Exception):
    """One of the bounds has been passed."""


def parts_in(shapes: Iterable[Shape]) -> int:
    return sum(1 + _members(shape) for shape in shapes)


def _members(shape: Shape) -> int:
    return len(shape.properties) if isinstance(shape, Object) else len(shape.prefix) if isinstance(shape, Array) else 0
