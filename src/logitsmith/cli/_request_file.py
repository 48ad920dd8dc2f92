"""From a file's rows to its requests, each with the key by which a rerun knows its result."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from logitsmith.cli._bodies import NAMES, with_defaults
from logitsmith.cli._formats import read_rows
from logitsmith.cli._rows import BadLine, Place, Row
from logitsmith.cli._source import Source, conversation
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import brief, refusal

# A fixed list: a line with a field that is added later, such as `tools`, is read by the server's rules.
_PROMPT_FIELDS = ("prompt", "messages", "chat_template_kwargs", "output_ids", "cache_salt")


@dataclass(frozen=True, slots=True)
class RequestLine:
    place: Place
    fields: dict[str, Any]
    defaults: Mapping[str, Any]  # the command's parameters
    key: str  # the same on a rerun, wherever the line has moved to, unless it or the run's settings changed
    carried: dict[str, Any]  # to its result: `prompt_index` and `kept`, where it has them

    def cells(self) -> dict[str, Any]:
        """The fields of the request itself. Null is an empty cell."""
        return {name: value for name, value in self.fields.items() if value is not None and name not in NAMES}

    def prompt_and_params(self) -> tuple[dict[str, Any], SamplingParams]:
        """The line in the engine's own terms. Raises `InvalidRequest` if it uses any other."""
        cells = with_defaults(self.cells(), self.defaults)
        prompt = {name: value for name, value in cells.items() if name in _PROMPT_FIELDS}
        sampling = {name: value for name, value in cells.items() if name not in prompt and value is not None}
        return prompt, SamplingParams(**sampling)

    def labels(self) -> dict[str, Any]:
        """The fields that its result starts with."""
        labels = {"line": self.place.number, "id": self.fields.get("id"), "key": self.key}
        return labels | {name: self.fields[name] for name in NAMES if self.fields.get(name) is not None} | self.carried


def read_requests(
    data: bytes, defaults: Mapping[str, Any], model: str, source: Source | None = None
) -> Iterator[RequestLine | BadLine]:
    """Each request, with `defaults` for the fields that it leaves out or sets to null."""
    source = source or Source()
    model += " --generation-config" if source.generation_config else ""
    seen: Counter[str] = Counter()
    for row in _rows(data, source):
        if isinstance(row, BadLine):
            yield row
            continue
        try:
            for fields, carried in _requests_of(row, source):
                digest = _digest(model, with_defaults(fields, defaults), carried)
                seen[digest] += 1  # identical lines are separate requests
                yield RequestLine(row.place, fields, defaults, f"{digest}-{seen[digest]}", carried)
        except InvalidRequest as error:
            yield BadLine(row.place, str(error))


def _rows(data: bytes, source: Source) -> list[Row | BadLine]:
    name = "the input" if source.name == "-" else source.name
    try:
        rows = read_rows(data, source)
    except InvalidRequest as error:
        raise ValueError(f"{name}: {error}") from None
    if not rows:
        raise ValueError(f"{name}: holds no requests")
    read = [row for row in rows if isinstance(row, Row)]
    for kept in source.keep:
        if read and not any(kept in row.kept for row in read):
            raise ValueError(f"--keep: {name} has no column or field {brief(kept)}")
    return rows


def _requests_of(row: Row, source: Source) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """The `fields` and `carried` of the row's request, or of one for each prompt if it has a list of them."""
    for name in NAMES:
        if type(row.fields.get(name)) not in (str, int, type(None)):
            raise refusal(name, row.fields[name], "must be text or a whole number")
    carried: dict[str, Any] = {"kept": dict.fromkeys(source.keep) | row.kept} if source.keep else {}
    prompts = row.fields.get("prompt")
    if isinstance(prompts, list) and prompts and all(map(_is_one_prompt, prompts)):
        each = [(row.fields | {"prompt": prompt}, {"prompt_index": at} | carried) for at, prompt in enumerate(prompts)]
    else:
        each = [(row.fields, carried)]
    return [(_as_chat(fields, source.system) if source.chat else fields, carried) for fields, carried in each]


def _is_one_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(token, int) for token in value))


def _as_chat(fields: dict[str, Any], system: str | None) -> dict[str, Any]:
    prompt = fields.get("prompt")
    if prompt is None or fields.get("messages") is not None:
        return fields
    if not isinstance(prompt, str) or not prompt:
        raise refusal("prompt", prompt, "must be text that is not empty, since --chat sends it as a message")
    return {name: value for name, value in fields.items() if name != "prompt"} | conversation(prompt, system)


def _digest(model: str, fields: dict[str, Any], carried: dict[str, Any]) -> str:
    """What is carried counts, or two lines with one prompt could take each other's results when they move."""
    parts = [model, fields, carried] if carried else [model, fields]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
