"""Reads `unevaluatedProperties` and `unevaluatedItems`, where what is evaluated does not depend on the value."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from referencing import Specification

from logitsmith.processors.grammar.schema import references
from logitsmith.processors.grammar.schema.formulas import ANYTHING, Formula, all_of, any_of
from logitsmith.processors.grammar.schema.keywords import Keywords
from logitsmith.processors.grammar.schema.node import Node
from logitsmith.processors.grammar.schema.shapes import EVERY_TYPE, Array, Object, Shape

_VARIES = "what it applies to depends on the value"
_UNKNOWN = ("$dynamicRef", "$recursiveRef")


class Unevaluated:
    def __init__(self, keywords: Keywords, read: Callable[[Node], Formula], draft: Specification[Any]) -> None:
        self._keywords, self._read, self._draft = keywords, read, draft

    def formula(self, node: Node) -> Formula:
        parts = []
        for keyword, shape_of in (("unevaluatedProperties", self._object), ("unevaluatedItems", self._array)):
            if keyword in node and (rest := self._read(node.child(keyword))) is not ANYTHING:
                shape = shape_of(self._applied(node, _always), self._applied(node, _ever), rest)
                parts.append(any_of(*(shape if type(each) is type(shape) else each for each in EVERY_TYPE)))
        return all_of(*parts)

    def _object(self, always: list[Node], ever: list[Node], rest: Formula) -> Shape:
        if _takes_all_keys(always):
            return Object()
        names, patterns = _named(always, "properties"), _named(always, "patternProperties")
        same_keys = (names.keys(), patterns.keys()) == tuple(
            _named(ever, keyword).keys() for keyword in ("properties", "patternProperties")
        )
        if not same_keys or _takes_all_keys(ever) or _has(ever, *_UNKNOWN):
            return Object().with_gap(always[0].at("unevaluatedProperties"), _VARIES)
        shape = self._keywords.with_keys({text: replace(each, schema=True) for text, each in patterns.items()}, rest)
        return replace(shape, properties=dict.fromkeys(names, ANYTHING))

    def _array(self, always: list[Node], ever: list[Node], rest: Formula) -> Shape:
        if _takes_all_items(always):
            return Array()
        if (
            _prefix_length(always) != _prefix_length(ever)
            or _takes_all_items(ever)
            or _has(ever, "contains", *_UNKNOWN)
        ):
            return Array().with_gap(always[0].at("unevaluatedItems"), _VARIES)
        return Array((ANYTHING,) * _prefix_length(always), rest)

    def _applied(self, node: Node, subschemas: Callable[[Node], list[Node]]) -> list[Node]:
        """The node, and then the schemas that it applies to the same value."""
        found, seen = [node], {id(node.schema)}
        for each in found:
            inner = [references.entered(part, self._draft) for part in subschemas(each)]
            for part in inner + ([references.target_of(each)] if "$ref" in each else []):
                if isinstance(part.schema, dict) and id(part.schema) not in seen:
                    seen.add(id(part.schema))
                    found.append(part)
        return found


def _always(node: Node) -> list[Node]:
    return node.listed("allOf")


def _ever(node: Node) -> list[Node]:
    listed = [part for keyword in ("allOf", "anyOf", "oneOf") for part in node.listed(keyword)]
    dependent = [part for keyword in ("dependentSchemas", "dependencies") for part in node.named(keyword).values()]
    return [*listed, *dependent, *(node.child(keyword) for keyword in ("if", "then", "else") if keyword in node)]


def _has(nodes: list[Node], *keywords: str) -> bool:
    return any(keyword in node for node in nodes for keyword in keywords)


def _named(nodes: list[Node], keyword: str) -> dict[str, Node]:
    return {name: each for node in nodes for name, each in node.named(keyword).items()}


def _takes_all_keys(nodes: list[Node]) -> bool:
    return _has(nodes, "additionalProperties") or _has(nodes[1:], "unevaluatedProperties")


def _takes_all_items(nodes: list[Node]) -> bool:
    rests = ["additionalItems" if isinstance(node.schema.get("items"), list) else "items" for node in nodes]
    return any(rest in node for rest, node in zip(rests, nodes, strict=True)) or _has(nodes[1:], "unevaluatedItems")


def _prefix_length(nodes: list[Node]) -> int:
    prefixes = [node.schema.get(keyword) for node in nodes for keyword in ("prefixItems", "items")]
    return max((len(prefix) for prefix in prefixes if isinstance(prefix, list)), default=0)
