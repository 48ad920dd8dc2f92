"""Reading requests: a JSON Lines file of them, and the JSON that flags take."""

import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from logitsmith.files import BAD_BYTE, as_text
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal


@dataclass(frozen=True, slots=True)
class RequestLine:
    number: int
    fields: dict[str, Any]
    key: str  # the same on a rerun, wherever the line has moved to, unless it or the run's settings changed

    def prompt_and_params(self) -> tuple[dict[str, Any], SamplingParams]:
        from logitsmith.text.prompts import PROMPT_KEYS

        cells = {name: value for name, value in self.fields.items() if value is not None}
        prompt = {name: value for name, value in cells.items() if name in PROMPT_KEYS}
        sampling = {name: value for name, value in cells.items() if name not in (*PROMPT_KEYS, "id")}
        return prompt, SamplingParams(**sampling)


@dataclass(frozen=True, slots=True)
class BadLine:
    number: int
    problem: str


def read_requests(data: bytes, defaults: Mapping[str, Any], model: str) -> Iterator[RequestLine | BadLine]:
    """Each line that is not blank, with `defaults` for the fields that it leaves out or sets to null."""
    seen: Counter[str] = Counter()
    with as_text(io.BytesIO(data), "the input") as file:
        text = file.read()
    if _is_array(text):
        raise ValueError("the input is one JSON array, not JSON Lines; `jq -c '.[]'` puts each request on its own line")
    # Not `splitlines`, which also splits at characters that JSON strings may hold.
    for number, line in enumerate(re.split("\r{0,2}\n|\r", text), start=1):
        if not (line := line.lstrip("\ufeff").rstrip("\x1a").strip()):  # joined files keep their BOM or Ctrl-Z
            continue
        try:
            fields = _with_defaults(_parse(line), defaults)
        except InvalidRequest as error:
            yield BadLine(number, str(error))
            continue
        digest = hashlib.sha256(json.dumps([model, fields], sort_keys=True).encode()).hexdigest()[:16]
        seen[digest] += 1  # identical lines are separate requests
        yield RequestLine(number, fields, f"{digest}-{seen[digest]}")


def parse_option(text: str, flag: str) -> dict[str, Any]:
    """The JSON object given with a flag, read as a line of a file is."""
    try:
        return _parse_object(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"{flag}: {error}") from None


def _with_defaults(fields: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A null that no default replaces stays, since it is part of the key that earlier results were stored under."""
    return fields | {name: value for name, value in defaults.items() if fields.get(name) is None}


def _parse_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except InvalidRequest:
        raise
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except (ValueError, RecursionError):
        raise InvalidRequest("not valid JSON: nested too deeply, or a number is too long") from None
    if not isinstance(value, dict):
        raise refusal("JSON", value, "must be an object")
    return value


def _is_array(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list)
    except (ValueError, RecursionError):
        return False


def _parse(line: str) -> dict[str, Any]:
    if bad := BAD_BYTE.search(line):
        raise InvalidRequest(f"not valid UTF-8 at column {bad.start() + 1}; save the file as UTF-8")
    fields = _parse_object(line)
    if type(fields.get("id")) not in (str, int, type(None)):
        raise refusal("id", fields["id"], "must be text or a whole number")
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise refusal("JSON", Counter(name for name, _ in pairs).most_common(1)[0][0], "must not repeat a key")
    return fields
