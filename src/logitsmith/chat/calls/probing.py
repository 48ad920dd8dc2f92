"""Learns a model's format for tool calls from its chat template, by having it write calls whose parts are known.

A template must be able to write earlier calls into a prompt, and it writes them as the model was trained to.
"""

import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from logitsmith.chat.calls.format import NAME, CallFormat, Delimiters, Ending, KeyedFormat, trigger_of
from logitsmith.chat.tags import tags_of
from logitsmith.chat.thinking import thinking_of
from logitsmith.chat.tools import Tool
from logitsmith.contracts import Vocabulary
from logitsmith.contracts.chat import has_chat_template, render_text
from logitsmith.contracts.vocabulary import once_per_vocabulary

# Texts that no template writes itself.
_OTHER_NAME, _KEY, _EARLIER_KEY = "other_qx", "m_key7", "b_key7"
_QUESTION, _ANSWER, _TEXT, _DESCRIPTION, _NUMBER = "Qx7", "Ax7", "Tx7", "Dx7", 7171
_ASKED = {"role": "user", "content": _QUESTION}
_CALL_IDS = ("a1B2c3D4e", "f5G6h7I8j")  # Mistral's templates insist on nine letters or digits
_SCHEMA = {"type": "object", "properties": {_KEY: {"type": "string"}}, "required": [_KEY]}
_TOOLS = [Tool(name, _DESCRIPTION, _SCHEMA, is_strict=False).as_json() for name in (NAME, _OTHER_NAME)]
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}":\s*{_NUMBER}\s*\}}')
_CONSTANTS = (("true", True), ("false", False), ("null", None))
_PYTHON_CONSTANTS = (("True", True), ("False", False), ("None", None))


@once_per_vocabulary
def own_format(vocabulary: Vocabulary) -> CallFormat | None:
    """None if the template does not show tools to the model, or writes no calls, or none that we can follow."""
    if has_chat_template(vocabulary):
        for is_followed in (False, True):
            with suppress(ValueError):
                return _format(_Template(vocabulary, is_followed))
    return None


def can_show(vocabulary: Vocabulary, tools: list[Tool]) -> bool:
    """A template that walks through the schemas may fail on one, as Hermes' does on a list of types."""
    try:
        render_text(vocabulary, [_ASKED], {"tools": [tool.as_json() for tool in tools], "add_generation_prompt": True})
    except ValueError:
        return False
    return True


@once_per_vocabulary
def takes_encoded_arguments(vocabulary: Vocabulary) -> bool:
    """Whether the template writes arguments that are JSON text as they are. Most would encode them again, or fail."""
    arguments = json.dumps({_KEY: _NUMBER})
    call = {"id": _CALL_IDS[0], "type": "function", "function": {"name": NAME, "arguments": arguments}}
    try:
        return arguments in render_text(
            vocabulary, [_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}], {}
        )
    except ValueError:
        return False


class _Template:
    """Raises ValueError for whatever the template does not write. Some write a reply only if it `is_followed`."""

    def __init__(self, vocabulary: Vocabulary, is_followed: bool) -> None:
        self.tags = tags_of(vocabulary)
        self._vocabulary, self._is_followed = vocabulary, is_followed
        self._thinking = thinking_of(vocabulary)
        if _DESCRIPTION not in render_text(vocabulary, [_ASKED], {"tools": _TOOLS, "add_generation_prompt": True}):
            raise ValueError("the template ignores tools")
        self.answer = self._reply({"content": _ANSWER}, [{"role": "user", "content": _TEXT}])

    def calls(self, *arguments: dict[str, Any]) -> str:
        """A reply of these calls, without the start and the end that every reply has."""
        calls: list[dict[str, Any]] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
            for call_id, name, each in zip(_CALL_IDS, (NAME, _OTHER_NAME), arguments, strict=False)
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "0"} for call in calls]
        reply = self._reply({"content": "", "tool_calls": calls}, results)
        reply = reply.removeprefix(self.shared_start([reply, self.answer]))
        if self._thinking:
            reply = reply.rpartition(self._thinking.ends[0])[2]
        reply = reply.removesuffix(_cut(self.answer, _ANSWER)[1])
        return "".join(itertools.takewhile(lambda part: part not in self.tags.eos, self.tags.split(reply)))

    def ending(self, arguments: dict[str, Any], after: str) -> Ending:
        """What follows the text `after` in a call with these arguments."""
        last = _cut(self.calls(arguments), after)[1]
        try:
            return Ending(last, _cut(_cut(self.calls(arguments, arguments), after)[1], _OTHER_NAME)[0])
        except ValueError:
            return Ending(last, None)

    def shared_start(self, texts: Sequence[str]) -> str:
        columns = zip(*map(self.tags.units, texts), strict=False)
        return "".join(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))

    def _reply(self, message: dict[str, Any], following: list[dict[str, Any]]) -> str:
        messages = [_ASKED, {"role": "assistant", **message}]
        messages += following if self._is_followed else []
        text = _cut(render_text(self._vocabulary, messages, {"tools": _TOOLS}), _QUESTION)[1]
        if self._is_followed and not self.tags.eos & self.tags.within(text):
            raise ValueError("nothing shows where the reply ends")
        return text


def _format(template: _Template) -> CallFormat:
    opening, rest = _cut(template.calls({_KEY: _NUMBER}), NAME)
    if found := _JSON_ARGUMENTS.search(rest):
        learned = CallFormat(opening, NAME + rest[: found.start()], template.ending({_KEY: _NUMBER}, found[0]))
    else:
        learned = _keyed_format(template, opening, rest)
    trigger = trigger_of(learned, template.tags)
    if not trigger or trigger in template.answer:
        raise ValueError("a call starts as an answer may")
    _check_no_probes(learned.head.replace(NAME, ""), learned.ending, learned.keyed)
    return learned


def _keyed_format(template: _Template, opening: str, rest: str) -> CallFormat:
    head, rest = _cut(rest, _KEY)
    before, number = _cut(rest, str(_NUMBER))[0], str(_NUMBER)
    if _cut(_cut(template.calls({_KEY: [_NUMBER]}), _KEY)[1], number)[0].strip() != f"{before}[".strip():
        raise ValueError("a list is not written as JSON")
    two = template.calls({_KEY: _NUMBER, _EARLIER_KEY: _NUMBER})
    sorts_keys = two.index(_EARLIER_KEY) < two.index(_KEY)
    separator = _cut(_cut(two, number)[1], _KEY if sorts_keys else _EARLIER_KEY)[0]
    ending = template.ending({_KEY: _NUMBER}, number)
    shared = template.shared_start([separator, ending.last, ending.more or ending.last])
    after = template.tags.through_first(shared) if shared.strip() else ""
    keyed = KeyedFormat(
        value=Delimiters(before, after),
        string=_string_delimiters(template, ending.last, after),
        separator=separator.removeprefix(after),
        empty=template.ending({}, NAME),
        constants=_PYTHON_CONSTANTS if f"{before}True" in template.calls({_KEY: True}) else _CONSTANTS,
        sorts_keys=sorts_keys,
    )
    ending = Ending(ending.last.removeprefix(after), ending.more and ending.more.removeprefix(after))
    return CallFormat(opening, NAME + head, ending, keyed)


def _string_delimiters(template: _Template, after_number: str, value_end: str) -> Delimiters | None:
    before, rest = _cut(_cut(template.calls({_KEY: _TEXT}), _KEY)[1], _TEXT)
    quote = rest.removesuffix(after_number)
    if quote in ('"', "'"):
        return None
    if not rest.endswith(after_number) or not quote + value_end:
        raise ValueError("nothing shows where a string ends")
    return Delimiters(before, quote + value_end)


def _check_no_probes(*learned: object) -> None:
    """A part that a template writes twice, as a key in a closing tag, would be taken for fixed text."""
    text = json.dumps(learned, default=repr)
    if any(probe in text for probe in (NAME, _OTHER_NAME, _KEY, _EARLIER_KEY, _TEXT, str(_NUMBER))):
        raise ValueError("a name, key or value is written twice")


def _cut(text: str, probe: str) -> tuple[str, str]:
    before, found, after = text.partition(probe)
    if not found:
        raise ValueError(f"the template does not write {probe}")
    return before, after
