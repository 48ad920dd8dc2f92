"""JSON text for llguidance, which reads numbers as doubles, and some of them one bit off."""

import json
from decimal import Decimal
from typing import Any


def exact_json(data: Any) -> str:
    """JSON text from which llguidance reads the very same floats. It would be one bit off for some of many digits."""
    if isinstance(data, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {exact_json(value)}" for key, value in data.items()) + "}"
    if isinstance(data, list):
        return "[" + ", ".join(map(exact_json, data)) + "]"
    text = _exact_text(data) if isinstance(data, float) else None
    return text or json.dumps(data)


def is_readable(number: float) -> bool:
    return _exact_text(number) is not None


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
