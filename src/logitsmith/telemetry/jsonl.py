"""Records as JSON Lines, one for each token."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO, cast

import numpy as np

from logitsmith.files import BAD_BYTE, as_text, can_append, is_cut_short
from logitsmith.params.errors import brief
from logitsmith.telemetry.log import logger
from logitsmith.telemetry.records import STATS, UNKNOWN, DetailedUpdate, Trace, Update, finite_or_none, trace_of

VERSION = 1
_OPENING = '{"version": '
_BEFORE_RECORD = re.compile(f"(?={re.escape(_OPENING)})")  # no JSON string can hold the opening


class JsonLinesSink:
    """Appends to a file, which several processes may share on a local disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._mid_line = _check_existing(self._path)
        self._file = self._path.open("ab", buffering=0)

    def __str__(self) -> str:
        return str(self._path)

    def write(self, updates: Sequence[Update]) -> None:
        text = "".join(line for update in cast(Sequence[DetailedUpdate], updates) for line in _lines(update))
        data = ("\n" + text if self._mid_line else text).encode()
        while data:
            written = self._file.write(data)
            self._mid_line, data = data[written - 1 : written] != b"\n", data[written:]

    def close(self) -> None:
        self._file.close()


def read_jsonl(path: str | os.PathLike[str]) -> list[Trace]:
    """Every run in the file, in the order in which they first appear. A line that a crash cut short is skipped."""
    runs: dict[tuple[str, str, int], _Run] = {}
    with Path(path).open("rb") as file, as_text(file, path) as lines:
        for number, line in enumerate(lines, start=1):
            for text in _records(line):
                try:
                    _read_record(text, runs)
                except _CutShort:
                    logger.warning("%s: line %d was cut short, and is skipped", path, number)
                except ValueError as error:
                    raise ValueError(f"{path}: line {number} {error}") from None
    return [trace_of(req_id, choice, run.start, np.array(run.rows)) for (_, req_id, choice), run in runs.items()]


class _CutShort(Exception):
    pass


@dataclass(slots=True)
class _Run:
    start: int
    rows: list[tuple[float, ...]] = field(default_factory=list)

    def seek(self, position: int) -> None:
        """A line replaces those of its run from its own position on."""
        if position > (end := self.start + len(self.rows)):
            raise ValueError(f"has position {position}, but the line for position {end} is not before it")
        self.start = min(self.start, position)
        del self.rows[position - self.start :]


def _lines(update: DetailedUpdate) -> Iterator[str]:
    records = update.records
    names = {"version": VERSION, "req_id": records.req_id, "choice": records.choice, "run": update.run}
    if update.rewound and not len(records):
        yield json.dumps(names | {"position": records.start, "rewind": True}) + "\n"
    columns = [getattr(records, name).tolist() for name in ("token_ids", *STATS)]
    for position, (token, *stats) in enumerate(zip(*columns, strict=True), start=records.start):
        values = dict(zip(STATS, map(finite_or_none, stats), strict=True))
        yield json.dumps({**names, "position": position, "token_id": None if token < 0 else token, **values}) + "\n"


def _records(line: str) -> list[str]:
    """One, unless a process was cut short and another, which had the file open already, wrote straight after it."""
    line = line.strip().strip("\ufeff\x1a")
    parts = [text for part in _BEFORE_RECORD.split(line) if (text := part.strip().strip("\ufeff\x1a"))]
    if len(parts) > 1:
        with suppress(ValueError, RecursionError):
            json.loads(line)
            return [line]  # whole, with an object inside it that has a version too
    return parts


def _read_record(text: str, runs: dict[tuple[str, str, int], _Run]) -> None:
    if not text.isascii() and BAD_BYTE.search(text):
        raise ValueError("is not valid UTF-8")
    record = _parse(text)
    identity = _field(record, "run", str), _field(record, "req_id", str), _field(record, "choice", int)
    position = _field(record, "position", int)
    run = runs.setdefault(identity, _Run(position))
    run.seek(position)
    if not record.get("rewind"):
        stats = (_field(record, name, float, math.nan) for name in STATS)
        run.rows.append((_field(record, "token_id", int, UNKNOWN), *stats))


def _parse(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        if is_cut_short(text, _OPENING):
            raise _CutShort from None
        raise ValueError("is not valid JSON") from None
    if not isinstance(record, dict) or "version" not in record:
        raise ValueError("is not a telemetry record")
    if record["version"] != VERSION:
        raise ValueError(f"has version {brief(record['version'])}, but this logitsmith reads version {VERSION}")
    return record


def _field(record: dict[str, Any], name: str, kind: type, unknown: float | None = None) -> Any:
    if name not in record:
        raise ValueError(f"has no {name}")
    value = record[name]
    if unknown is not None and (value is None or value != value):  # Python's json writes NaN for a missing number
        return unknown
    if not _is_a(kind, value):
        raise ValueError(f"has a bad {name}: {json.dumps(value)[:60]}")
    return kind(value)


def _is_a(kind: type, value: Any) -> bool:
    """Other tools write 3 as 3.0, and the reverse."""
    if kind is str or type(value) not in (int, float):
        return kind is str and isinstance(value, str)
    return bool(0 <= value < 2**31 and value == int(value)) if kind is int else bool(abs(value) <= sys.float_info.max)


def _check_existing(path: Path) -> bool:
    """Refuse to append to any other kind of file. Returns whether the last line lacks its end."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        with as_text(file, path) as text:
            is_telemetry = can_append(text) and _starts_with_records(text)
        if not is_telemetry:
            raise ValueError(f"{path}: holds something other than telemetry in UTF-8; choose another file")
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"


def _starts_with_records(text: TextIO) -> bool:
    first_line = text.read(2**16).strip().partition("\n")[0]
    return all(map(_is_record, _records(first_line)))


def _is_record(text: str) -> bool:
    try:
        _read_record(text, {})
    except _CutShort:
        return text != "{"  # which starts any indented JSON
    except ValueError:
        return False
    return True
