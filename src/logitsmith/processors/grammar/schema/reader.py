"""Reads a schema of any draft as a formula. Every keyword counts, whichever draft the schema names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from referencing import Specification

from logitsmith.processors.grammar.schema import references
from logitsmith.processors.grammar.schema.formulas import (
    ANYTHING,
    NOTHING,
    Conditional,
    Formula,
    OneOf,
    Reference,
    Tag,
    all_of,
    any_of,
    negation,
)
from logitsmith.processors.grammar.schema.keywords import Keywords, formula_of_values
from logitsmith.processors.grammar.schema.node import Node
from logitsmith.processors.grammar.schema.patterns import Patterns
from logitsmith.processors.grammar.schema.shapes import EVERY_TYPE, Object, constants
from logitsmith.processors.grammar.schema.unevaluated import Unevaluated

_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_DECLARING = ("properties", "additionalProperties", "items", "prefixItems")


def formula_of(schema: dict[str, Any], patterns: Patterns) -> Formula:
    *first_drafts, last_draft = references.drafts_of(schema)
    for draft in first_drafts:
        try:
            return _Reader(draft, patterns).whole(schema)
        except references.Dangling:
            continue
    return _Reader(last_draft, patterns).whole(schema)


class _Reader:
    def __init__(self, draft: Specification[Any], patterns: Patterns) -> None:
        self._draft = draft
        self._keywords = Keywords(self._child, patterns)
        self._unevaluated = Unevaluated(self._keywords, self._child, draft)
        self._references: dict[int, Reference] = {}  # by the id of the schema that they name
        self._targets: list[tuple[Reference, Node]] = []

    def whole(self, schema: dict[str, Any]) -> Formula:
        root = self._reference(references.root_of(schema, self._draft))
        for reference, node in self._targets:  # the list grows as they are read
            reference.target = self._formula(node)
        for reference, _ in reversed(self._targets):
            reference.target = _past_references(reference)
        return root

    def _reference(self, node: Node) -> Formula:
        if id(node.schema) not in self._references:
            self._references[id(node.schema)] = reference = Reference(NOTHING)
            self._targets.append((reference, node))
        return self._references[id(node.schema)]

    def _child(self, node: Node) -> Formula:
        return self._formula(references.entered(node, self._draft))

    def _formula(self, node: Node) -> Formula:
        if isinstance(node.schema, bool):
            return ANYTHING if node.schema else NOTHING
        if not isinstance(node.schema, dict):
            raise node.malformed("a schema")
        if "x-guidance" in node:
            raise ValueError("a schema must not set x-guidance, which could loosen it")
        formula = all_of(*self._parts(node))
        return any_of(formula, constants([None])) if node.schema.get("nullable") is True else formula

    def _parts(self, node: Node) -> Iterator[Formula]:
        """In the order of the keywords, which is the order that an object's properties are then written in."""
        own_place = next((keyword for keyword in node.schema if keyword in _DECLARING), next(iter(node.schema), None))
        for keyword in node.schema:
            if keyword == own_place:
                yield self._keywords.formula(node)
            yield self._applied(node, keyword)
        yield self._unevaluated.formula(node)

    def _applied(self, node: Node, keyword: str) -> Formula:
        match keyword:
            case "$ref":
                return self._reference(references.target_of(node))
            case "const" | "enum":
                values = [node.schema[keyword]] if keyword == "const" else node.get(keyword, list)
                return formula_of_values(values, node.at(keyword))
            case "allOf" | "anyOf":
                return (all_of if keyword == "allOf" else any_of)(*map(self._child, node.listed(keyword)))
            case "oneOf":
                return all_of(_tag(node), OneOf(tuple(map(self._child, node.listed(keyword))), node.at(keyword)))
            case "not":
                return negation(self._child(node.child(keyword)), node.at(keyword))
            case "if" if "then" in node or "else" in node:
                return self._conditional(node)
            case _ if keyword in _DEPENDENCIES:
                return all_of(*(self._dependency(name, each) for name, each in node.named(keyword).items()))
            case "$dynamicRef" | "$recursiveRef":
                return any_of(*(shape.with_gap(node.at(keyword), "its target can vary") for shape in EVERY_TYPE))
        return ANYTHING

    def _conditional(self, node: Node) -> Formula:
        parts = (self._child(node.child(each)) if each in node else ANYTHING for each in ("if", "then", "else"))
        condition, then, otherwise = parts
        return Conditional(condition, then, otherwise, node.at("if"))

    def _dependency(self, name: str, node: Node) -> Formula:
        if isinstance(node.schema, str):  # as in draft 3
            node = replace(node, schema=[node.schema])
        then = Object(required=node.names()) if isinstance(node.schema, list) else self._child(node)
        return Conditional(Object(required=(name,)), then, ANYTHING, node.path)


def _tag(node: Node) -> Formula:
    discriminator = node.schema.get("discriminator")
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return Tag(name, node.at("discriminator")) if isinstance(name, str) else ANYTHING


def _past_references(formula: Formula) -> Formula:
    passed = set()
    while isinstance(formula, Reference):
        if formula in passed:
            return NOTHING
        passed.add(formula)
        formula = formula.target
    return formula
