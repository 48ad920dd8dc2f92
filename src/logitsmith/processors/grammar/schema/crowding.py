"""Estimates how many keys llguidance's parser must hold at one point, when an object has many alternatives."""

from collections import Counter
from collections.abc import Iterator, Sequence

from logitsmith.processors.grammar.schema import limits
from logitsmith.processors.grammar.schema.formulas import NOTHING
from logitsmith.processors.grammar.schema.shapes import Object, Shape
from logitsmith.processors.grammar.schema.solver import Solver

# What an output must have said to get somewhere in an object, and the key that it has just written.
_Point = tuple[tuple[object, ...], str | None]


def is_crowded(alternatives: Sequence[Shape], solver: Solver) -> bool:
    return len(alternatives) > limits.MOST_ALTERNATIVES or has_too_many_keys(alternatives, solver)


def has_too_many_keys(alternatives: Sequence[Shape], solver: Solver) -> bool:
    objects = [shape for shape in alternatives if isinstance(shape, Object)]
    next_keys = Counter[_Point]()
    for shape in objects if len(objects) > 1 else ():
        next_keys.update(dict(_next_keys(shape, solver)))
    return max(next_keys.values(), default=0) > limits.MOST_NEXT_KEYS


def _next_keys(shape: Object, solver: Solver) -> Iterator[tuple[_Point, int]]:
    """Alternatives part ways at a required first key, and at a required tag."""
    names, required = [name for name, value in shape.properties.items() if value is not NOTHING], set(shape.required)
    counts = [1]
    for name in reversed(names):
        counts.append(1 if name in required else 1 + counts[-1])
    said: tuple[object, ...] = ()
    yield (said, None), counts.pop()
    for name in names:
        if name in required and ((tags := solver.constants(shape.value(name))) or name == names[0]):
            said += (name, tags)
        yield (said, name), counts.pop()
