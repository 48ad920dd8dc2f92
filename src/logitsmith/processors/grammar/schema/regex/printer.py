"""Writes a plain term as a `pattern` that llguidance reads."""

import math

from logitsmith.processors.grammar.schema.regex import terms
from logitsmith.processors.grammar.schema.regex.terms import Kind, Term

_SURROGATES = (0xD800, 0xDFFF)  # which Rust's syntax cannot name
_NO_CHARACTER = r"[^\s\S]"


def pattern_of(term: Term) -> str:
    return f"^{_text(term)}$"


def _text(term: Term) -> str:
    if term.kind is Kind.PROPERTY:
        return term.text
    if term.kind is Kind.CLASS or term == terms.NO_TEXT:
        return _class(term)
    parts = [_text(part) for part in term.parts]
    if term.kind is Kind.REPEAT:
        return f"(?:{parts[0]}){{{term.least},{'' if term.most == math.inf else term.most}}}"
    return "".join(parts) if term.kind is Kind.SEQUENCE else f"(?:{'|'.join(parts)})"


def _class(term: Term) -> str:
    ranges = terms.none_of([*terms.none_of(term.ranges).ranges, _SURROGATES]).ranges
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _character(ranges[0][0])
    spans = [_character(first) + (f"-{_character(last)}" if last > first else "") for first, last in ranges]
    return f"[{''.join(spans)}]" if spans else _NO_CHARACTER


def _character(code_point: int) -> str:
    return chr(code_point) if code_point < 128 and chr(code_point).isalnum() else f"\\x{{{code_point:x}}}"
