"""Reads one reply: perhaps thinking, then an answer, then perhaps tool calls."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from logitsmith.chat.calls.graph import Calls
from logitsmith.chat.reading.calls import CallReader, is_whole
from logitsmith.chat.reading.checks import Checks
from logitsmith.chat.reading.prose import Prose
from logitsmith.chat.reading.text import Emit, Incoming, Reading
from logitsmith.chat.thinking import Thinking
from logitsmith.contracts.results import FinishReason
from logitsmith.params import InvalidRequest


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What the choices of one request share."""

    thinking: Thinking | None
    starts_thinking: bool  # whether the prompt has opened the block
    calls: Calls | None
    checks: Checks
    new_prose: Callable[[], Prose]
    kept_ids: frozenset[int]  # the special tokens that the reader needs to see
    ignored: tuple[str, ...]  # their text, and the headers: they are not prose, wherever they come

    def reworded(self, error: InvalidRequest) -> InvalidRequest:
        """The caller gave tools, and knows nothing of the grammar that was made of them."""
        if not self.calls or error.field != "structured_outputs":
            return error
        owner = "tools" if self.calls.answer_schema is None else "tools, or the schema of the answer"
        return type(error)(f"{owner}: {str(error).partition(': ')[2]}", "tools")


class Piece(NamedTuple):
    text: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]


class ReplyReader:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._incoming = Incoming()
        self._prose = reply_format.new_prose()
        self._calls = CallReader(self._incoming)
        self._answer: list[str] = []
        self._is_calling = False
        self._reading = self._read()

    def push(self, text: str, *, is_last: bool = False) -> Piece:
        """Take more of the reply, and return what has become certain."""
        self._incoming.text += text
        self._incoming.has_ended = is_last
        next(self._reading, None)
        answer = self._prose.answer.take(with_space=is_last and not self._is_calling)
        return Piece(answer, self._prose.reasoning.take() or None, self._calls.take_pieces())

    def outcome(self, reason: FinishReason) -> tuple[FinishReason, str | None]:
        """After the last text: the reply's finish reason, and its error if it has one."""
        calls = [(call.tool, "".join(call.arguments)) for call in self._calls.calls]
        whole = [(tool, arguments) for tool, arguments in calls if is_whole(arguments)]
        for tool, arguments in whole:
            if cause := self._format.checks.violation(tool.parameters, arguments):
                return "error", f"the arguments for {tool.name} do not fit its schema: {cause}"
        schema = self._format.calls.answer_schema if self._format.calls else None
        is_answered = schema is not None and not calls and is_whole(answer := "".join(self._answer))
        if is_answered and (cause := self._format.checks.violation(schema, answer)):
            return "error", f"the value does not fit its schema: {cause}"
        return "tool_calls" if reason == "stop" and calls and len(whole) == len(calls) else reason, None

    def _read(self) -> Reading[None]:
        thinking, calls = self._format.thinking, self._format.calls
        if thinking and (self._format.starts_thinking or (yield from self._comes_first(thinking.start))):
            self._prose.add_marker("" if self._format.starts_thinking else thinking.start)
            self._prose.add_marker((yield from self._until(thinking.ends, self._prose.add_thinking)) or "")
        if calls and calls.follow_text:
            self._is_calling = (yield from self._until([calls.trigger], self._add_answer)) is not None
        elif calls and (yield from self._comes_first(calls.trigger)):
            self._is_calling = True
        else:
            yield from self._until((), self._add_answer)
        self._prose.close()
        if calls and self._is_calling:
            yield from self._calls.read([calls.start])

    def _comes_first(self, marker: str) -> Reading[bool]:
        """Take the marker, if only whitespace stands before it."""
        while (found := (yield from self._incoming.peek([" ", "\n", marker]))) not in (None, marker):
            self._prose.add_answer(self._incoming.take(1))
        return bool(found and self._incoming.take(len(marker)))

    def _until(self, markers: Collection[str], emit: Emit) -> Reading[str | None]:
        while (found := (yield from self._incoming.until([*markers, *self._format.ignored], emit))) is not None:
            if found in markers:
                break
            self._prose.add_marker(found)
        return found

    def _add_answer(self, text: str) -> None:
        if self._format.calls and self._format.calls.answer_schema is not None:
            self._answer.append(text)
        self._prose.add_answer(text)
