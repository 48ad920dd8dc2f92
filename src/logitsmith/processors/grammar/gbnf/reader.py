"""Reads GBNF's syntax."""

import re
import sys
from collections.abc import Container, Iterable, Mapping

from logitsmith.params.errors import brief
from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, Ranges, joined

Part = re.Match[str]

_PART = re.compile(
    r"(?:\s|#[^\r\n]*+)++|(?P<defined>[\w-]++)\s*+::=|(?P<name>[\w-]++)"
    r'|"(?P<literal>(?:\\.|[^"\\])*+)"|\[(?P<members>(?:\\.|[^\]\\])*+)\]|(?P<token>!?<[^<>\s]++>)'
    r"|(?P<repeat>[*+?]|\{\s*+[0-9]++\s*+(?:,\s*+[0-9]*+\s*+)?\})|(?P<mark>[()|.])|(?P<stray>.)",
    re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_MEMBER = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '"\\[]-'}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = (0xD800, 0xDFFF)


def read_rules(gbnf: str, special_ids: Container[int]) -> dict[str, Node]:
    """Each rule's node, which is a choice. Raises ValueError for what is not GBNF."""
    definitions = _definitions(gbnf)
    rules = {name: Node(Kind.CHOICE) for name in definitions}
    _rule("root", rules)
    built: dict[object, Node] = {}  # items that are spelled alike share a node, which keeps a long grammar quick
    for name, parts in definitions.items():
        built |= {part[0]: _token(part[0], special_ids) for part in parts if part["token"] and part[0] not in built}
        rules[name].children = _alternatives(parts, rules, built)
    return rules


def _definitions(gbnf: str) -> dict[str, list[Part]]:
    """Each rule runs to the start of the next."""
    definitions: dict[str, list[Part]] = {}
    parts: list[Part] | None = None
    for part in _PART.finditer(gbnf):
        if part["defined"]:
            parts = definitions[part["defined"]] = []
        elif part.lastgroup:
            if parts is None or part["stray"]:
                raise _unexpected(part)
            parts.append(part)
    return definitions


def _alternatives(parts: list[Part], rules: Mapping[str, Node], built: dict[object, Node]) -> list[Node]:
    outer: list[tuple[Part, list[Node], list[Node]]] = []  # each open bracket, and the two lists as they stood there
    alternatives: list[Node] = []
    items: list[Node] = []
    for part in parts:
        if (part["repeat"] and not items) or (part[0] == ")" and not outer):
            raise _unexpected(part)
        if part["repeat"]:
            if (key := (items[-1], part[0])) not in built:
                built[key] = _repeat(*key)
            items[-1] = built[key]
        elif part[0] == "(":
            outer.append((part, alternatives, items))
            alternatives, items = [], []
        elif part[0] == "|":
            alternatives.append(joined(Kind.SEQUENCE, items))
            items = []
        elif part[0] == ")":
            group = joined(Kind.CHOICE, [*alternatives, joined(Kind.SEQUENCE, items)])
            _, alternatives, items = outer.pop()
            items.append(group)
        else:
            if part[0] not in built:
                built[part[0]] = _item(part, rules)
            items.append(built[part[0]])
    if outer:
        raise _unexpected(outer[-1][0])
    return [*alternatives, joined(Kind.SEQUENCE, items)]


def _item(part: Part, rules: Mapping[str, Node]) -> Node:
    if part["name"]:
        return _rule(part["name"], rules)
    if part["literal"]:
        return Node(Kind.TEXT, text="".join(map(_character, re.findall(_CHARACTER, part["literal"], re.DOTALL))))
    if part[0] in ('""', "[]", "[^]"):  # llama.cpp reads a class with no members as the empty text
        return Node(Kind.SEQUENCE)
    return Node(Kind.CLASS, ranges=_all_but([]) if part[0] == "." else _class(part["members"]))


def _token(spelling: str, special_ids: Container[int]) -> Node:
    """Where an ordinary token is asked for, llguidance would no longer read it as text too, as llama.cpp does."""
    by_id = re.fullmatch(r"<\[([0-9]{1,9})\]>", spelling)
    if spelling.startswith(("!", "<[")) and not (by_id and int(by_id[1]) in special_ids):
        raise ValueError(f"a token must be a special one, named by its text or its id, got {brief(spelling)}")
    return Node(Kind.TOKEN, text=spelling)


def _rule(name: str, rules: Mapping[str, Node]) -> Node:
    if name not in rules:
        raise ValueError(f"there is no rule {brief(name)}")
    return rules[name]


def _repeat(item: Node, spelling: str) -> Node:
    if spelling in _COUNTS:
        least, most = _COUNTS[spelling]
    else:
        counts = spelling[1:-1].split(",")
        least, most = int(counts[0]), int(counts[-1]) if counts[-1].strip() else None
    if most is not None and most < least:
        raise ValueError(f"the repeat {brief(spelling)} must not have a maximum below its minimum")
    return Node(Kind.REPEAT, [item], least=least, most=most)


def _unexpected(part: Part) -> ValueError:
    line = len(re.split("\r\n?|\n", part.string[: part.start()]))
    problem = "unclosed" if part[0] in ("(", "[", '"') else "unexpected"
    return ValueError(f"{problem} {brief(part[0])} on line {line}")


def _class(members: str) -> Ranges:
    """The end of a range need not be a character, and a range that runs backwards holds none."""
    ranges = []
    for first, last in _MEMBER.findall(members.removeprefix("^")):
        ranges.append((_code(first), _code(last)) if last else (ord(_character(first)),) * 2)
    others = _all_but(ranges)
    return others if members.startswith("^") else _all_but(others)


def _all_but(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The characters that are in none of the ranges."""
    gaps, start = [], 0
    for first, last in sorted([*ranges, _SURROGATES, (sys.maxunicode + 1, 2**32)]):
        if first <= last:
            if start < first:
                gaps.append((start, first - 1))
            start = max(start, last + 1)
    return tuple(gaps)


def _character(spelling: str) -> str:
    code = _code(spelling)
    if code > sys.maxunicode or _SURROGATES[0] <= code <= _SURROGATES[1]:
        raise _bad_escape(spelling)
    return chr(code)


def _code(spelling: str) -> int:
    if len(spelling) == 1:
        return ord(spelling)
    if len(spelling) > 2:
        return int(spelling[2:], 16)
    if spelling[1] not in _ESCAPES:
        raise _bad_escape(spelling)
    return ord(_ESCAPES[spelling[1]])


def _bad_escape(spelling: str) -> ValueError:
    return ValueError(f"{spelling} is not the escape of a character")
