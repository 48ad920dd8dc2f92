"""Reads a grammar's source for text that may lead to its end. A hint is only tried, so a wrong one does no harm."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

_MOST_WORDS, _MOST_PATTERNS, _LONGEST = 2000, 64, 300
_FORMAT_MARKS = {"email": "@", "uri": ":"}  # which end the free text that these formats start with
_LARK_PART = re.compile(
    r'(?P<literal>"(?:\\.|[^"\\\n])*+")|(?://|#).*|/(?P<pattern>(?:\\.|[^/\\])++)/'
    r"|(?P<json>%(?:json|llguidance)\s*)|<\[(?P<id>\d{1,9})|(?P<tag><[^<>\s]+>)"
)
# Escapes and classes are matched only to step over them.
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|(?P<repeat>[*+?]|\{\d*,\d*\})\??|\(\?|(?P<anchor>[$^])")
_FREE_TEXT = re.compile(r"(?:(?<!\\)\.|\\S|\[\^[^\]]*\]|\[\\s\\S\])(?:[*+]|\{\d*,\d*\})\??")


class SourceHints:
    def __init__(self, lark: str) -> None:
        self.tags: set[bytes] = set()  # special tokens, by their text
        self.token_ids: set[int] = set()
        self._words, self._literals, self._patterns = ["null"], list[str](), list[str]()
        position = 0
        while match := _LARK_PART.search(lark, position):
            position = match.end()
            with contextlib.suppress(ValueError):
                if match["json"]:
                    schema, position = json.JSONDecoder().raw_decode(lark, position)
                    self._read_schema(schema)
                else:
                    self._read_part(match)

    @property
    def words(self) -> list[str]:
        """What a JSON value cannot do without, or its shortest choice: required keys, and one string of each enum."""
        return _distinct(self._words)[:_MOST_WORDS]

    @property
    def literals(self) -> list[str]:
        return sorted(_distinct(self._literals), key=len)[:_MOST_PATTERNS]

    @property
    def patterns(self) -> list[str]:
        """Each with its repeats at their fewest, so that any text which fits it is short.

        A pattern's rest, from the start or the end of its free text, counts as one too: a search there must write it.
        """
        whole = _distinct(self._patterns)[:_MOST_PATTERNS]
        rests = [pattern[at:] for pattern in whole for free in _FREE_TEXT.finditer(pattern) for at in free.span()]
        shortest = sorted(_distinct(rests), key=len)[:_MOST_PATTERNS]
        return list(dict.fromkeys(_PATTERN_PART.sub(_fewest, pattern) for pattern in (*shortest, *whole)))

    def _read_part(self, match: re.Match[str]) -> None:
        if match["literal"]:
            self._literals.append(json.loads(match["literal"]))
        elif match["pattern"]:
            self._patterns.append(match["pattern"])
        elif match["tag"]:
            self.tags.add(match["tag"].encode())
        elif match["id"]:
            self.token_ids.add(int(match["id"]))

    def _read_schema(self, schema: Any) -> None:
        for part in _objects(schema):
            self._words += [_rest_of_string(name) + ":" for name in _strings(part.get("required"))]
            self._words += map(_rest_of_string, sorted(_strings(part.get("enum")), key=len)[:1])
            self._patterns += _strings([part.get("pattern")])
            self._literals += [mark for name, mark in _FORMAT_MARKS.items() if part.get("format") == name]


def _objects(data: Any) -> Iterator[dict[str, Any]]:
    values = [data]
    for value in values:
        if isinstance(value, dict):
            yield value
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _strings(values: Any) -> list[str]:
    return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []


def escaped(text: bytes) -> bytes:
    """As it is written inside a JSON string."""
    return _rest_of_string(text.decode(errors="ignore"))[:-1].encode()


def _rest_of_string(text: str) -> str:
    """As JSON, after its opening quote."""
    return json.dumps(text, ensure_ascii=False)[1:]


def _distinct(texts: list[str]) -> list[str]:
    return [text for text in dict.fromkeys(texts) if 0 < len(text) <= _LONGEST]


def _fewest(match: re.Match[str]) -> str:
    if match["anchor"]:
        return ""
    if not (repeat := match["repeat"]):
        return match[0]
    least = {"*": "0", "?": "0", "+": "1"}.get(repeat) or repeat[1:].partition(",")[0] or "0"
    return f"{{{least}}}"
