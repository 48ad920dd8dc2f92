"""GBNF as Lark, in linear time. llguidance's own converter takes quadratic time, and misreads some grammars."""

import json
import re
import sys
from collections.abc import Mapping

from logitsmith.params.errors import brief
from logitsmith.processors.grammar.order import without_recursion

Part = re.Match[str]

_PART = re.compile(
    r"(?:\s|#[^\r\n]*+)++|(?P<defined>[\w-]++)\s*+::=|(?P<name>[\w-]++)"
    r'|"(?P<literal>(?:\\.|[^"\\])*+)"|\[(?P<members>(?:\\.|[^\]\\])*+)\]'
    r"|(?P<repeat>[*+?]|\{\s*+[0-9]++\s*+(?:,\s*+[0-9]*+\s*+)?\})|(?P<mark>[()|.])|(?P<stray>.)",
    re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_MEMBER = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '"\\[]'}
_NEVER = re.compile(r"\{0+(,0+)?\}")  # a repeat of zero times, which Lark refuses
_OPENINGS = (":", "(", "|")


def lark_of(gbnf: str) -> str:
    """Raises ValueError for what is not GBNF.

    Lark's terminals match greedily, so as two of them `[a-z]+ "s"` could never end. Every rule with no recursion under
    it therefore becomes one terminal, which in Lark has a name in capitals.
    """
    rules = _rules(gbnf)
    uses = {name: [part["name"] for part in parts if part["name"]] for name, parts in rules.items()}
    if missing := next((name for used in (["root"], *uses.values()) for name in used if name not in rules), None):
        raise ValueError(f"there is no rule {brief(missing)}")
    terminals = set(without_recursion(uses))
    names = {name: f"{'R' if name in terminals else 'r'}{number}" for number, name in enumerate(rules)}
    lines = (names[name] + _definition(parts, names) for name, parts in rules.items())
    return "\n".join([f"start: {names['root']}", "ANY: /(?s:.)/", *lines])


def _rules(gbnf: str) -> dict[str, list[Part]]:
    """Each rule runs to the start of the next."""
    rules: dict[str, list[Part]] = {}
    parts: list[Part] | None = None
    for part in _PART.finditer(gbnf):
        if part["defined"]:
            parts = rules[part["defined"]] = []
        elif part.lastgroup:
            if parts is None or part["stray"]:
                raise _unexpected(part)
            parts.append(part)
    return rules


def _definition(parts: list[Part], names: Mapping[str, str]) -> str:
    words = [":"]
    groups: list[tuple[int, Part]] = []  # the open groups: where each starts in `words`, and its bracket
    item: int | None = None  # where the last item starts, if it may be repeated
    for part in parts:
        if (part["repeat"] and item is None) or (part[0] == ")" and not groups):
            raise _unexpected(part)
        if part[0] in ("|", ")") and words[-1] in _OPENINGS:
            words.append('""')
        if part[0] == "(":
            groups.append((len(words), part))
        if _NEVER.fullmatch(word := _word(part, names)):
            words[item:], word = [], '""'
        item = None if part["repeat"] or word in _OPENINGS else groups.pop()[0] if word == ")" else len(words)
        words.append(word)
    if groups:
        raise _unexpected(groups[-1][1])
    if words[-1] in _OPENINGS:
        words.append('""')
    return " ".join(words)


def _word(part: Part, names: Mapping[str, str]) -> str:
    match part.lastgroup:
        case "name":
            return names[part[0]]
        case "literal":
            characters = re.findall(_CHARACTER, part["literal"], re.DOTALL)
            return json.dumps("".join(map(_decoded, characters)))
        case "members":
            return _class(part["members"])
    return "ANY" if part[0] == "." else "".join(part[0].split())


def _unexpected(part: Part) -> ValueError:
    line = len(re.split("\r\n?|\n", part.string[: part.start()]))
    problem = "unclosed" if part[0] in ("(", "[", '"') else "unexpected"
    return ValueError(f"{problem} {brief(part[0])} on line {line}")


def _class(members: str) -> str:
    """It becomes a regex, in which `&&`, `--` and `~~` would be operators."""
    ranges = _MEMBER.findall(members.removeprefix("^"))
    spelled = ("-".join(_member(_decoded(end)) for end in ends if end) for ends in ranges)
    opening = "/[^" if members.startswith("^") else "/["
    return opening + "".join(spelled) + "]/"


def _member(character: str) -> str:
    return character if character.isalnum() or ord(character) > 0xFF else f"\\x{ord(character):02x}"


def _decoded(spelling: str) -> str:
    if len(spelling) == 1:
        return spelling
    if len(spelling) > 2 and (code := int(spelling[2:], 16)) <= sys.maxunicode and not 0xD800 <= code <= 0xDFFF:
        return chr(code)
    if spelling[1:] not in _ESCAPES:
        raise ValueError(f"{spelling} is not the escape of a character")
    return _ESCAPES[spelling[1:]]
