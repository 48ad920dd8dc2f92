"""Prepares JSON schemas for llguidance, and refuses the few that it would accept but not enforce."""

import json
import math
import re
from decimal import Decimal
from typing import Any, NamedTuple

from logitsmith.params.errors import brief
from logitsmith.processors.grammar.constants import can_respell, check_readable, exact_json, with_whole_floats
from logitsmith.processors.grammar.optional_runs import check_regex
from logitsmith.processors.grammar.references import endless_references

_DATA = {"const", "enum"}
_ANNOTATIONS = {"default", "examples", "example", "discriminator"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_LARGEST_EXACT = 2**53 - 1  # llguidance holds numbers as doubles
_NEAR_ZERO = 1e-30
_MOST_DIVISOR_DIGITS = 8  # llguidance's remainders have 32 bits, and wrap round

# At most one space after a separator, and none elsewhere. `whitespace_pattern` may repeat, so it bounds nothing.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Without \u and \/, a key has one spelling, so that no "other" property can pass for a declared one.
_PLAIN_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_CONTROL_CHARACTER = re.compile(r"(?<!\\)(?:\\\\)*\\u00|\x7f")  # in JSON text


class _Rewrites(NamedTuple):
    """What is decided once, from the whole schema."""

    endless: set[str]  # references that no value fits
    whole_floats: bool  # whether constants such as 1.0 get that spelling


def schema_text(schema: Any) -> str:
    """The schema with its compiler options, as llguidance reads it. Raises ValueError if it cannot be enforced."""
    if not isinstance(schema, dict):
        raise ValueError(f"a schema must be an object, got {brief(schema)}")
    checked = _checked(schema, _Rewrites(endless_references(schema), can_respell(schema)))
    needs_escapes = _CONTROL_CHARACTER.search(json.dumps(checked, ensure_ascii=False))
    return exact_json(checked | {"x-guidance": _WHITESPACE | ({} if needs_escapes else _PLAIN_ESCAPES)})


def _checked(node: Any, rewrites: _Rewrites) -> Any:
    """A copy of a schema. Unknown keywords are searched too, since a `$ref` may point into them."""
    if isinstance(node, list):
        return [_checked(item, rewrites) for item in node]
    if not isinstance(node, dict):
        return node
    if "x-guidance" in node:
        raise ValueError("a schema must not set x-guidance, which could loosen it")
    _check_min_properties(node)
    _check_patterns(node)
    checked = {key: _checked_value(key, value, rewrites) for key, value in node.items() if not _is_dropped(key, value)}
    if rewrites.whole_floats:
        checked = with_whole_floats(checked)
    if isinstance(checked.get("$ref"), str) and checked["$ref"] in rewrites.endless:
        del checked["$ref"]
        checked["allOf"] = [False]  # not plain `false`, since other references may point into its neighbours
    return checked | _past_whole_number(checked, *_LOWER_BOUNDS, 1) | _past_whole_number(checked, *_UPPER_BOUNDS, -1)


def _past_whole_number(schema: dict[str, Any], inclusive: str, exclusive: str, sign: int) -> dict[str, float]:
    """An exclusive bound, moved just inwards if it is whole and on zero's side: llguidance admits 0 in (0, 0.5)."""
    bound = schema.get(inclusive) if schema.get(exclusive) is True else schema.get(exclusive)  # draft 4 has a flag
    if isinstance(bound, bool) or not isinstance(bound, int | float) or bound % 1 or not 0 <= bound * sign < 2**52:
        return {}
    return {exclusive: math.nextafter(bound, sign * math.inf) if bound else sign * _NEAR_ZERO}


def _is_dropped(keyword: str, value: Any) -> bool:
    if keyword == "$schema":  # under an old draft, llguidance would silently skip the newer keywords
        return isinstance(value, str) and "//json-schema.org/" in value
    return keyword == "uniqueItems" and value is False


def _checked_value(keyword: str, value: Any, rewrites: _Rewrites) -> Any:
    if keyword in _ANNOTATIONS:
        return value
    if keyword in _DATA:
        return _exact(keyword, value)
    if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
        return {name: _checked(schema, rewrites) for name, schema in value.items()}
    if keyword in _LOWER_BOUNDS and isinstance(value, int | float):
        return _exact(keyword, max(value, -_LARGEST_EXACT))
    if keyword in _UPPER_BOUNDS and isinstance(value, int | float):
        return _exact(keyword, min(value, _LARGEST_EXACT))
    if keyword == "multipleOf" and type(value) in (int, float) and _digits(value) > _MOST_DIVISOR_DIGITS:
        raise ValueError(f"multipleOf cannot be enforced past {_MOST_DIVISOR_DIGITS} digits, got {brief(value)}")
    return _checked(value, rewrites)


def _digits(number: float) -> int:
    """How many there are from the first that is not 0, when it is written out with no exponent."""
    return len(format(Decimal(repr(abs(number))).normalize(), "f").replace(".", "").lstrip("0"))


def _exact(keyword: str, data: Any) -> Any:
    if isinstance(data, int | float) and abs(data) > _LARGEST_EXACT:
        raise ValueError(f"{keyword} cannot be enforced for numbers past 2**53, got {brief(data)}")
    if keyword in _DATA and isinstance(data, float):
        check_readable(keyword, data)
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        _exact(keyword, item)
    return data


def _check_patterns(schema: dict[str, Any]) -> None:
    keys = schema.get("patternProperties")
    for pattern in (schema.get("pattern"), *(keys if isinstance(keys, dict) else ())):
        if isinstance(pattern, str):
            check_regex(pattern)


def _check_min_properties(schema: dict[str, Any]) -> None:
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > named + 1:
        raise ValueError(
            f"minProperties {brief(least)} cannot be enforced, since a repeated key would count twice; "
            "it may be at most one more than the number of required properties"
        )
