"""Finds the `$ref`s of a schema that must always lead back to themselves. llguidance would nest into them for ever."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, derived, reachable


def endless_references(schema: dict[str, Any]) -> set[str]:
    """The references that no finite value fits. Raises ValueError if the schema itself needs one of them."""
    objects = list(_objects(schema))
    if any(isinstance(each.get("$id"), str) for each in objects[1:]):  # it changes what a pointer under it means
        return set()
    targets = {each["$ref"]: Node(Kind.SEQUENCE) for each in objects if isinstance(each.get("$ref"), str)}
    if not targets:
        return set()
    needs = _Needs(targets)
    for reference, node in targets.items():
        node.children = [needs.of(_resolved(reference, schema))]
    root = needs.of(schema)
    nodes = reachable(Node(Kind.CHOICE, [root, *targets.values()]))
    finite = derived(nodes, lambda node: 1 if node.kind is Kind.CHOICE else len(node.children))
    if root not in finite:
        raise ValueError("no text fits it, since a $ref that it needs can never end")
    return {reference for reference, node in targets.items() if node not in finite}


class _Needs:
    """What a schema's value cannot do without: all the children of a sequence, and one child of a choice."""

    def __init__(self, targets: dict[str, Node]) -> None:
        self._targets = targets
        self._nodes: dict[int, Node] = {}  # by the id of a schema, since references may overlap

    def of(self, schema: Any) -> Node:
        if not isinstance(schema, dict):
            return Node(Kind.SEQUENCE)
        if id(schema) not in self._nodes:
            children = [self.of(part) for part in (*_listed(schema, "allOf"), *_required_members(schema))]
            for keyword in ("anyOf", "oneOf"):
                if options := _listed(schema, keyword):
                    children.append(Node(Kind.CHOICE, [self.of(option) for option in options]))
            if isinstance(schema.get("$ref"), str):
                children.append(self._targets[schema["$ref"]])
            self._nodes[id(schema)] = Node(Kind.SEQUENCE, children)
        return self._nodes[id(schema)]


def _required_members(schema: dict[str, Any]) -> list[Any]:
    properties, least = schema.get("properties"), schema.get("minItems")
    if schema.get("type") in ("object", ["object"]) and isinstance(properties, dict):
        return [properties.get(name) for name in _listed(schema, "required") if isinstance(name, str)]
    if schema.get("type") in ("array", ["array"]) and isinstance(least, int) and least > 0:
        return [*_listed(schema, "prefixItems"), schema.get("items")][:least]
    return []


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _objects(data: Any) -> Iterator[dict[str, Any]]:
    values = [data]
    for value in values:
        if isinstance(value, dict):
            yield value
            values += value.values()
        elif isinstance(value, list):
            values += value


def _resolved(reference: str, schema: dict[str, Any]) -> Any:
    """What a local JSON pointer names. None for any other reference, which llguidance resolves or refuses."""
    start, *steps = unquote(reference).split("/")
    found: Any = schema if start == "#" else None
    for step in steps:
        if isinstance(found, list) and step.isdecimal() and len(step) < 9 and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found
