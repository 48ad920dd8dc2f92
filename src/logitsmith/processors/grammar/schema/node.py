"""One object in a user's schema, whose keywords are checked as they are read."""

from dataclasses import dataclass
from typing import Any

from logitsmith.params.errors import brief_json
from logitsmith.processors.grammar.schema.formulas import path_to, shown

_KINDS = {list: "an array", dict: "an object", str: "a string", bool: "true or false"}


@dataclass(frozen=True)
class Node:
    schema: Any
    path: str
    resolver: Any  # `referencing`'s, which knows what a `$ref` means here

    def __contains__(self, keyword: str) -> bool:
        return isinstance(self.schema, dict) and keyword in self.schema

    def at(self, keyword: str) -> str:
        return path_to(self.path, keyword)

    def child(self, step: str | int) -> "Node":
        return Node(self.schema[step], path_to(self.path, step), self.resolver)

    def listed(self, keyword: str) -> list["Node"]:
        return [self.child(keyword).child(index) for index in range(len(self.get(keyword, list, [])))]

    def named(self, keyword: str) -> dict[str, "Node"]:
        return {name: self.child(keyword).child(name) for name in self.get(keyword, dict, {})}

    def get(self, keyword: str, kind: type, default: Any = None) -> Any:
        if keyword in self and not isinstance(self.schema[keyword], kind):
            raise self.child(keyword).malformed(_KINDS[kind])
        return self.schema.get(keyword, default)

    def number(self, keyword: str, default: Any = None) -> Any:
        if keyword in self and type(self.schema[keyword]) not in (int, float):
            raise self.child(keyword).malformed("a number")
        return self.schema.get(keyword, default)

    def count(self, keyword: str, default: Any) -> Any:
        if keyword not in self:
            return default
        if (count := self.number(keyword)) < 0 or count % 1:
            raise self.child(keyword).malformed("a whole number, 0 or more")
        return int(count)

    def names(self) -> tuple[str, ...]:
        """For a node that is a list of names."""
        if not isinstance(self.schema, list) or not all(isinstance(name, str) for name in self.schema):
            raise self.malformed("an array of strings")
        return tuple(dict.fromkeys(self.schema))

    def malformed(self, expected: str) -> ValueError:
        return ValueError(f"{shown(self.path)} must be {expected}, got {brief_json(self.schema)}")
