"""Every kind of `structured_outputs`, written in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Container
from typing import Any, Literal, Protocol

from logitsmith.params.errors import escaped
from logitsmith.processors.grammar import gbnf
from logitsmith.processors.grammar.child.messages import Place
from logitsmith.processors.grammar.schema import schema_text, schema_text_and_sets

# Where only one text can follow, llguidance would allow just its usual tokens. Another mask may forbid those.
_EVERY_SPELLING = '\n%llguidance {"no_forcing": true}\n'

# Strings, comments and regexes are matched only to step over them.
_LARK_PART = re.compile(
    r'"(?:\\.|[^"\\\n])*+"?|(?://|#).*|/(?:\\.|[^/\\])*+/?|(?P<json>%json\s*)|(?P<temperature>\btemperature\s*=)'
)
_LARK_START = re.compile(r"^[ \t]*+(?:%llguidance\b|[?!]?start\s*+(?:\[[^]\n]*+]\s*+)?:(?!:=))", re.MULTILINE)
_RULE_NAME = re.compile(r"\s*[?!]?([\w-]{1,100})\s*[:[]", re.ASCII)
_GBNF_START = re.compile(r"(?:\s|#[^\r\n]*+)*+[\w-]++\s*+::=")  # a GBNF text may span lines, and one may say `start:`


class Language(Protocol):
    """The fields of `StructuredOutputs`. A child process gets them as plain data, and never builds that model."""

    json_schema: dict[str, Any] | None
    json_object: Literal[True] | None
    regex: str | None
    choice: tuple[str, ...] | None
    grammar: str | None
    lenient: bool


def lark_source(language: Language, special_ids: Container[int], opaque_classes: bool = False) -> str:
    """Raises ValueError for a language that cannot be enforced. The other arguments are for `gbnf.lark_of`."""
    return _rules(language, special_ids, opaque_classes) + _EVERY_SPELLING


def json_source(schema: dict[str, Any], lenient: bool) -> tuple[str, list[Place]]:
    """As `lark_source`, with the places of the sets that the grammar cannot keep from repeating an item."""
    text, places = schema_text_and_sets(schema, lenient)
    return f"start: %json {text}{_EVERY_SPELLING}", places


def _rules(language: Language, special_ids: Container[int], opaque_classes: bool) -> str:
    import llguidance

    if language.regex is not None:
        return f"start: /{llguidance.regex_to_lark(language.regex, 'dw')}/"
    if language.choice is not None:  # as one terminal, which the lexer handles at any size
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, language.choice))
    if language.grammar is not None:
        grammar = language.grammar.removeprefix("\ufeff")  # which a file saved on Windows may start with
        return _checked_lark(_as_lark(grammar, special_ids, opaque_classes), language.lenient)
    schema = {"type": "object"} if language.json_object else language.json_schema
    return "start: %json " + schema_text(schema, language.lenient)


def _as_lark(grammar: str, special_ids: Container[int], opaque_classes: bool) -> str:
    if _LARK_START.search(grammar) and not _GBNF_START.match(grammar):
        return grammar
    try:
        return gbnf.lark_of(grammar, special_ids, opaque_classes)
    except ValueError as error:
        raise ValueError(f"must be Lark, with a rule `start:`, or GBNF (as GBNF: {reason(str(error))})") from None


def _checked_lark(lark: str, lenient: bool) -> str:
    """Hold the schemas inside a grammar to the rules for any other."""
    pieces, position = [], 0
    while match := _LARK_PART.search(lark, position):
        pieces.append(lark[position : match.end()])
        position = match.end()
        if match["temperature"]:
            raise ValueError("a grammar cannot set the temperature")
        if match["json"]:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            pieces.append(
                _schema_in_rule(schema, lenient, lark[lark.rfind("\n", 0, match.start()) + 1 : match.start()])
            )
    return "".join(pieces) + lark[position:]


def _schema_in_rule(schema: Any, lenient: bool, line_start: str) -> str:
    try:
        return schema_text(schema, lenient)
    except ValueError as error:
        rule = _RULE_NAME.match(line_start)
        raise ValueError(f"in the rule {rule[1]}: {error}" if rule else str(error)) from None


def reason(message: str) -> str:
    """llguidance's message as one short, printable line, without its listing of the grammar."""
    lines = (line for line in map(str.strip, message.splitlines()) if not re.match(r"\d*\s*\||\^+$|<non-verbose", line))
    text = re.sub(r"^at 1\(8\): (failed to compile JSON schema: )?", "", " ".join(filter(None, lines)))
    text = re.sub(r" Enable '\w+' option.*| <backtrace>.*", "", text)  # of use only to llguidance's own users
    text = re.sub(r"^lexer precomputation failed.*", "it is too complex", text)
    text = re.sub(r"^Parser Error: Current row has.*", "too many of its parts could come next at one point", text)
    text = re.sub(r"^panic: assertion failed: grammar\.symbols.*", "it has too many parts", text)
    text = re.sub(r"^NoExtension(Bias)?$", "no text fits it", text)
    return escaped(text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}")
