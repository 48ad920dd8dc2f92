"""The text that a model writes around the names and arguments of its tool calls."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from logitsmith.chat.tags import Tags

NAME = "name_qx"  # stands for the tool's name


class Ending(NamedTuple):
    """What follows a call."""

    last: str  # up to the end of the reply
    more: str | None  # up to the next call's name; None if the model makes one call at a time


class Delimiters(NamedTuple):
    before: str  # between a key and its value
    after: str


@dataclass(frozen=True, slots=True)
class KeyedFormat:
    """For a model that writes each argument by itself, as in `<parameter=city>Oslo</parameter>` or `city="Oslo"`."""

    value: Delimiters  # around JSON
    string: Delimiters | None  # around a string with no quotes or escapes; None if strings are JSON too
    separator: str  # between one argument and the next one's key
    empty: Ending  # what follows the name of a call with no arguments
    constants: tuple[tuple[str, Any], ...]  # the spellings of true, false and null
    sorts_keys: bool


@dataclass(frozen=True, slots=True)
class CallFormat:
    opening: str  # before the first call's name
    head: str  # from `NAME` up to the arguments' JSON object, or up to the first key
    ending: Ending  # after the arguments
    keyed: KeyedFormat | None = None


# The format that we describe to a model whose template has none. The calls are one JSON list, which any
# model knows how to close. With a tag for each call, a small model goes on calling until it runs out of tokens.
DESCRIBED = CallFormat(
    opening='<tool_calls>[{"name": "',
    head=f'{NAME}", "arguments": ',
    ending=Ending(last="}]</tool_calls>", more='}, {"name": "'),
)


def trigger_of(call_format: CallFormat, tags: Tags) -> str:
    """The start of the opening by which a reply shows that it has turned to calls."""
    return tags.through_first(call_format.opening.lstrip())
