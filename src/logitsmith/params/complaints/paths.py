"""pydantic puts the label of a union's branch among the keys of an error's path. The schema shows which is which."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from logitsmith.params.complaints.wording import KEY

_WRAPPED = ("schema", "lax_schema", "strict_schema", "python_schema", "arguments_schema")  # these add no step


@dataclass(frozen=True)
class Branch:
    """A step of a path that names no part of the value, but the branch of a union that was tried."""

    label: int | str


def marked_path(path: Sequence[int | str], schema: Any) -> tuple[Any, ...]:
    """`path`, with a `Branch` for each label. `schema` is the core schema of the model that gave the error."""
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    steps: list[Any] = []
    candidates = [schema]  # for the value at `steps`: a label does not always say which branch it stands for
    for step in path:
        unwrapped = {id(inner): inner for each in candidates for inner in _unwrapped(each, definitions)}.values()
        fields = [inner for each in unwrapped for inner in _fields_named(each, step)]
        branches = [branch for each in unwrapped for branch in _branches(each, step, definitions)]
        is_label = KEY in steps[1:] or (branches and not fields and step != KEY)  # a key has no parts
        steps.append(Branch(step) if is_label else step)
        candidates = fields or branches or [inner for each in unwrapped for inner in _items(each, step)]
    return tuple(steps)


def _unwrapped(schema: Any, definitions: dict[str, Any]) -> Iterator[Any]:
    """`schema`, and all those within it that see the same value."""
    yield schema
    inner = [schema[key] for key in _WRAPPED if isinstance(schema.get(key), dict)] + schema.get("steps", [])
    if schema.get("schema_ref") in definitions:
        inner.append(definitions[schema["schema_ref"]])
    for each in inner:
        yield from _unwrapped(each, definitions)


def _branches(schema: Any, label: int | str, definitions: dict[str, Any]) -> list[Any]:
    """The branches of a union that `label` may stand for. A model's label holds the name of its class."""
    if schema["type"] == "tagged-union":
        choices = schema["choices"]
        return [choices[label]] if label in choices else list(choices.values())
    if schema["type"] != "union" or not isinstance(label, str):
        return []
    choices = [choice[0] if isinstance(choice, tuple) else choice for choice in schema["choices"]]
    words = set(re.findall(r"\w+", label))
    return [choice for choice in choices if words & _class_names(choice, definitions)] or choices


def _class_names(schema: Any, definitions: dict[str, Any]) -> set[str]:
    return {each["cls"].__name__ for each in _unwrapped(schema, definitions) if each.get("cls")}


def _fields_named(schema: Any, step: int | str) -> Iterator[Any]:
    fields = {} if schema["type"] == "dataclass" else schema.get("fields", {})  # its fields are in its inner schema
    if isinstance(fields, list):  # those of a dataclass or a named tuple, which may be given by position
        fields = {key: field for at, field in enumerate(fields) for key in (at, field.get("name"))}
    for name, field in fields.items():
        for first, *rest in [[name], *_alias_paths(field.get("validation_alias"))]:
            if first == step:
                inner = field["schema"]
                for _ in rest:
                    inner = {"type": "dict", "values_schema": inner}
                yield inner


def _alias_paths(alias: Any) -> list[list[Any]]:
    """An alias is a key, a path of keys and indexes, or a list of such paths."""
    if not alias:
        return []
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def _items(schema: Any, step: int | str) -> list[Any]:
    inner = schema.get("items_schema") or schema.get("values_schema") or schema.get("extras_schema") or []
    if isinstance(inner, dict):
        return [inner]
    return inner[step : step + 1] or inner[-1:] if isinstance(step, int) else []  # a tuple has a schema for each item
