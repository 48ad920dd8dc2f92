"""Finds what a `$ref` names. No other document is fetched; JSON Schema's own meta-schemas are at hand."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing import Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from logitsmith.params.errors import brief_json
from logitsmith.processors.grammar.schema.formulas import shown
from logitsmith.processors.grammar.schema.node import Node

# `referencing` takes a schema to be well formed, and raises these where it searches one that is not.
_MALFORMED = AttributeError, LookupError, TypeError, ValueError


class Dangling(ValueError):
    """A reference to nothing."""


def drafts_of(schema: dict[str, Any]) -> list[Specification[Any]]:
    """The drafts to try in turn. A schema that names an old one often uses the latest one's `$id` or `$anchor`."""
    named = specification_with(str(schema.get("$schema")), default=DRAFT202012)
    return [named] if named is DRAFT202012 else [named, DRAFT202012]


def root_of(schema: dict[str, Any], draft: Specification[Any]) -> Node:
    base = _id_of(schema, draft)
    return Node(schema, "#", REGISTRY.with_resource(base, draft.create_resource(schema)).resolver(base))


def entered(node: Node, draft: Specification[Any]) -> Node:
    """A schema that has been reached from its parent. Its `$id` changes what the references in it mean."""
    if _id_of(node.schema, draft):
        return replace(node, resolver=node.resolver.in_subresource(draft.create_resource(node.schema)))
    return node


def target_of(node: Node) -> Node:
    reference = node.get("$ref", str)
    with suppress(Unresolvable, *_MALFORMED):
        found = node.resolver.lookup(reference)
        return Node(found.contents, reference, found.resolver)
    raise Dangling(f"{shown(node.at('$ref'))} must name a part of this schema, got {brief_json(reference)}")


def _id_of(schema: Any, draft: Specification[Any]) -> str:
    with suppress(*_MALFORMED):
        return draft.create_resource(schema).id() or ""
    return ""
