"""The value of a table's cell, which is typed by the field that its column names and never by its looks alone."""

import functools
import re
from typing import Any

from logitsmith.cli._bodies import accepts
from logitsmith.cli._json_input import parse_json
from logitsmith.params import InvalidRequest
from logitsmith.params.errors import refusal
from logitsmith.params.types import strings_in_json

_ALWAYS_TEXT = ("prompt", "id", "custom_id", "cache_salt", "prediction")
_WORDS = {"true": True, "false": False, "null": None, "": None}
_WHOLE = re.compile(r"[+-]?[0-9]{1,30}")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+)(?:e[+-]?[0-9]+)?")
_DECIMAL_OR_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def cell_value(name: str, cell: str, *, thousands_point: bool) -> Any:
    """None for an empty cell. `thousands_point` says that the file may come from a place where 1.200 is 1200."""
    if name in _ALWAYS_TEXT:
        return cell if cell.strip() else None
    if _takes_text(name):
        return (strings_in_json(cell) if _takes_texts(name) else cell) if cell.strip(" ") else None
    cell = cell.strip()
    if cell.startswith(("[", "{")):
        return _json_value(name, cell)
    if (thousands_point or "," in cell) and _DECIMAL_OR_THOUSANDS.fullmatch(cell):
        raise refusal(name, cell, "must be written like 1200 or 1.2, since its separator could mean either")
    return _scalar(cell)


@functools.cache
def _takes_text(name: str) -> bool:
    """A field for a number, a flag or an object refuses the text. One that takes both is checked only later."""
    return accepts(name, "2") and not accepts(name, 2.5)


@functools.cache
def _takes_texts(name: str) -> bool:
    return accepts(name, ["2"])


def _json_value(name: str, cell: str) -> Any:
    try:
        return parse_json(cell)
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}: {error}", name) from None


def _scalar(cell: str) -> Any:
    """What is no number or flag stays text, for the field to take, as `logprobs_mode` does, or to refuse."""
    word = cell.replace(",", ".").lower()
    if _WHOLE.fullmatch(word):
        return int(word)
    if not _DECIMAL.fullmatch(word):
        return _WORDS.get(word, cell)
    number = float(word)
    return int(number) if number.is_integer() else number  # pandas writes 16.0 in a column that has empty cells
