"""Refusals: one error type, whose message names the field, the bad value and what is allowed."""

import difflib
import json
import reprlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pydantic

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 2
_LONGEST = 1000  # characters of an exception's text, which may quote a request
_MANY_ERRORS = 1000
_LONGEST_NAME = 60  # characters of a key that is shown whole, or compared with the known names
_LONGEST_LIST = 3000  # characters of the faults that one refusal lists
MOST_FAULTS = 20  # that one refusal lists


class InvalidRequest(ValueError):
    """A request that cannot be served. `field` names the parameter at fault, when there is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Overloaded(InvalidRequest):
    """A request that is refused for the load of others, not for a fault of its own, and may be sent again later."""


class InvalidFields(InvalidRequest):
    """Several refusals of one request. `field` is that of the first."""

    faults: Sequence[InvalidRequest] = ()


@dataclass(frozen=True, repr=False)
class UnknownField:
    """Stands for the value of an unknown key. pydantic's error has the value, but not the names that would be right."""

    value: Any
    known: Collection[str]

    def __repr__(self) -> str:
        return brief(self.value)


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


def faults_of(error: InvalidRequest) -> Sequence[InvalidRequest]:
    return error.faults if isinstance(error, InvalidFields) else [error]


@contextmanager
def collecting(faults: list[InvalidRequest]) -> Iterator[None]:
    """Add a block's refusal to `faults`, so that the rest of the request is checked too."""
    try:
        yield
    except Overloaded:
        raise
    except InvalidRequest as error:
        # A traceback would keep the request's body alive, in a cycle through `faults`.
        faults += [InvalidRequest(str(fault), fault.field) for fault in faults_of(error)]


def combined(faults: Sequence[InvalidRequest]) -> InvalidRequest:
    """One refusal that lists as many of these as fit."""
    if len(faults) == 1:
        return faults[0]
    listed = [str(fault) for fault in faults[:MOST_FAULTS]]
    while len(listed) > 1 and sum(map(len, listed)) > _LONGEST_LIST:
        listed.pop()
    more = ["and more"] if len(listed) < len(faults) else []
    whole = InvalidFields("; ".join(listed + more), faults[0].field)
    whole.faults = faults
    return whole


def from_validation_error(error: pydantic.ValidationError, prefix: str = "") -> InvalidRequest:
    """Restate pydantic's complaints as one refusal."""
    faults: list[InvalidRequest] = []
    for complaint in _distinct(_complaints(error)):
        faults += faults_of(_restated(complaint, prefix))
        if len(faults) > MOST_FAULTS:
            break
    return combined(faults)


def _complaints(error: pydantic.ValidationError) -> Iterator[Any]:
    if error.error_count() < _MANY_ERRORS:
        yield from error.errors(include_url=False)
        return
    # A plug-in's Config can give half a million. `errors` would make dicts of them all, five times slower than `json`.
    text, end = error.json(include_url=False), 0
    for _ in range(_MANY_ERRORS):
        complaint, end = json.JSONDecoder().raw_decode(text, end + 1)  # past the bracket or the comma
        yield complaint


def _distinct(complaints: Iterator[Any]) -> Iterator[Any]:
    """Without those that follow from an earlier one: a list is also too short, once its bad item is left out."""
    places: set[tuple[int | str, ...]] = set()
    for complaint in complaints:
        place = tuple(complaint["loc"])
        if place not in places:
            yield complaint
        places.update(place[:length] for length in range(len(place) + 1))


def _restated(complaint: Any, prefix: str) -> InvalidRequest:
    cause, value = complaint.get("ctx", {}).get("error"), complaint["input"]
    if isinstance(cause, InvalidRequest):
        return cause
    field = (prefix + "".join(_path_step(part) for part in complaint["loc"])).lstrip(".") or "parameters"
    if complaint["type"] == "extra_forbidden":
        nearest = _nearest(complaint["loc"][-1], value.known) if isinstance(value, UnknownField) else None
        return refusal(field, value, f"unknown field (did you mean {nearest}?)" if nearest else "unknown field")
    allowed = str(cause or complaint["msg"].replace("Input should", "must").replace(" after validation", ""))
    return refusal(field, value, allowed[:1].lower() + allowed[1:].replace("valid tuple", "list"))


def _nearest(key: str, known: Collection[str]) -> str | None:
    matches = difflib.get_close_matches(key.lower(), known, n=1) if len(key) <= _LONGEST_NAME else []
    return matches[0] if matches else None


def _path_step(part: int | str) -> str:
    if part == "[key]":
        return ""
    plain = isinstance(part, str) and part.isidentifier() and len(part) <= _LONGEST_NAME
    return f".{part}" if plain else f"[{brief(part)}]"
