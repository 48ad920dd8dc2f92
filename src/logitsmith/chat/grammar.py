"""The Lark grammar of a reply that may call tools. It puts each part where `ReplyReader` will look for it.

llguidance's lexer takes the longest text that any terminal could go on with, and never backs up. So each stretch of
fixed text is one terminal, and free text ends through a lazy rule, which stops the lexer as soon as it matches.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence

from logitsmith.chat.calls.graph import BareString, Calls, JsonValue, Segment
from logitsmith.chat.tags import Tags
from logitsmith.chat.thinking import Thinking
from logitsmith.params.limits import MAX_COUNT
from logitsmith.params.turns import give_way

# llguidance sees at once that nothing lies outside BYTES. To learn that of ANY, it tries each length that a string may
# have, and gives up on a long one.
_TERMINALS = r"""
BYTES: ~/[^\s\S]/
ANY: /(?s:.*)/
TEXT: /(?s:.+)/
BLANK: /[ \n]*/
SPACE: /[ \n]{1,4}/
"""


def reply_grammar(calls: Calls, thinking: Thinking | None, starts_thinking: bool, tags: Tags) -> str:
    writer = _Writer(tags)
    is_free = not calls.is_required and calls.answer_schema is None
    reply = writer.free_reply(calls, thinking) if is_free else writer.bound_reply(calls, thinking)
    thought = ""
    if thinking:
        thought = writer.text_until(thinking.ends, writer.any_tags(thinking.ends))
        opening = writer.coming_first(thinking.start) if is_free else f"SPACE? {writer.literal(thinking.start)}"
        thought = thought if starts_thinking else f"({opening} {thought})?"
    return f"start: {thought} ({reply})\n" + "\n".join(writer.rules) + _TERMINALS


class _Writer:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, tags: Tags) -> None:
        self.rules: list[str] = []
        self._tags = tags
        self._names: dict[tuple[bool, str, str], str] = {}  # by kind and body, since many tools have the same parts

    def free_reply(self, calls: Calls, thinking: Thinking | None) -> str:
        """Any text, or calls. A lone tag that starts thinking is no text, or the block could be read as an answer."""
        lone_start = [thinking.start] if thinking and thinking.start in self._tags.ids else []
        tags = self.any_tags([calls.trigger, *lone_start], apart=self._first_tag(thinking.start) if thinking else "")
        lead = self.text_until([calls.trigger], tags) if calls.follow_text else self.coming_first(calls.trigger, tags)
        return f"{tags} TEXT? | {lead} {self._graph(calls.start)}"

    def bound_reply(self, calls: Calls, thinking: Thinking | None) -> str:
        reply = f"SPACE? {self.literal(calls.trigger)} {self._graph(calls.start)}"
        if calls.is_required:
            return reply
        header = f"({self.literal(thinking.headers[0])})?" if thinking and thinking.headers else ""
        return f"{reply} | SPACE? {header} {self._value(JsonValue(calls.answer_schema, 'answer'))}"

    def any_tags(self, markers: Iterable[str], apart: str = "") -> str:
        """Free text up to its last tag, with no tag that starts one of the markers.

        Of two sets that hold a tag, llguidance follows only one. So a tag that a rule beside this names stands `apart`.
        """
        allowed = self._tags.ids.keys() - set(map(self._first_tag, markers))
        groups = (sorted(self._tags.ids[tag] for tag in group) for group in (allowed - {apart}, allowed & {apart}))
        options = " | ".join(f"<[{_ranges(ids)}]>" for ids in groups if ids)
        return self._rule(f"(TEXT? ({options}))*") if options else ""

    def text_until(self, markers: Sequence[str], tags: str) -> str:
        """A tag may also be spelled with other tokens, which the reader could not tell from the tag."""
        ends = [self._lazy(f"ANY {json.dumps(marker)}") for marker in markers]
        for text, *rest in map(self._parts, filter(self._first_tag, markers)):
            before = self._terminal(f"ANY {json.dumps(text)}") if text else "TEXT?"
            ends.append(f"{before} {self.literal(''.join(rest))}")
        return f"{tags} ({' | '.join(ends)})"

    def coming_first(self, marker: str, tags: str = "") -> str:
        """The marker at the start of free text."""
        spelled = self._lazy(f"BLANK {json.dumps(marker)}")
        if not self._first_tag(marker):
            return f"{tags} {spelled}"
        parts = [self._part(part, is_lazy=True) for part in self._tags.split(marker)]
        return f"({spelled} | SPACE? {' '.join(parts)})"

    def literal(self, text: str) -> str:
        return " ".join(self._part(part) for part in self._tags.split(text))

    def _graph(self, start: Segment) -> str:
        """A rule for each segment, and for each list of them. Their names are short, since a grammar has a limit."""
        segments, names, choices = [start], {start: "s0"}, dict[int, str]()
        for segment in segments:
            give_way()
            if segment.following and id(segment.following) not in choices:
                for new in (each for each in segment.following if each not in names):
                    names[new] = f"s{len(names)}"
                    segments.append(new)
                choices[id(segment.following)] = self._rule("|".join(names[each] for each in segment.following))
            parts = self.literal(segment.text), self._value(segment.value), choices.get(id(segment.following))
            self.rules.append(f"{names[segment]}: {' '.join(filter(None, parts)) or json.dumps('')}")
        return names[start]

    def _value(self, value: JsonValue | BareString | None) -> str:
        if value is None:
            return ""
        if isinstance(value, JsonValue):
            name = f"for-{re.sub('[^a-z0-9_]', '-', value.owner.lower())[:64]}-"
            return self._define(name, f"%json {json.dumps(value.schema, ensure_ascii=False)}")
        longest = "" if value.lengths.longest is None else min(value.lengths.longest, MAX_COUNT)
        body = f"(/(?s:.{{{value.lengths.shortest},{longest}}})/ & ~(BYTES {json.dumps(value.end)} BYTES))"
        text, *rest = self._parts(value.end)
        return f"{self._terminal(f'{body} {json.dumps(text)}' if text else body)} {self.literal(''.join(rest))}"

    def _parts(self, text: str) -> list[str]:
        """As `Tags.split`, but the first part is plain text, even if that is empty."""
        parts = self._tags.split(text)
        return ["", *parts] if parts[0] in self._tags.ids else parts

    def _first_tag(self, text: str) -> str:
        return next((part for part in self._tags.split(text) if part in self._tags.ids), "")

    def _part(self, part: str, *, is_lazy: bool = False) -> str:
        if part in self._tags.ids:
            return f"<[{self._tags.ids[part]}]>"
        return self._lazy(json.dumps(part)) if is_lazy else json.dumps(part)

    def _rule(self, body: str) -> str:
        return self._define("r", body)

    def _lazy(self, body: str) -> str:
        return self._define("lazy", body, "[lazy]")

    def _terminal(self, body: str) -> str:
        return self._define("T", body)

    def _define(self, kind: str, body: str, options: str = "") -> str:
        """Equal rules are written once, under the first one's name."""
        key = kind.isupper(), options, body
        if key not in self._names:
            self._names[key] = f"{kind}{len(self._names)}"
            self.rules.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def _ranges(ids: list[int]) -> str:
    runs = [[token for _, token in run] for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
