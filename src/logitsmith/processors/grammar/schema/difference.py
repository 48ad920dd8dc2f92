"""The values of one shape that are not values of another. The other's conditions and gaps are left to the caller."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from logitsmith.processors.grammar.schema import limits, numbers
from logitsmith.processors.grammar.schema.formulas import ANYTHING, Formula, all_of, negation
from logitsmith.processors.grammar.schema.shapes import (
    Array,
    Constants,
    KeyRule,
    Number,
    Object,
    Shape,
    Sized,
    String,
    admits,
)
from logitsmith.processors.grammar.schema.solver import Solver

_Sized = TypeVar("_Sized", bound=Sized)


class Difference:
    def __init__(self, solver: Solver, has_values: Callable[[Formula], bool]) -> None:
        self._solver, self._has_values = solver, has_values

    def have_other_tags(self, shape: Shape, other: Shape) -> bool:
        """A quick proof that two objects are apart, for unions of hundreds."""
        if not isinstance(shape, Object) or not isinstance(other, Object):
            return False
        return any(self._tells_apart(name, shape, other) for name in shape.required)

    def _tells_apart(self, name: str, shape: Object, other: Object) -> bool:
        own = self._solver.constants(shape.value(name))
        others = own and self._solver.constants(other.value(name))
        return bool(own and others and own.isdisjoint(others))

    def at_little_cost(self, shape: Shape, other: Shape) -> Shape | None:
        """One shape outside `other`, which only lacks a key that `shape` never declared, or must have its tag."""
        if not isinstance(shape, Object) or not isinstance(other, Object) or not shape.properties:
            return None
        for name in other.required:
            if name not in shape.properties and name not in shape.required:
                return shape.forbidding(name)
        tags = (name for name in shape.optional if len(self._solver.constants(shape.value(name)) or ()) == 1)
        return next((shape.requiring(name) for name in tags if self._tells_apart(name, shape, other)), None)

    def between(self, shape: Shape, other: Shape, path: str) -> list[Shape]:
        """For two shapes that overlap."""
        match shape, other:
            case Constants(values), _:
                return [replace(shape, values={key: each for key, each in values.items() if not admits(other, each)})]
            case Number() as number, _:
                return list(numbers.difference(number, other, path))
            case String() as string, _:
                return list(_strings(string, other))
            case Array() as array, Array() as other_array:
                return list(self._arrays(array, other_array, path))
        assert isinstance(shape, Object) and isinstance(other, Object)
        return list(self._objects(shape, other, path))

    def _arrays(self, shape: Array, other: Array, path: str) -> Iterator[Shape]:
        yield from _other_sizes(shape, other)
        yield from self._other_items(shape, other, path)
        for wanted in (each for each in other.contains if each not in shape.contains):
            unwanted = negation(wanted.formula, path)
            prefix, rest = tuple(all_of(item, unwanted) for item in shape.prefix), all_of(shape.rest, unwanted)
            none = replace(shape, prefix=prefix, rest=rest)
            yield none if wanted.least == 1 else shape.with_gap(path, "matching items cannot be counted")
        can_share_two = not any(self._solver.are_apart(shape.item(index), other.item(index)) for index in (0, 1))
        if other.is_unique and not shape.is_unique and shape.most > 1 and can_share_two:
            yield shape.with_gap(path, "an item cannot be made to repeat")

    def _other_items(self, shape: Array, other: Array, path: str) -> Iterator[Shape]:
        for index in range(int(min(max(len(shape.prefix), len(other.prefix)) + limits.FIRST_ITEMS, shape.most))):
            if self._solver.are_apart(shape.item(index), other.item(index)):
                yield replace(shape, least=max(shape.least, index + 1))
                return
            if self._has_values(all_of(shape.item(index), unlike := negation(other.item(index), path))):
                yield shape.with_item(index, unlike)

    def _objects(self, shape: Object, other: Object, path: str) -> Iterator[Shape]:
        """A key that `shape` does not declare is forced on it only if nothing else sets it apart."""
        pieces: list[Shape] = [*_other_sizes(replace(shape, least=max(shape.least, len(shape.required))), other)]
        lacking = [name for name in other.required if name not in shape.required]
        placeholders = [name for name in lacking if self._is_placeholder(name, shape, other)]
        for name in lacking:
            pieces.append(shape.forbidding(name))
            shape = shape.requiring(name) if shape.properties else shape
        names = dict.fromkeys([*shape.properties, *shape.required])
        pieces += self._other_values(shape, other, (name for name in names if name not in placeholders), path)
        yield from pieces
        if not pieces or not shape.properties:
            undeclared = [name for name in other.properties if name not in (*shape.properties, *shape.required)]
            yield from self._other_values(shape, other, undeclared, path)
            yield from self._other_keys(shape, other, path)

    def _is_placeholder(self, name: str, shape: Object, other: Object) -> bool:
        """Whether `shape` only lists a name, for `other` to describe as an object. Nobody wants a malformed one."""
        described = self._solver.shapes(other.value(name))
        return shape.properties.get(name) is ANYTHING and all(isinstance(each, Object) for each in described)

    def _other_values(self, shape: Object, other: Object, names: Iterable[str], path: str) -> Iterator[Shape]:
        for name in names:
            unlike = negation(other.value(name), path)
            if not self._solver.is_possible(shape.value(name)):
                continue
            if self._solver.are_apart(shape.value(name), other.value(name)):
                yield shape.requiring(name)
                shape = shape.forbidding(name)  # so that the next pieces do not overlap this one
            elif self._has_values(all_of(shape.value(name), unlike)):
                yield shape.with_value(name, unlike).requiring(name)

    def _other_keys(self, shape: Object, other: Object, path: str) -> Iterator[Shape]:
        """Objects with keys that neither shape declares, all of which break one rule of `other`."""
        shape = shape.declaring(shape.required)
        shape = shape.forbidding(
            *(name for name in {**shape.properties, **other.properties} if name not in shape.required)
        )
        shape = replace(shape, least=max(shape.least, len(shape.required) + 1))
        for rule in (rule for rule in other.rules if rule not in shape.rules):
            patterns = {pattern: negation(value, path) for pattern, value in rule.patterns.items()}
            yield replace(shape, rules=(*shape.rules, KeyRule(patterns, negation(rule.otherwise, path))))
        if other.names is not ANYTHING:
            yield replace(shape, names=all_of(shape.names, negation(other.names, path)))


def _strings(shape: String, other: Shape) -> Iterator[Shape]:
    if isinstance(other, Constants):
        texts = [value for value in other.values.values() if isinstance(value, str) and shape.admits(value)]
        yield replace(shape, besides=(*shape.besides, *texts))
    elif isinstance(other, String):
        yield from _other_sizes(shape, other)
        for pattern in (pattern for pattern in other.patterns if pattern not in shape.patterns):
            yield replace(shape, unmatched=(*shape.unmatched, pattern))


def _other_sizes(shape: _Sized, other: Sized) -> Iterator[_Sized]:
    if shape.least < other.least:
        yield replace(shape, most=min(shape.most, other.least - 1))
    if other.most < shape.most:
        yield replace(shape, least=max(shape.least, int(other.most) + 1))
