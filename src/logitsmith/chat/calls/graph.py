"""All the calls that a request allows, as a graph. The grammar is written from it, and the reply is read along it."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from logitsmith.chat.calls.arguments import Argument, Strings, arguments_of, closed
from logitsmith.chat.calls.format import NAME, CallFormat, Ending, KeyedFormat, trigger_of
from logitsmith.chat.tags import Tags
from logitsmith.chat.tools import Tool, ToolUse


class JsonValue(NamedTuple):
    schema: Any
    owner: str  # what a refusal of the schema calls it


class BareString(NamedTuple):
    """A string with no quotes or escapes. It runs up to `end`, and takes that with it."""

    lengths: Strings
    end: str


@dataclass(eq=False, slots=True)
class Segment:
    """The model writes `text`, then a `value` if there is one, and then one of `following` if there are any."""

    text: str
    following: list["Segment"] = field(default_factory=list)
    value: JsonValue | BareString | None = None
    tool: Tool | None = None  # whose call starts here
    json: str = ""  # what `text` adds to the call's arguments


@dataclass(frozen=True, slots=True)
class Calls:
    """The calls that one reply may end with."""

    trigger: str  # by which the reply turns to them
    start: Segment  # after the trigger
    is_required: bool
    answer_schema: Any  # that a reply with no calls must fit; None for free text

    @classmethod
    def of(cls, call_format: CallFormat, use: ToolUse, answer_schema: Any, tags: Tags) -> Self:
        trigger = trigger_of(call_format, tags)
        start = Segment(call_format.opening.lstrip().removeprefix(trigger), _Builder(call_format, use, tags).starts)
        return cls(trigger, start, use.is_required, answer_schema)

    @property
    def follow_text(self) -> bool:
        """Whether they may follow free text. Calls that are plain JSON may not, or no answer could hold such JSON."""
        return not self.is_required and self.answer_schema is None and not self.trigger.startswith("{")


def fits(call_format: CallFormat, tools: list[Tool], answer_schema: Any) -> bool:
    """Whether the format can hold these tools to their schemas, and tell their calls from an answer."""
    if answer_schema is not None and call_format.opening.lstrip().startswith("{"):
        return False
    return call_format.keyed is None or all(arguments_of(tool.parameters) is not None for tool in tools)


class _Builder:
    def __init__(self, call_format: CallFormat, use: ToolUse, tags: Tags) -> None:
        self.starts: list[Segment] = []
        self._format, self._is_parallel, self._tags = call_format, use.is_parallel, tags
        self._endings = self._ending_segments(call_format.ending, json="}" if call_format.keyed else "")
        for tool in use.allowed:
            self.starts.append(
                self._keyed_call(tool, call_format.keyed) if call_format.keyed else self._json_call(tool)
            )

    def _json_call(self, tool: Tool) -> Segment:
        head = self._format.head.replace(NAME, tool.name)
        return Segment(head, self._endings, JsonValue(closed(tool.parameters), tool.name), tool)

    def _ending_segments(self, ending: Ending, json: str) -> list[Segment]:
        """The last call may be followed by a newline, or else a model that writes one would be made to call again."""
        last = ending.last.rstrip()
        texts = dict.fromkeys((last, f"{last}\n", ending.last))
        segments = [Segment(text, json=json) for text in texts]
        if self._is_parallel and ending.more is not None:
            segments.append(Segment(ending.more, self.starts, json=json))
        return segments

    def _keyed_call(self, tool: Tool, keyed: KeyedFormat) -> Segment:
        """From the last argument back, since an optional one adds to what could have come in its place."""
        arguments = arguments_of(tool.parameters)
        assert arguments is not None
        head = self._format.head.removeprefix(NAME)
        first, later = self._ending_segments(keyed.empty, "{}"), self._endings
        for argument in reversed(sorted(arguments, key=_sort_key) if keyed.sorts_keys else arguments):
            values = self._values(tool, argument, keyed, later)
            if argument.is_required:
                first, later = [], []
            key = f"{_json(argument.key)}: "
            for before, following in values.items():
                text = argument.key + before
                first = [Segment(head + text, following, json="{" + key), *first]
                later = [Segment(keyed.separator + text, following, json=", " + key), *later]
        return Segment(tool.name, first, tool=tool)

    def _values(
        self, tool: Tool, argument: Argument, keyed: KeyedFormat, following: list[Segment]
    ) -> dict[str, list[Segment]]:
        """The ways to write an argument's value, by the text between its key and that value."""
        if not self._can_write_simply(argument, keyed):
            closing = [Segment(keyed.value.after, following)]
            return {
                keyed.value.before: [Segment("", closing, JsonValue(argument.schema, f"{tool.name}-{argument.key}"))]
            }
        ways: dict[str, list[Segment]] = defaultdict(list)
        for value in argument.simple_values or ():
            delimiters = keyed.string if keyed.string and isinstance(value, Strings | str) else keyed.value
            if isinstance(value, Strings):
                ways[delimiters.before].append(Segment("", following, BareString(value, delimiters.after)))
                continue
            for text in [value] if isinstance(value, str) else _spellings(value, keyed):
                ways[delimiters.before].append(Segment(text + delimiters.after, following, json=_json(value)))
        return ways

    def _can_write_simply(self, argument: Argument, keyed: KeyedFormat) -> bool:
        """Otherwise the value is JSON, even a string: a pair of quotes is a small price for a pattern that holds."""
        if argument.simple_values is None:
            return False
        if keyed.string is None:
            return not any(isinstance(value, Strings | str) for value in argument.simple_values)
        texts = [value for value in argument.simple_values if isinstance(value, str)]
        return not any(keyed.string.after in text or self._tags.within(text) for text in texts)


def _spellings(constant: bool | None, keyed: KeyedFormat) -> list[str]:
    """JSON's spelling is taken too, since models do not always write a call as their template does."""
    return list(dict.fromkeys([*(text for text, value in keyed.constants if value is constant), _json(constant)]))


def _sort_key(argument: Argument) -> str:
    return argument.key.lower()  # as Jinja's `dictsort`


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
