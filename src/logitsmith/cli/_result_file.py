"""Results as JSON, and the file of them that a rerun continues."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from logitsmith.cli._terminal import report, write_json
from logitsmith.contracts import TokenDetail
from logitsmith.contracts.detail import peek_mask
from logitsmith.engine import Choice, Result
from logitsmith.files import BAD_BYTE, as_text, can_append, is_cut_short
from logitsmith.params import SamplingParams
from logitsmith.telemetry.records import finite_or_none, stats_json

_OPENING = '{"line": '
_STDOUT = 1
# Fields of `Choice` that are left out while they are None or an empty list.
_ONLY_IF_SET = ("telemetry_lost", "tool_calls", "reasoning")


def result_json(result: Result, params: SamplingParams) -> dict[str, Any]:
    """For `write_json`, and to be written once: it holds iterators."""
    choices = (_choice(choice, params) for choice in result.choices)
    record: dict[str, Any] = {"prompt_token_ids": result.prompt_token_ids, "choices": choices}
    if any(choice.telemetry_lost is not None for choice in result.choices):
        record["req_id"] = (params.extra_args or {})["req_id"]
    if result.prompt_details is not None:
        record["prompt_logprobs"] = [detail and _logprobs(detail) for detail in result.prompt_details]
    return record


class ResultFile:
    """Results are appended to it. `earlier` says, by key, whether each one that it already held succeeded."""

    def __init__(self, path: Path, file: BinaryIO, earlier: dict[str, bool]) -> None:
        self.path, self._file, self.earlier = path, file, earlier

    def write(self, record: Any) -> None:
        write_json(record, self._file)


@contextmanager
def open_results(path: Path) -> Iterator[ResultFile]:
    """Hold the file for this run alone. A pipe or a device, such as /dev/null, is only written to."""
    if path.exists() and not path.is_file():
        with path.open("ab") as stream:
            yield ResultFile(path, stream, {})
        return
    with path.open("a+b") as file:
        _lock(file, path)
        earlier = _recover(file, path)
        file.flush()
        # With `--output /dev/stdout > log 2>&1`, messages would overwrite results unless both share one file position.
        descriptor = _STDOUT if os.path.sameopenfile(file.fileno(), _STDOUT) else file.fileno()
        with open(descriptor, "ab", closefd=False) as stream:
            yield ResultFile(path, stream, earlier)


def _lock(file: BinaryIO, path: Path) -> None:
    """The lock is on the open file, so it holds under any of the file's names, and ends however the process ends."""
    try:
        locked = filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError as error:  # some network file systems have no locks
        report(f"warning: {path} cannot be locked ({error.strerror or error}); start no other run on it")
        return
    if not locked:
        raise ValueError(f"{path}: another run is writing to it; wait for that run, or choose another --output")


def _recover(file: BinaryIO, path: Path) -> dict[str, bool]:
    """Whether each result already in the file succeeded, by key. A last line that was cut short is removed."""
    done, line, entry = {}, "\n", None
    file.seek(0)
    with as_text(file, path, newline="\n") as lines:
        if not can_append(lines):
            raise ValueError(f"{path}: is not a result file in UTF-8; choose another --output")
        for number, line in enumerate(lines, start=1):
            if entry := _entry(line):
                done[entry[0]] = entry[1]
            elif line.strip() and not _is_half_written(line):
                raise ValueError(f"{path}: line {number} is not a result of this command; choose another --output")
    size = file.seek(0, os.SEEK_END)
    if _is_half_written(line):
        file.truncate(size - len(line.encode(errors="surrogateescape")))
    elif entry and not line.endswith("\n"):
        file.write(b"\n")
    return done


def _is_half_written(line: str) -> bool:
    return not line.endswith("\n") and is_cut_short(line, _OPENING)


def _entry(line: str) -> tuple[str, bool] | None:
    """A result's key and whether it succeeded, or None if the line is not a result."""
    if not line.isascii() and BAD_BYTE.search(line):
        return None
    try:
        # Joined files keep their byte order marks. No number is needed, and each id of a mask would be an object.
        record = json.loads(line.removeprefix("\ufeff"), parse_int=len)
        outcomes = [record] if "response" in record else record["choices"]  # OpenAI's batch format has one error
        return str(record["key"]), not any(outcome["error"] for outcome in outcomes)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _choice(choice: Choice, params: SamplingParams) -> dict[str, Any]:
    record = {field.name: getattr(choice, field.name) for field in fields(choice) if field.name != "details"}
    for name in _ONLY_IF_SET:
        if record[name] in (None, []):
            del record[name]
    if not params.search:
        del record["score"]
    if params.logprobs is not None:
        record["logprobs"] = [_logprobs(detail) for detail in choice.details]
    if params.stats:
        record["token_stats"] = [stats_json(detail) for detail in choice.details]
    if params.return_sampling_mask:
        record["sampling_mask"] = (mask.tolist() for mask in map(peek_mask, choice.details) if mask is not None)
    if any(detail.notes for detail in choice.details):
        record["notes"] = [detail.notes for detail in choice.details]
    return record


def _logprobs(detail: TokenDetail) -> dict[str, Any]:
    top = [{"token_id": token, "logprob": finite_or_none(logprob)} for token, logprob in (detail.top or {}).items()]
    return {"token_id": detail.token_id, "logprob": finite_or_none(detail.logprob), "rank": detail.rank, "top": top}
