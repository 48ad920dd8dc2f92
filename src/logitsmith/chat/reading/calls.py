"""Reads tool calls along their graph, and writes each one's arguments as JSON while they come."""

import json
import secrets
import string
from dataclasses import dataclass, field
from typing import Any

from logitsmith.chat.calls.graph import BareString, Segment
from logitsmith.chat.reading.text import Incoming, Reading
from logitsmith.chat.tools import Tool
from logitsmith.params.types import parse_json

_ID_LENGTH = 9  # Mistral's templates take no other id back


@dataclass(slots=True)
class Call:
    tool: Tool
    arguments: list[str] = field(default_factory=list)  # in pieces


def join_calls(calls: list[dict[str, Any]], pieces: list[dict[str, Any]]) -> None:
    """Add the pieces of a stream to the calls so far, which have the form of a message's."""
    for piece in pieces:
        if "id" in piece:
            calls.append({"id": piece["id"], "type": "function", "function": dict(piece["function"])})
        else:
            calls[-1]["function"]["arguments"] += piece["function"]["arguments"]


def whole_calls(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the last one, if a limit or a stop has cut it short."""
    return calls if is_whole(calls[-1]["function"]["arguments"]) else calls[:-1]


def is_whole(arguments: str) -> bool:
    try:
        parse_json(arguments)
    except ValueError:
        return False
    return True


class CallReader:
    def __init__(self, incoming: Incoming) -> None:
        self.calls: list[Call] = []
        self._incoming = incoming
        self._pieces: list[dict[str, Any]] = []

    def take_pieces(self) -> list[dict[str, Any]]:
        """What is new, as in OpenAI's chunks: a call's first piece has its id and name, and each has its index."""
        pieces, self._pieces = self._pieces, []
        return pieces

    def read(self, options: list[Segment]) -> Reading[None]:
        """Stops at the end of the calls, or of the text, or at text that the graph does not have."""
        while options:
            text = yield from self._incoming.peek([segment.text for segment in options])
            if text is None:
                return
            segment = next(segment for segment in options if segment.text == text)
            self._incoming.take(len(text))
            if segment.tool:
                self._start(segment.tool)
            self._add(segment.json)
            if isinstance(segment.value, BareString):
                yield from self._bare_string(segment.value.end)
            elif segment.value:
                yield from self._incoming.json_value(self._add)
            options = segment.following

    def _bare_string(self, end: str) -> Reading[None]:
        self._add('"')
        if (yield from self._incoming.until([end], lambda text: self._add(json.dumps(text, ensure_ascii=False)[1:-1]))):
            self._add('"')

    def _start(self, tool: Tool) -> None:
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        function = {"name": tool.name, "arguments": ""}
        self._pieces.append({"index": len(self.calls), "id": call_id, "type": "function", "function": function})
        self.calls.append(Call(tool))

    def _add(self, text: str) -> None:
        if not text:
            return
        self.calls[-1].arguments.append(text)
        if not self._pieces:
            self._pieces.append({"index": len(self.calls) - 1, "function": {"arguments": ""}})
        self._pieces[-1]["function"]["arguments"] += text
