"""The texts that a schema's grammar allows, asked of llguidance in this process, a byte at a time."""

import json
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from logitsmith.processors.grammar.source import lark_source

_LIMITS = LLParserLimits(step_lexer_fuel=2**50, max_items_in_row=2500)
_LEANING = b'"""]]}},-0123456789abtfn[{'  # what a random text prefers, so that it ends, and meets small constants


@cache
def _bytes():
    return LLTokenizer("byte")


class SchemaLanguage:
    """Raises ValueError for a schema that is refused."""

    def __init__(self, schema, lenient=False):
        fields = dict.fromkeys(["json_object", "regex", "choice", "grammar"])
        self.lark = lark_source(SimpleNamespace(json_schema=schema, lenient=lenient, **fields), ())
        self._start = LLMatcher(_bytes(), self.lark, log_level=0, limits=_LIMITS)
        assert not self._start.is_error(), self._start.get_error()

    def has(self, value):
        """Whether it has the value, with the keys in any order and a whole number in either spelling."""
        return any(matcher.is_accepting() for matcher in _written(self._start, value))

    def has_text(self, text):
        return any(matcher.is_accepting() for matcher in _after(self._start, text))

    def random_text(self, chance, longest=200):
        """None if it has not ended by then."""
        matcher, text = self._start.deep_copy(), b""
        while len(text) < longest:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), (text, matcher.get_error())
            allowed = [byte for byte in range(255) if mask[byte]]
            if matcher.is_accepting() and (not allowed or chance.random() < 0.5):
                return text.decode()
            leaning = [byte for byte in _LEANING if mask[byte]]
            byte = chance.choice(leaning if leaning and chance.random() < 0.9 else allowed)
            matcher.consume_token(byte)
            text += bytes([byte])
        return None


def _after(matcher, text) -> Iterator[LLMatcher]:
    data, matcher = list(text.encode()), matcher.deep_copy()
    if matcher.try_consume_tokens(data) == len(data):
        yield matcher


def _written(matcher, value) -> Iterator[LLMatcher]:
    """The matcher after each spelling that it allows."""
    if isinstance(value, dict | list):
        for opened in _after(matcher, "{" if isinstance(value, dict) else "["):
            yield from _rest(opened, value, "")
    else:
        yield from _after(matcher, json.dumps(value, ensure_ascii=False))
        if isinstance(value, float) and value.is_integer():
            yield from _after(matcher, str(int(value)))


def _rest(matcher, members, comma) -> Iterator[LLMatcher]:
    if not members:
        yield from _after(matcher, "}" if isinstance(members, dict) else "]")
    for label, member, others in _next_members(members):
        for labelled in _after(matcher, comma + label):
            if written := next(_written(labelled, member), None):
                yield from _rest(written, others, ",")


def _next_members(members):
    if isinstance(members, list):
        return [("", members[0], members[1:])] if members else []
    others = {key: {name: each for name, each in members.items() if name != key} for key in members}
    return [(json.dumps(key, ensure_ascii=False) + ":", members[key], others[key]) for key in members]
