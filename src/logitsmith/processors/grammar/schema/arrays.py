"""Spells out `uniqueItems` and `contains` as a choice of tuples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import combinations, islice, permutations

from logitsmith.processors.grammar.schema import limits, numbers
from logitsmith.processors.grammar.schema.conditions import Conditions
from logitsmith.processors.grammar.schema.formulas import ANYTHING, TOO_MANY_CASES, Formula, all_of, any_of
from logitsmith.processors.grammar.schema.shapes import Array, Constants, Contains, Number, Scalar, constants
from logitsmith.processors.grammar.schema.solver import Solver

_Slots = tuple[tuple[int, ...], ...]  # for each item, the values that it may be, by index; no value is in two slots
OPEN_ENDED = "its items are not from a short list, so a repeat cannot be ruled out"


class Arrays:
    def __init__(self, solver: Solver, conditions: Conditions) -> None:
        self._solver, self._conditions = solver, conditions

    def spelled_out(self, shape: Array) -> list[Array]:
        shapes = self._unique(shape) if shape.is_unique and not self._cannot_repeat(shape) else [shape]
        for wanted in shape.contains:
            found = (piece for each in shapes for piece in _containing(each, wanted))
            pieces = list(islice(found, limits.MOST_ALTERNATIVES + 1))
            if len(pieces) > limits.MOST_ALTERNATIVES or wanted.least > limits.FIRST_ITEMS:
                pieces = [each.with_gap(wanted.path, TOO_MANY_CASES) for each in shapes]
            shapes = pieces
        return shapes

    def _cannot_repeat(self, shape: Array) -> bool:
        items = [*shape.prefix, shape.rest, shape.rest][: int(min(shape.most, len(shape.prefix) + 2))]
        few = len(items) ** 2 <= limits.MOST_PAIRS
        return few and all(self._solver.are_apart(*pair) for pair in combinations(items, 2))

    def _unique(self, shape: Array) -> list[Array]:
        """In any order if the orders are few, and otherwise in the order that the schema lists the values in."""
        items = [*shape.prefix, shape.rest][: int(min(shape.most, len(shape.prefix) + 1))]
        if not (values := self._values(any_of(*items))):
            return [shape.with_gap(shape.path_of("uniqueItems"), OPEN_ENDED)]
        length = int(min(shape.most, len(values)))
        for arrangements in (_any_order, _listed_order) if not shape.prefix else (_any_order,):
            found = list(islice(arrangements(range(len(values)), length), limits.MOST_ALTERNATIVES + 1))
            if len(found) <= limits.MOST_ALTERNATIVES:
                return _tuples(shape, values, found)
        return [shape.with_gap(shape.path_of("uniqueItems"), OPEN_ENDED)]

    def _values(self, formula: Formula) -> list[Scalar] | None:
        """All of them, if they are few and none is an array or an object."""
        found: list[Scalar] = []
        for shape in self._conditions.shapes(formula):
            if isinstance(shape, Constants):
                found += shape.values.values()
            elif isinstance(shape, Number) and (integers := _few_integers(shape)):
                found += integers
            else:
                return None
        return list(constants(found).values.values()) if len(found) <= limits.MOST_ALTERNATIVES else None


def _few_integers(shape: Number) -> list[int]:
    if not shape.is_integer or not shape.step or math.inf in (-shape.lower.value, shape.upper.value):
        return []
    steps = numbers.multiples_in(shape, shape.step)
    return [] if steps[limits.MOST_ALTERNATIVES :] else [int(count * shape.step) for count in steps]


def _any_order(values: range, length: int) -> Iterator[_Slots]:
    for start in permutations(values, length - 1):
        yield *((value,) for value in start), tuple(value for value in values if value not in start)


def _listed_order(values: range, length: int) -> Iterator[_Slots]:
    """Every second item is fixed, and those between may be any value between. That takes Fibonacci many, not 2**n."""
    yield (tuple(values),) if values and length else ()
    for fixed in range(1, len(values)) if length > 1 else ():
        for rest in _listed_order(values[fixed + 1 :], length - 2):
            yield tuple(values[:fixed]), (values[fixed],), *rest


def _tuples(shape: Array, values: Sequence[Scalar], arrangements: list[_Slots]) -> list[Array]:
    """Each may stop early."""
    listed = cache(lambda slot: constants(values[index] for index in slot))
    prefixes = [[all_of(listed(slot), shape.item(at)) for at, slot in enumerate(slots)] for slots in arrangements]
    return [replace(shape, prefix=tuple(prefix), rest=ANYTHING, most=len(prefix)) for prefix in prefixes]


def _containing(shape: Array, wanted: Contains) -> Iterator[Array]:
    places = range(int(min(len(shape.prefix) + limits.FIRST_ITEMS, shape.most)))
    for chosen in combinations(places, min(wanted.least, len(places) + 1)):
        yield reduce(lambda array, index: array.with_item(index, wanted.formula), chosen, shape)
