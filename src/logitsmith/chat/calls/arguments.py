"""A tool's schema as a list of arguments, for the formats that write each one by itself."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MOST_KEYED = 64  # arguments of one tool; each optional one can be followed by all the later ones
_MOST_VALUES = 1000  # that are written without JSON; llguidance fails where over 2,000 parts could come next
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", *_DEFINITIONS}
_ANNOTATIONS |= {"example", "readOnly", "writeOnly"}  # of tools that are made from OpenAPI, as are names with `x-`
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_KEY = re.compile(r"[\w.:$@-]+")


@dataclass(frozen=True, slots=True)
class Strings:
    """Any string with a length in this range."""

    shortest: int = 0
    longest: int | None = None


@dataclass(frozen=True, slots=True)
class Argument:
    key: str
    is_required: bool
    schema: Any  # which stands alone, with the definitions that it refers to
    # Its values, if they are simple enough to be written without JSON: `Strings`, and constants that are no numbers.
    simple_values: list[Strings | str | bool | None] | None


def closed(schema: Schema) -> Schema:
    """A function takes no arguments but those that it declares, unless its schema says so."""
    return {"additionalProperties": False} | schema if _is_plain_object(schema) else schema


def arguments_of(root: Schema) -> list[Argument] | None:
    """None if the schema says more of the object than what each of its declared properties is."""
    schema = _resolved(root, root)
    if not _is_plain_object(schema) or not all(map(_is_definition, _references(root))):
        return None
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if len(properties) > MOST_KEYED or not all(map(_KEY.fullmatch, properties)):
        return None
    if schema.get("additionalProperties", False) is not False and not properties:
        return None
    return [
        Argument(key, key in required, _standing_alone(each, root), _simple_values(each, root))
        for key, each in properties.items()
    ]


def _keywords(schema: Schema) -> set[str]:
    return {keyword for keyword in schema.keys() - _ANNOTATIONS if not keyword.startswith("x-")}


def _is_plain_object(schema: Any) -> bool:
    if not isinstance(schema, dict) or not _keywords(schema) <= _OBJECT_KEYWORDS:
        return False
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    has_schemas = all(isinstance(each, dict) for each in properties.values())
    return has_schemas and all(isinstance(key, str) and key in properties for key in required)


def _references(data: Any) -> list[str]:
    found, values = [], [data]
    for value in values:
        if isinstance(value, dict) and isinstance(value.get("$ref"), str):
            found.append(value["$ref"])
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return found


def _is_definition(reference: str) -> bool:
    return reference.startswith(tuple(f"#/{name}/" for name in _DEFINITIONS))


def _resolved(schema: Any, root: Schema) -> Any:
    """The definition that a schema is only a reference to, or else the schema itself."""
    if not isinstance(schema, dict) or not isinstance(schema.get("$ref"), str):
        return schema
    section, _, name = schema["$ref"].removeprefix("#/").partition("/")
    target = root[section].get(name) if section in _DEFINITIONS and isinstance(root.get(section), dict) else None
    if not isinstance(target, dict):
        return schema
    is_implied = all(schema[keyword] == target.get(keyword) for keyword in _keywords(schema) - {"$ref"})
    return target if is_implied else schema


def _standing_alone(schema: Schema, root: Schema) -> Schema:
    """With only the definitions that it needs, since the grammar holds a copy of them for each argument."""
    needed: dict[str, Schema] = {}
    references = _references(schema)
    for reference in references:
        section, name = unquote(reference).split("/")[1:3]
        name = name.replace("~1", "/").replace("~0", "~")
        definitions = root.get(section)
        if isinstance(definitions, dict) and name in definitions and name not in needed.setdefault(section, {}):
            needed[section][name] = definitions[name]
            references += _references(definitions[name])
    return schema | needed


def _simple_values(schema: Schema, root: Schema) -> list[Strings | str | bool | None] | None:
    schema = _resolved(schema, root)
    is_union = _keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list)
    values: list[Strings | str | bool | None] = []
    for option in schema["anyOf"] if is_union else [schema]:
        if not isinstance(option := _resolved(option, root), dict) or not (own := _values_of_option(option)):
            return None
        values += own
    is_simple = 0 < len(values) <= _MOST_VALUES and sum(isinstance(value, Strings) for value in values) <= 1
    return values if is_simple else None


def _values_of_option(schema: Schema) -> list[Strings | str | bool | None] | None:
    given = schema.get("type", "string")
    types, keywords = given if isinstance(given, list) else [given], _keywords(schema) - {"type", "nullable"}
    if keywords in ({"enum"}, {"const"}):
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        kinds = {str: "string", type(None): "null"}
        is_simple = isinstance(values, list) and all(kinds.get(type(value), "") in types for value in values)
        return list(values) if is_simple else None
    lengths = {keyword: schema[keyword] for keyword in keywords & {"minLength", "maxLength"}}
    if (
        "type" not in schema
        or keywords - lengths.keys()
        or not all(type(n) is int and n >= 0 for n in lengths.values())
    ):
        return None
    strings = Strings(lengths.get("minLength", 0), lengths.get("maxLength"))
    by_type: dict[str, list[Any]] = {"string": [strings], "boolean": [True, False], "null": [None]}
    types = [*types, "null"] if schema.get("nullable") is True else types
    if not all(isinstance(each, str) and each in by_type for each in types):
        return None
    return [value for each in dict.fromkeys(types) for value in by_type[each]]
