"""Ranges of numbers and numeric constants, in the forms that llguidance enforces exactly."""

import math
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

from logitsmith.params.errors import brief
from logitsmith.processors.grammar.schema.exact_json import is_readable
from logitsmith.processors.grammar.schema.formulas import Gap
from logitsmith.processors.grammar.schema.shapes import (
    Bound,
    Constants,
    Number,
    Scalar,
    Shape,
    admits,
    as_written,
    intersection,
)

_LARGEST_EXACT = 2**53 - 1  # llguidance holds numbers as doubles
_NEAR_ZERO = 1e-30
_MOST_DIVISOR_DIGITS = 8  # llguidance's remainders have 32 bits, and wrap round
_LARGEST_WITH_TENTHS = 1e14  # below it, a number with one decimal has at most 15 digits, and so is read exactly


def has_values(shape: Number) -> bool:
    if math.inf in (-shape.lower.value, shape.upper.value):
        return True
    if shape.step:
        return bool(multiples_in(shape, shape.step))
    return shape.lower.value < shape.upper.value or shape.admits(shape.lower.value)


def multiples_in(shape: Number, step: Fraction) -> range:
    """How many steps from 0 each value is. Both bounds must be finite."""
    lower, upper = as_written(shape.lower.value) / step, as_written(shape.upper.value) / step
    first = math.floor(lower) + 1 if shape.lower.is_exclusive else math.ceil(lower)
    return range(first, math.ceil(upper) if shape.upper.is_exclusive else math.floor(upper) + 1)


def difference(shape: Number, other: Shape, path: str) -> Iterator[Shape]:
    """For two shapes that overlap."""
    if isinstance(other, Constants):
        for point in sorted(
            each for each in other.values.values() if isinstance(each, int | float) and admits(shape, each)
        ):
            yield replace(shape, upper=Bound(point, is_exclusive=True))
            shape = replace(shape, lower=Bound(point, is_exclusive=True))
        yield shape
    elif isinstance(other, Number):
        yield from _beyond_bounds(shape, other)
        if other.step and (not shape.step or shape.step % other.step):
            yield shape.with_gap(path, "whole numbers and multiples cannot be ruled out")


def _beyond_bounds(shape: Number, other: Number) -> Iterator[Shape]:
    below = Number(upper=Bound(other.lower.value, not other.lower.is_exclusive))
    above = Number(lower=Bound(other.upper.value, not other.upper.is_exclusive))
    for bound, beyond in ((other.lower, below), (other.upper, above)):
        if abs(bound.value) != math.inf and (piece := intersection(shape, beyond)):
            yield piece


def schema_of(shape: Number) -> tuple[dict[str, Any], Gap | None]:
    schema: dict[str, Any] = {"type": "integer" if shape.is_integer else "number"}
    if shape.lower.value > _LARGEST_EXACT or shape.upper.value < -_LARGEST_EXACT:
        path = shape.path_of("minimum", "exclusiveMinimum") if shape.lower.value > 0 else shape.path_of("maximum")
        return schema, Gap(path, "its numbers are past 2**53")
    schema |= _bound(shape.lower, "minimum", "exclusiveMinimum", 1) | _bound(
        shape.upper, "maximum", "exclusiveMaximum", -1
    )
    if not shape.divisor:
        return schema, None
    if _digits(shape.divisor) > _MOST_DIVISOR_DIGITS:
        return schema, Gap(shape.path_of("multipleOf"), f"the divisor has over {_MOST_DIVISOR_DIGITS} digits")
    return schema | {"multipleOf": float(shape.divisor)}, None


def _bound(bound: Bound, inclusive: str, exclusive: str, inwards: int) -> dict[str, float]:
    if abs(bound.value) == math.inf:
        return {}
    value = min(max(bound.value, -_LARGEST_EXACT), _LARGEST_EXACT)
    if bound.is_exclusive and not value % 1 and 0 <= value * inwards < 2**52:  # llguidance would admit 0 in (0, 0.5)
        value = math.nextafter(value, inwards * math.inf) if value else inwards * _NEAR_ZERO
    return {exclusive if bound.is_exclusive else inclusive: value}


def _digits(number: Fraction) -> int:
    """How many there are from the first that is not 0, when it is written out with no exponent."""
    decimal = Decimal(number.numerator) / number.denominator
    return len(format(decimal.normalize(), "f").replace(".", "").lstrip("0"))


def fault_in_constant(value: Scalar) -> str | None:
    if isinstance(value, int | float) and abs(value) > _LARGEST_EXACT:
        return f"{brief(value)} is past 2**53"
    return f"{brief(value)} has too many digits" if isinstance(value, float) and not is_readable(value) else None


def with_one_decimal(value: Scalar) -> dict[str, Any] | None:
    """For a whole float, a schema that spells it as `1.0`, which a constant never is. A multiple of 0.1 may be."""
    if not isinstance(value, float) or not value.is_integer() or abs(value) >= _LARGEST_WITH_TENTHS:
        return None
    return {"type": "number", "minimum": int(value), "exclusiveMaximum": round(value + 0.1, 1), "multipleOf": 0.1}
