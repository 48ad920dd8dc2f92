"""Reading the JSON that users write, in files and in flags."""

import json
from collections import Counter
from typing import Any

from logitsmith.params import InvalidRequest
from logitsmith.params.errors import refusal


def parse_option(text: str, flag: str) -> dict[str, Any]:
    """The JSON object given with a flag, read as a line of a file is."""
    try:
        return as_object(parse_json(text))
    except InvalidRequest as error:
        raise InvalidRequest(f"{flag}: {error}") from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except InvalidRequest:
        raise
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise InvalidRequest(f"not valid JSON: {error.msg.removesuffix(' at')} at {place}") from None
    except (ValueError, RecursionError):
        raise InvalidRequest("not valid JSON: nested too deeply, or a number is too long") from None


def as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise refusal("JSON", value, "must be an object")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise refusal("JSON", Counter(name for name, _ in pairs).most_common(1)[0][0], "must not repeat a key")
    return fields
