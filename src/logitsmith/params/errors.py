"""Refusals: one error type, whose message names the field, the bad value and what is allowed."""

import json
import reprlib
from typing import Any

import pydantic

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 2
_LONGEST = 1000  # characters of an exception's text, which may quote a request
_MANY_ERRORS = 1000


class InvalidRequest(ValueError):
    """A request that cannot be served. `field` names the parameter at fault, when there is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Overloaded(InvalidRequest):
    """A request that is refused for the load of others, not for a fault of its own, and may be sent again later."""


def brief(value: Any) -> str:
    """Show a caller's value in a message: short, and with control characters escaped."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # an integer with more digits than Python will print
        return "a very large number"


def escaped(text: str) -> str:
    """`text` with each character that is not printable spelled out, as in `\\x1b`."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def one_line(error: BaseException) -> str:
    """An exception's text, fit for a response or a terminal: bounded, and with control characters escaped."""
    try:
        text = str(error)
    except Exception:
        text = "(its text cannot be shown)"
    shown = " ".join(line.strip() for line in text[:_LONGEST].split("\n"))
    return escaped(shown) + ("..." if len(text) > _LONGEST else "")


def refusal(field: str, value: Any, allowed: str) -> InvalidRequest:
    """For example `refusal("top_p", 2, "must be at most 1")`."""
    return InvalidRequest(f"{field}: {allowed}, got {brief(value)}", field.split(".")[0].split("[")[0] or None)


def from_validation_error(error: pydantic.ValidationError, prefix: str = "") -> InvalidRequest:
    """Restate pydantic's first complaint as a refusal."""
    first = _first_error(error)
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequest):
        return cause
    field = (prefix + "".join(_path_step(part) for part in first["loc"])).lstrip(".") or "parameters"
    if first["type"] == "extra_forbidden":
        return refusal(field, first["input"], "unknown field")
    allowed = str(cause) if cause else first["msg"].replace("Input should", "must").replace(" after validation", "")
    return refusal(field, first["input"], allowed[:1].lower() + allowed[1:].replace("valid tuple", "list"))


def _first_error(error: pydantic.ValidationError) -> Any:
    if error.error_count() < _MANY_ERRORS:
        return error.errors(include_url=False)[0]
    # A plug-in's Config can give half a million. `errors` would make dicts of them all, five times slower than `json`.
    return json.JSONDecoder().raw_decode(error.json(include_url=False), 1)[0]


def _path_step(part: int | str) -> str:
    if part == "[key]":
        return ""
    plain = isinstance(part, str) and part.isidentifier() and len(part) <= 60
    return f".{part}" if plain else f"[{brief(part)}]"
