"""Choosing the format of a file of requests, and reading JSON Lines, JSON and plain text."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

from logitsmith.cli._bodies import ENVELOPE, is_batch_line, is_request_field
from logitsmith.cli._json_input import as_object, parse_json
from logitsmith.cli._rows import BadLine, Place, Row, check_encoding
from logitsmith.cli._source import Format, Source
from logitsmith.cli._table import header_of, table_rows
from logitsmith.files import BAD_BYTE, as_text
from logitsmith.params import InvalidRequest

_BY_SUFFIX = {".json": Format.JSON, ".csv": Format.CSV, ".tsv": Format.TSV, ".txt": Format.TEXT}
_ARRAY_OPENING = re.compile(r'\[\s*([{"]|$)')


def read_rows(data: bytes, source: Source) -> list[Row | BadLine]:
    """A fault of the whole file raises `InvalidRequest`."""
    lines, keep = _lines(data), source.keep
    chosen = source.format or _format_of(source.name, lines)
    if chosen == Format.JSON:
        return list(_array_rows(lines, keep))
    if chosen in (Format.CSV, Format.TSV):
        return list(table_rows(lines, "\t" if chosen == Format.TSV else ",", keep))
    read = _json_line if chosen == Format.JSONL else _text_line
    return [_row(Place(at), partial(read, line.strip()), keep) for at, line in enumerate(lines, 1) if line.strip()]


def _lines(data: bytes) -> list[str]:
    with as_text(io.BytesIO(data), "the input") as file:
        text = file.read()
    # Not `splitlines`, which also splits at characters that JSON strings may hold.
    lines = re.split("\r{0,2}\n|\r", text)
    return [line.lstrip("\ufeff").rstrip("\x1a") for line in lines]  # joined files keep their BOM or Ctrl-Z


def _format_of(name: str, lines: list[str]) -> Format:
    """Requests in JSON are known by their content, whatever the file's name. Other formats need their extension."""
    by_name = _BY_SUFFIX.get(PurePath(name).suffix.lower(), Format.JSONL)
    first = next(filter(None, map(str.strip, lines)), "")
    if first.startswith("[") and _json_or_none("\n".join(lines)) is not None:
        return Format.JSON
    if by_name == Format.JSON and _ARRAY_OPENING.match(first) and _json_or_none(first) is None:
        return Format.JSON  # a faulty array, whose last item may look like a line of JSON Lines
    if not first or any(map(_is_json_request, lines)):
        return Format.JSONL
    if number := next((number for number, line in enumerate(lines, start=1) if "\0" in line), None):
        raise InvalidRequest(f"line {number} holds a NUL, so the file is damaged or not text; save it as CSV")
    if by_name == Format.TEXT:
        _check_is_plain(first)
    return by_name


def _is_json_request(line: str) -> bool:
    value = _json_or_none(line.strip()) if line.lstrip().startswith("{") else None
    return value is not None and not value.keys().isdisjoint(("prompt", "messages", "body"))


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _check_is_plain(first: str) -> None:
    """Any line would run as a prompt, so nothing else would show that the file has another format."""
    if first.startswith("{") or _ARRAY_OPENING.match(first):
        raise InvalidRequest("looks like JSON; name its format with --input-format text, jsonl or json")
    if header_of(first, "\t"):
        raise InvalidRequest("looks like a table; name its format with --input-format text, csv or tsv")


def _json_line(line: str) -> dict[str, Any]:
    check_encoding(line)
    try:
        return as_object(parse_json(line))
    except InvalidRequest as error:
        advice = "" if line.startswith("{") else "; if the file is not JSON Lines, give --input-format"
        raise InvalidRequest(f"{error}{advice}") from None


def _text_line(line: str) -> dict[str, Any]:
    check_encoding(line)
    return {"prompt": line}


def _array_rows(lines: list[str], keep: Sequence[str]) -> Iterator[Row | BadLine]:
    """An item that is text is a prompt, and a lone object is an array of one."""
    for number, line in enumerate(lines, start=1):
        if BAD_BYTE.search(line):
            raise InvalidRequest(f"line {number} is not valid UTF-8; save the file as UTF-8")
    items = parse_json("\n".join(lines))
    for number, item in enumerate(items if isinstance(items, list) else [items], start=1):
        fields = {"prompt": item} if isinstance(item, str) else item
        yield _row(Place(number, "item"), partial(as_object, fields), keep)


def _row(place: Place, read: Callable[[], dict[str, Any]], keep: Sequence[str]) -> Row | BadLine:
    """A kept field that no request has is data. In OpenAI's batch format, one may also be inside the body."""
    try:
        fields = read()
    except InvalidRequest as error:
        return BadLine(place, str(error))
    envelope = ENVELOPE if is_batch_line(fields) else ()
    body = fields["body"] if envelope and isinstance(fields["body"], dict) else {}
    known = body | fields
    kept = {name: _without_nan(known[name]) for name in keep if name in known}
    data = {name for name in kept if name not in envelope and not is_request_field(name)}
    return Row(place, _without(data, fields) | ({"body": _without(data, body)} if body else {}), kept)


def _without(names: set[str], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _without_nan(value: Any) -> Any:
    """Python writes a missing number as NaN, and results are strict JSON."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
