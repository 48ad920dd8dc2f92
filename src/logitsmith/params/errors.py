"""Refusals: one error type, whose message names the field, the bad value and what is allowed."""

import difflib
import json
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pydantic

from logitsmith.params.complaints import NO_VALUE, Complaint, complaints_of

_LONGEST = 1000  # characters of an exception's text, which may quote a request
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


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 60
        self.maxlevel = 2

    def repr(self, x: Any) -> str:
        try:
            return super().repr(x)
        except ValueError:  # an integer with more digits than Python will print
            return "a very large number"


class _BriefJson(_Brief):
    """Undoes what reading a request did to a value: its sender wrote no tuple, model or `None`."""

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, UnknownField):
            return self.repr1(x.value, level)
        if x is None or isinstance(x, bool | float):
            return json.dumps(x)
        if isinstance(x, pydantic.BaseModel):
            fields = type(x).model_fields.items()
            x = {field.alias or name: getattr(x, name) for name, field in fields if name in x.model_fields_set}
        if isinstance(x, dict):
            return self.repr_dict(x, level)
        if isinstance(x, list | tuple):
            return self.repr_list(list(x[: self.maxlist + 1]), level)
        return super().repr1(x, level)


def brief(value: Any) -> str:
    """Show a caller's value in a message: short, and with control characters escaped."""
    return _Brief().repr(value)


def brief_json(value: Any) -> str:
    """As `brief`, for a value that may have come as JSON."""
    return _BriefJson().repr(value)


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
    return _bounded(text)


def _bounded(text: str) -> str:
    shown = " ".join(line.strip() for line in text[:_LONGEST].split("\n"))
    return escaped(shown) + ("..." if len(text) > _LONGEST else "")


def refusal(field: str, value: Any, allowed: str) -> InvalidRequest:
    """For example `refusal("top_p", 2, "must be at most 1")`."""
    has_value = value is not NO_VALUE and not re.search(r"\bgot ", allowed)  # a plug-in's message may give the value
    got = f", got {brief_json(value)}" if has_value else ""
    return InvalidRequest(f"{field}: {allowed}{got}", field.split(".")[0].split("[")[0] or None)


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


def from_validation_error(
    error: pydantic.ValidationError, prefix: str = "", model: type[pydantic.BaseModel] | None = None
) -> InvalidRequest:
    """Restate pydantic's complaints as one refusal. Give the `model` if it is a plug-in's, which may hold unions."""
    faults: list[InvalidRequest] = []
    for complaint in complaints_of(error, model):
        faults += faults_of(_restated(complaint, prefix))
        if len(faults) > MOST_FAULTS:
            break
    return combined(faults)


def without_values(error: pydantic.ValidationError, model: type[pydantic.BaseModel]) -> str:
    """pydantic's complaints about values that may be secret, and so are not shown."""
    rules = (_field_and_rule(complaint, "") for complaint in complaints_of(error, model))
    return "; ".join(f"{field}: {allowed}" if field else allowed for field, allowed in rules)


def _restated(complaint: Complaint, prefix: str) -> InvalidRequest:
    if isinstance(complaint.cause, InvalidRequest):
        return complaint.cause
    field, allowed = _field_and_rule(complaint, prefix)
    return refusal(field or "parameters", complaint.value, allowed)


def _field_and_rule(complaint: Complaint, prefix: str) -> tuple[str, str]:
    path, allowed = complaint.path, complaint.allowed
    if isinstance(complaint.value, UnknownField) and complaint.type == "extra_forbidden":
        if nearest := _nearest(path[-1], complaint.value.known):
            allowed += f" (did you mean {nearest}?)"
    elif complaint.is_about_key:
        path, allowed = path[:-2], f"each key {allowed}" if allowed.startswith("must ") else allowed
    return (prefix + "".join(map(_path_step, path))).lstrip("."), _bounded(allowed)


def _nearest(key: str, known: Collection[str]) -> str | None:
    matches = difflib.get_close_matches(key.lower(), known, n=1) if len(key) <= _LONGEST_NAME else []
    return matches[0] if matches else None


def _path_step(part: int | str) -> str:
    plain = isinstance(part, str) and part.isidentifier() and len(part) <= _LONGEST_NAME
    return f".{part}" if plain else f"[{brief(part)}]"
