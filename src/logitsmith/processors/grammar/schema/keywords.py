"""Reads the keywords that constrain one type of value."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from logitsmith.processors.grammar.schema.formulas import ANYTHING, NOTHING, Formula, all_of, any_of
from logitsmith.processors.grammar.schema.node import Node
from logitsmith.processors.grammar.schema.patterns import Patterns
from logitsmith.processors.grammar.schema.regex.terms import Unsupported
from logitsmith.processors.grammar.schema.shapes import (
    CLOSED,
    Array,
    Bound,
    Contains,
    KeyRule,
    Number,
    Object,
    Shape,
    String,
    as_written,
    constants,
)

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_KEYWORDS = {
    *("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("properties", "patternProperties", "additionalProperties", "required", "propertyNames"),
    *("minProperties", "maxProperties"),
}


class Keywords:
    def __init__(self, read: Callable[[Node], Formula], patterns: Patterns) -> None:
        self._read, self._patterns = read, patterns

    def formula(self, node: Node) -> Formula:
        paths = {keyword: node.at(keyword) for keyword in node.schema if keyword in _KEYWORDS}
        if not paths:
            return ANYTHING
        return any_of(*(replace(self._shape(node, name), paths=paths) for name in _types(node)))

    def _shape(self, node: Node, name: str) -> Shape:
        if name in ("null", "boolean"):
            return constants([None] if name == "null" else [True, False])
        if name in ("number", "integer"):
            return _number(node, is_integer=name == "integer")
        return {"string": self._string, "array": self._array, "object": self._object}[name](node)

    def _string(self, node: Node) -> Shape:
        known = self._patterns.of_format(node.get("format", str, ""))
        shape = String((known,) if known else (), **_sizes(node, "Length"))
        if "pattern" not in node:
            return shape
        try:
            return replace(shape, patterns=(self._patterns.of_text(node.get("pattern", str)), *shape.patterns))
        except Unsupported as error:
            return shape.with_gap(node.at("pattern"), str(error))

    def _array(self, node: Node) -> Shape:
        is_old_tuple = isinstance(node.schema.get("items"), list)  # as before draft 2020-12
        prefix, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        shape = Array(
            prefix=tuple(map(self._read, node.listed(prefix))),
            rest=self._optional(node, rest),
            is_unique=node.get("uniqueItems", bool, False),
            **_sizes(node, "Items"),
        )
        return self._containing(node, shape) if "contains" in node else shape

    def _containing(self, node: Node, shape: Array) -> Shape:
        if least := node.count("minContains", 1):
            shape = replace(shape, contains=(Contains(self._optional(node, "contains"), least, node.at("contains")),))
        if node.count("maxContains", math.inf) < shape.most:
            return shape.with_gap(node.at("maxContains"), "matching items cannot be counted")
        return shape

    def _object(self, node: Node) -> Shape:
        shape = self.with_keys(node.named("patternProperties"), self._optional(node, "additionalProperties"))
        patterns = KeyRule(shape.rules[0].patterns if shape.rules else {}, ANYTHING)
        declared = node.named("properties")
        return replace(
            shape,
            properties={name: all_of(self._read(each), patterns.value(name)) for name, each in declared.items()},
            required=_required(node),
            names=self._optional(node, "propertyNames"),
            **_sizes(node, "Properties"),
        )

    def with_keys(self, patterns: dict[str, Node], otherwise: Formula) -> Object:
        """The objects whose values fit the patterns that their keys match, or else `otherwise`."""
        shape, values = Object(), {}
        for text, node in patterns.items():
            try:
                pattern = self._patterns.of_text(text)
            except Unsupported as error:
                shape, otherwise = shape.with_gap(node.path, str(error)), ANYTHING  # any other key might match it
            else:
                values[pattern] = self._read(node)
        return replace(shape, rules=(KeyRule(values, otherwise),)) if values or otherwise is not ANYTHING else shape

    def _optional(self, node: Node, keyword: str) -> Formula:
        return self._read(node.child(keyword)) if keyword in node else ANYTHING


def formula_of_values(values: list[Any], path: str) -> Formula:
    """What `enum` means."""
    scalars = constants(value for value in values if not isinstance(value, list | dict))
    containers = [_container(value, path) for value in values if isinstance(value, list | dict)]
    return any_of(replace(scalars, paths={"enum": path}) if scalars.values else NOTHING, *containers)


def _container(value: list[Any] | dict[str, Any], path: str) -> Shape:
    if isinstance(value, list):
        return Array(tuple(formula_of_values([item], path) for item in value), least=len(value), most=len(value))
    return Object({name: formula_of_values([item], path) for name, item in value.items()}, tuple(value), (CLOSED,))


def _types(node: Node) -> list[str]:
    given = node.schema.get("type", list(_TYPES))
    names = given if isinstance(given, list) else [given]
    if not all(name in (*_TYPES, "integer") for name in names):
        raise node.child("type").malformed(f"one or more of {', '.join(_TYPES)} and integer")
    return names


def _number(node: Node, is_integer: bool) -> Number:
    lower = max(_bounds(node, "minimum", "exclusiveMinimum", -math.inf))
    uppers = _bounds(node, "maximum", "exclusiveMaximum", math.inf)
    upper = min(uppers, key=lambda bound: (bound.value, not bound.is_exclusive))
    if (divisor := node.number("multipleOf")) == 0:
        raise node.child("multipleOf").malformed("more than 0")
    return Number(is_integer, lower, upper, divisor and as_written(abs(divisor)))


def _bounds(node: Node, inclusive: str, exclusive: str, unbounded: float) -> list[Bound]:
    value, flag = node.number(inclusive, unbounded), node.schema.get(exclusive, False)
    if isinstance(flag, bool):  # as in draft 4
        return [Bound(value, flag)]
    return [Bound(value), Bound(node.number(exclusive), is_exclusive=True)]


def _sizes(node: Node, unit: str) -> dict[str, Any]:
    return {"least": node.count(f"min{unit}", 0), "most": node.count(f"max{unit}", math.inf)}


def _required(node: Node) -> tuple[str, ...]:
    """In draft 3, a property says itself that it is required."""
    is_listed = not isinstance(node.schema.get("required", False), bool)
    declared = node.get("properties", dict, {})
    flagged = [name for name, each in declared.items() if isinstance(each, dict) and each.get("required") is True]
    return tuple(dict.fromkeys([*(node.child("required").names() if is_listed else ()), *flagged]))
