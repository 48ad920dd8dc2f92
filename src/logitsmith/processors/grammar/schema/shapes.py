"""Sets of values of one JSON type, and their intersections."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

from logitsmith.processors.grammar.schema.formulas import ANYTHING, NOTHING, Condition, Formula, Gap, all_of
from logitsmith.processors.grammar.schema.patterns import Pattern

Scalar = str | float | bool | None
Key = tuple[bool, Scalar]  # tells true from 1, but not 1 from 1.0
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False, kw_only=True)
class Shape(Formula):
    conditions: tuple[Condition, ...] = ()  # that its values must also meet
    gaps: tuple[Gap, ...] = ()
    paths: Mapping[str, str] = field(default_factory=dict)  # of its keywords, for messages

    @cached_property
    def is_whole_type(self) -> bool:
        if isinstance(self, Constants):
            return False
        whole = type(self)(paths=self.paths)
        return all(getattr(self, each.name) == getattr(whole, each.name) for each in fields(self))

    def with_gap(self, path: str, reason: str) -> Self:
        return replace(self, gaps=(*self.gaps, Gap(path, reason)))

    def path_of(self, *keywords: str) -> str:
        """Of the first keyword that it has. A shape that `not` or `oneOf` has narrowed has their path under `not`."""
        return next((self.paths[keyword] for keyword in (*keywords, "not") if keyword in self.paths), "#")


@dataclass(frozen=True, eq=False)
class Constants(Shape):
    """Null and the booleans are only ever constants."""

    values: Mapping[Key, Scalar]


class Bound(NamedTuple):
    value: float
    is_exclusive: bool = False


NO_LOWER, NO_UPPER = Bound(-math.inf), Bound(math.inf)


@dataclass(frozen=True, eq=False)
class Number(Shape):
    is_integer: bool = False
    lower: Bound = NO_LOWER
    upper: Bound = NO_UPPER
    divisor: Fraction | None = None

    def admits(self, number: float) -> bool:
        above = number > self.lower.value or Bound(number) == self.lower
        below = number < self.upper.value or Bound(number) == self.upper
        return above and below and not (self.step and as_written(number) % self.step)

    @property
    def step(self) -> Fraction | None:
        """Each of its values is a multiple of this."""
        return _common_multiple(self.divisor, Fraction(1) if self.is_integer else None)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sized(Shape):
    least: int = 0  # characters, items or properties
    most: float = math.inf


@dataclass(frozen=True, eq=False)
class String(Sized):
    patterns: tuple[Pattern, ...] = ()
    unmatched: tuple[Pattern, ...] = ()  # patterns that must not match
    besides: tuple[str, ...] = ()  # texts that are ruled out

    def admits(self, text: str) -> bool:
        if not self.least <= len(text) <= self.most or text in self.besides:
            return False
        return all(each.matches(text) for each in self.patterns) and not any(p.matches(text) for p in self.unmatched)


class Contains(NamedTuple):
    formula: Formula
    least: int
    path: str


@dataclass(frozen=True, eq=False)
class Array(Sized):
    prefix: tuple[Formula, ...] = ()
    rest: Formula = ANYTHING
    is_unique: bool = False
    contains: tuple[Contains, ...] = ()

    def item(self, index: int) -> Formula:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def with_item(self, index: int, formula: Formula) -> Self:
        """The arrays that have an item at `index` which fits `formula`."""
        prefix = [self.item(each) for each in range(max(index + 1, len(self.prefix)))]
        prefix[index] = all_of(prefix[index], formula)
        return replace(self, prefix=tuple(prefix), least=max(self.least, index + 1))

    @property
    def needs(self) -> list[Formula]:
        return [*self.prefix, self.rest][: self.least]


class KeyRule(NamedTuple):
    """One schema's `patternProperties` and `additionalProperties`."""

    patterns: Mapping[Pattern, Formula]
    otherwise: Formula

    def value(self, name: str) -> Formula:
        return self.value_if(lambda pattern: pattern.matches(name))

    def value_if(self, is_matched: Callable[[Pattern], bool]) -> Formula:
        matching = [formula for pattern, formula in self.patterns.items() if is_matched(pattern)]
        return all_of(*matching) if matching else self.otherwise


@dataclass(frozen=True, eq=False)
class Object(Sized):
    properties: Mapping[str, Formula] = field(default_factory=dict)  # each with the patterns that match it applied
    required: tuple[str, ...] = ()
    rules: tuple[KeyRule, ...] = ()  # all of which hold for each key outside `properties`
    names: Formula = ANYTHING

    def value(self, name: str) -> Formula:
        return self.properties.get(name) or all_of(*(rule.value(name) for rule in self.rules))

    def with_value(self, name: str, formula: Formula) -> Self:
        return replace(self, properties={**self.properties, name: all_of(self.value(name), formula)})

    def declaring(self, names: Iterable[str]) -> Self:
        return replace(self, properties={**self.properties, **{name: self.value(name) for name in names}})

    def requiring(self, name: str) -> Self:
        return replace(self, required=_joined(self.required, (name,)))

    def forbidding(self, *names: str) -> Self:
        return replace(self, properties={**self.properties, **dict.fromkeys(names, NOTHING)})

    @property
    def optional(self) -> list[str]:
        required = set(self.required)
        return [name for name, value in self.properties.items() if value is not NOTHING and name not in required]

    @property
    def needs(self) -> list[Formula]:
        return [self.value(name) for name in self.required]


def constants(values: Iterable[Scalar]) -> Constants:
    found: dict[Key, Scalar] = {}
    for value in values:
        if not isinstance(found.get(key_of(value)), float):  # 1.0 has the spelling 1 as well
            found[key_of(value)] = value
    return Constants(found)


def key_of(value: Scalar) -> Key:
    return isinstance(value, bool), value


def as_written(number: float) -> Fraction:
    """The decimal number that the schema gave, of which a float is only the nearest."""
    return Fraction(repr(number))


EVERY_TYPE = constants([None, True, False]), Number(), String(), Array(), Object()
CLOSED = KeyRule({}, NOTHING)


def admits(shape: Shape, value: Scalar) -> bool:
    """Whatever the shape's conditions and gaps may say."""
    if isinstance(shape, Constants):
        return key_of(value) in shape.values
    if isinstance(value, str):
        return isinstance(shape, String) and shape.admits(value)
    return isinstance(shape, Number) and value is not None and not isinstance(value, bool) and shape.admits(value)


def intersection(first: Shape, second: Shape) -> Shape | None:
    """None if their types or constants differ. The first shape's properties come first."""
    if type(first) is type(second) and (first.is_whole_type or second.is_whole_type):
        return first if second.is_whole_type else second  # the very shape, so that it is written only once
    shape = _typed_intersection(first, second)
    if shape is None or (isinstance(shape, Constants) and not shape.values):
        return None
    if isinstance(shape, Sized) and isinstance(first, Sized) and isinstance(second, Sized):
        shape = replace(shape, least=max(first.least, second.least), most=min(first.most, second.most))
    conditions, gaps = _joined(first.conditions, second.conditions), _joined(first.gaps, second.gaps)
    return replace(shape, conditions=conditions, gaps=gaps, paths={**first.paths, **second.paths})


def _typed_intersection(first: Shape, second: Shape) -> Shape | None:
    match first, second:
        case (Constants(), Array() | Object()) | (Array() | Object(), Constants()):
            return None
        case (Constants() as listed, other) | (other, Constants() as listed):
            return _admitted(listed, other)
        case Number() as a, Number() as b:
            upper = min(a.upper, b.upper, key=lambda bound: (bound.value, not bound.is_exclusive))
            divisor = _common_multiple(a.divisor, b.divisor)
            return Number(a.is_integer or b.is_integer, max(a.lower, b.lower), upper, divisor)
        case String() as a, String() as b:
            unmatched = _joined(a.unmatched, b.unmatched)
            return String(_joined(a.patterns, b.patterns), unmatched, _joined(a.besides, b.besides))
        case Array() as a, Array() as b:
            prefix = tuple(all_of(a.item(at), b.item(at)) for at in range(max(len(a.prefix), len(b.prefix))))
            return Array(prefix, all_of(a.rest, b.rest), a.is_unique or b.is_unique, _joined(a.contains, b.contains))
        case Object() as a, Object() as b:
            properties = {name: all_of(a.value(name), b.value(name)) for name in {**a.properties, **b.properties}}
            rules = (*a.rules, *(rule for rule in b.rules if rule not in a.rules))
            return Object(properties, _joined(a.required, b.required), rules, all_of(a.names, b.names))
    return None


def _admitted(listed: Constants, other: Shape) -> Constants:
    """A whole float loses its spelling with a decimal point where the other shape asks for an integer."""
    values = {key: value for key, value in listed.values.items() if admits(other, value)}
    for key, value in values.items():
        if isinstance(value, float) and isinstance(other, Constants):
            values[key] = other.values[key]
        elif isinstance(value, float) and isinstance(other, Number) and other.is_integer:
            values[key] = int(value)
    return Constants(values)


def _common_multiple(first: Fraction | None, second: Fraction | None) -> Fraction | None:
    if first is None or second is None:
        return first or second
    return Fraction(math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator))


def _joined(first: tuple[_T, ...], second: tuple[_T, ...]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second
