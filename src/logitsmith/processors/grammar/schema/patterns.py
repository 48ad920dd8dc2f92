"""A string's `pattern` or `format`. llguidance itself is asked what they match, so that the two never disagree."""

import json
import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from logitsmith.processors.grammar.schema.regex.automaton import Automata
from logitsmith.processors.grammar.schema.regex.parser import term_of
from logitsmith.processors.grammar.schema.regex.printer import pattern_of
from logitsmith.processors.grammar.schema.regex.terms import Kind, Term, Unsupported

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-VERSION[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"


@dataclass(frozen=True)
class Pattern:
    text: str
    is_format: bool
    schemas: list[dict[str, Any]] = field(compare=False)  # what llguidance is given, all of which must hold
    _verdicts: dict[str, bool] = field(default_factory=dict, compare=False)

    @cached_property
    def term(self) -> Term:
        """Raises Unsupported."""
        if self.is_format:
            raise Unsupported(f"it is the format {self.text}")
        return term_of(self.text)

    def matches(self, text: str) -> bool:
        if text not in self._verdicts:
            data = list(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f").encode())
            self._verdicts[text] = not self._matcher.is_error() and self._matcher.validate_tokens(data) == len(data)
        return self._verdicts[text]

    @cached_property
    def _matcher(self) -> LLMatcher:
        return LLMatcher(_bytes(), _grammar({"type": "string", "allOf": self.schemas}), log_level=0)


class Patterns:
    """Those of one schema, each prepared once. Its methods raise Unsupported."""

    def __init__(self) -> None:
        self.automata = Automata()
        self._patterns: dict[str, Pattern] = {}
        self._texts: dict[Term, str] = {}
        self._formats = {name: Pattern(name, True, [{"format": name}]) for name in _FORMATS}
        self._verdicts: dict[str, str] = {}

    def of_text(self, text: str) -> Pattern:
        if text not in self._patterns:
            self._patterns[text] = Pattern(text, False, self._schemas(text))
        return self._patterns[text]

    def of_format(self, name: str) -> Pattern | None:
        """None for a format that is only an annotation."""
        if version := re.fullmatch("uuid([1-8])", name):  # pydantic's names
            return self.of_text(_UUID.replace("VERSION", version[1]))
        return self._formats.get(name)

    def of_term(self, term: Term) -> Pattern:
        if term not in self._texts:
            self._texts[term] = pattern_of(self.automata.plain(term))
        if not self.compiles({"type": "string", "pattern": self._texts[term]}):
            raise Unsupported("it is too complex")
        return self.of_text(self._texts[term])

    def _schemas(self, text: str) -> list[dict[str, Any]]:
        if self.compiles({"type": "string", "pattern": text}):
            return [{"pattern": text}]
        term = term_of(text)
        parts = term.parts if term.kind is Kind.BOTH else [term]  # llguidance intersects those with no automaton
        schemas = [{"pattern": self.of_term(part).text} for part in parts]
        if not self.compiles({"type": "string", "allOf": schemas}):
            raise Unsupported("it is too complex")
        return schemas

    def compiles(self, schema: dict[str, Any]) -> bool:
        """Whether llguidance takes a schema, if only to find that it has no values."""
        return not self._verdict(schema) or self.has_no_values(schema)

    def has_no_values(self, schema: dict[str, Any]) -> bool:
        return "schema: Unsatisfiable schema" in self._verdict(schema)

    def _verdict(self, schema: dict[str, Any]) -> str:
        """The start of llguidance's message, before it quotes anything from the schema. Empty if there is none."""
        if (grammar := _grammar(schema)) not in self._verdicts:
            self._verdicts[grammar] = LLMatcher.validate_grammar(grammar, _bytes())[:70]
        return self._verdicts[grammar]


def _grammar(schema: dict[str, Any]) -> str:
    return f"start: %json {json.dumps(schema)}"


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
