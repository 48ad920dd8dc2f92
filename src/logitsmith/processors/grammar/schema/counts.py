"""Spells out `minProperties` and `maxProperties`, which llguidance takes only where no property is optional."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

from logitsmith.processors.grammar.schema import limits
from logitsmith.processors.grammar.schema.crowding import is_crowded
from logitsmith.processors.grammar.schema.formulas import ANYTHING, NOTHING, TOO_MANY_CASES
from logitsmith.processors.grammar.schema.shapes import CLOSED, Object
from logitsmith.processors.grammar.schema.solver import Solver


def with_counts(shape: Object, solver: Solver) -> list[Object]:
    """For a shape with at most one rule for its keys. A count is left only on shapes with no optional properties."""
    if shape.least <= len(shape.required) and shape.most == math.inf:
        return [replace(shape, least=0) if shape.least else shape]
    path = shape.path_of("maxProperties", "minProperties")
    if not _is_open(shape, solver):
        shape = replace(shape, rules=(CLOSED,))
    elif shape.least > len(shape.required) + 1 and (_is_map(shape) or shape.least > _most_distinct(shape)):
        gapped = shape.with_gap(shape.path_of("minProperties"), "a repeated key would count twice")
        return with_counts(replace(gapped, least=len(shape.required) + 1), solver)
    found = (piece for each in _with_few_enough(shape) for piece in _with_enough(each))
    pieces = list(islice(found, limits.MOST_ALTERNATIVES + 1))
    if is_crowded(pieces, solver):
        return [replace(shape.with_gap(path, TOO_MANY_CASES), least=0, most=math.inf)]
    return pieces


def _most_distinct(shape: Object) -> int:
    """How many keys are sure to differ: the declared ones, and one other."""
    return len(shape.required) + len(shape.optional) + 1


def _is_open(shape: Object, solver: Solver) -> bool:
    return all(any(map(solver.is_possible, (rule.otherwise, *rule.patterns.values()))) for rule in shape.rules)


def _is_map(shape: Object) -> bool:
    """Whether undeclared keys are meant to be used, rather than just not forbidden."""
    return any(rule.patterns or rule.otherwise not in (ANYTHING, NOTHING) for rule in shape.rules)


def _with_few_enough(shape: Object) -> Iterator[Object]:
    optional, room = shape.optional, shape.most - len(shape.required)
    if room == math.inf or not optional:
        yield shape
    elif _is_map(shape):
        yield from _each_subset(shape, optional)
    else:
        for kept in combinations(optional, int(min(room, len(optional)))):
            yield replace(shape.forbidding(*set(optional) - set(kept)), rules=(CLOSED,), most=math.inf)


def _each_subset(shape: Object, optional: list[str]) -> Iterator[Object]:
    for size in range(int(min(len(optional), shape.most - len(shape.required))) + 1):
        for kept in combinations(optional, size):
            yield replace(shape.forbidding(*set(optional) - set(kept)), required=(*shape.required, *kept))


def _with_enough(shape: Object) -> Iterator[Object]:
    """One alternative for each optional property that may come first. One undeclared key may make up the count."""
    missing, optional = shape.least - len(shape.required), shape.optional
    if missing <= 0:
        yield replace(shape, least=0)
    elif missing <= len(optional) + (shape.rules != (CLOSED,)):
        for index, name in enumerate(optional):
            yield from _with_enough(shape.forbidding(*optional[:index]).requiring(name))
        if missing == 1 and shape.rules != (CLOSED,):
            yield shape.forbidding(*optional)
