"""Numbers in a schema's `enum` and `const`. llguidance reads them as doubles, and spells each in one way."""

import json
from decimal import Decimal
from typing import Any

from logitsmith.params.errors import brief

_LARGEST_WITH_TENTHS = 1e14  # below it, a number with one decimal has at most 15 digits, and so is read exactly
_MOST_WHOLE_FLOATS = 2000  # each takes many times the room of a constant, and llguidance limits the size of a schema


def can_respell(schema: Any) -> bool:
    """Whether a whole schema has few enough whole floats to give them all to `with_whole_floats`."""
    return _count_whole_floats(schema) <= _MOST_WHOLE_FLOATS


def with_whole_floats(schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema, in which a constant such as 1.0 can be spelled `1.0` as well as `1`."""
    schema = dict(schema)
    for keyword in ("const", "enum"):
        values = [schema.get(keyword)] if keyword == "const" else schema.get(keyword)
        if isinstance(values, list) and isinstance(schema.get("allOf", []), list) and _count_whole_floats(values):
            del schema[keyword]
            schema["allOf"] = [*schema.get("allOf", []), {"anyOf": [_schema_of(value) for value in values]}]
    return schema


def _count_whole_floats(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_count_whole_floats, value.values() if isinstance(value, dict) else value))
    return int(isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_WITH_TENTHS)


def _schema_of(value: Any) -> dict[str, Any]:
    """A schema that only `value` fits."""
    if not _count_whole_floats(value):
        return {"const": value}
    if isinstance(value, list):
        items = [_schema_of(item) for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        properties = {name: _schema_of(item) for name, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    # A multiple of 0.1 may be written with one decimal. The constant stays, since llguidance 1.7 has no negative ones.
    tenths = {"type": "number", "minimum": int(value), "exclusiveMaximum": round(value + 0.1, 1), "multipleOf": 0.1}
    return {"anyOf": [{"const": value}, tenths]}


def exact_json(data: Any) -> str:
    """JSON text from which llguidance reads the very same floats. It would be one bit off for some of many digits."""
    if isinstance(data, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {exact_json(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list):
        return "[" + ", ".join(map(exact_json, data)) + "]"
    text = _exact_text(data) if isinstance(data, float) else None
    return text or json.dumps(data)


def check_readable(keyword: str, number: float) -> None:
    if _exact_text(number) is None:
        raise ValueError(f"{keyword} cannot be enforced for {brief(number)}; give it with fewer digits")


def _exact_text(number: float) -> str | None:
    if not 0 < abs(number) < 2**53 or _as_read(repr(number)) == number:
        return json.dumps(number)
    for digits in (17, 18, 19):
        _, figures, exponent = Decimal(f"{number:.{digits - 1}e}").as_tuple()
        nearest, step = int("".join(map(str, figures))), 10 ** (digits - 17)
        for offset in range(-12, 13):
            text = f"{'-' if number < 0 else ''}{nearest + offset * step}e{exponent}"
            if float(text) == _as_read(text) == number:
                return text
    return None


def _as_read(text: str) -> float:
    """What Rust's serde_json makes of a number: it rounds the digits to a double, and then scales that."""
    sign, figures, exponent = Decimal(text).as_tuple()
    value, power = float(int("".join(map(str, figures)))), -int(exponent)
    if power > 308:
        value, power = value / 1e308, power - 308
    value = value / float(f"1e{power}") if power > 0 else value * float(f"1e{-power}")
    return -value if sign else value
