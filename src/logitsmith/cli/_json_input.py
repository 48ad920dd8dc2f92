"""Reading the JSON that users write, in files and in flags."""

import json
from collections import Counter
from typing import Any

from logitsmith.params import InvalidRequest
from logitsmith.params.errors import brief_json
from logitsmith.params.types import json_fault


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
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"must be JSON ({json_fault(error)})") from None


def as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidRequest(f"must be a JSON object, got {brief_json(value)}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise InvalidRequest(f"must not repeat the key {brief_json(repeated)}")
    return fields
