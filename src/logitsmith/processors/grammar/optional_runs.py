"""Refuses a long run of optional items, such as `.*.*.*`, in a regex or a terminal.

llguidance takes time and memory in the square of such a run, in one piece of work that its own limits do not cut short,
and perhaps only when the output gets there. This reads just enough syntax to measure runs, and leaves errors to it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from logitsmith.params import limits
from logitsmith.processors.grammar.order import without_recursion

_REGEX_PART = re.compile(
    r"(?P<nothing>\(\?[a-zA-Z-]*+\))|(?P<open>\((?:\?P?<[^>(]*+>|\?[a-zA-Z-]*+:)?)|(?P<mark>[|)])"
    r"|(?P<optional>(?:[?*]|\{\s*+0*+\s*+[,}][\s0-9]*+\}?)\??)|(?P<repeat>(?:\+|\{[\s0-9,]*+\})\??)"
    r"|\[\^?\]?(?:\\.|\[(?:\\.|[^\[\]\\])*+\]|[^\]\\])*+\]?"
    r"|\\(?:[pPxuU]\{[^}\\]*+\}|[pP].|x..|u....|U........|.)|.",
    re.DOTALL,
)
_LARK_PART = re.compile(
    r'(?P<nothing>(?://|#)[^\n]*+|[ \t\r]++|\n(?=[ \t\r]*+(?:[\n|#]|//))|"")|(?P<end>\n)'
    r"|(?P<optional>[?*]|\{\s*+0*+\s*+[,}][\s0-9]*+\}?|~ *+0++(?![0-9])[ .0-9]*+)"
    r"|(?P<repeat>\+|\{[\s0-9,]*+\}|~ *+[0-9][ .0-9]*+)|(?P<mark>[()\[\]|~])"
    r'|/(?P<regex>(?:\\.|[^/\\])*+)/?(?P<flags>[a-z]*+)|"(?:\\.|[^"\\\n])*+"?(?:i\b)?(?:\s*+\.\.\s*+"(?:\\.|[^"\\\n])*+")?'
    r"|(?P<defined>[\w-]++)[ \t]*+:|(?P<name>[\w-]++)|.",
    re.DOTALL,
)


class _Runs(NamedTuple):
    """An expression: whether it may match nothing, and how many optional items it starts and ends with."""

    optional: bool
    head: int
    tail: int

    def then(self, other: "_Runs") -> "_Runs":
        if self.tail + other.head > limits.MAX_OPTIONAL_RUN:
            raise ValueError(f"must have at most {limits.MAX_OPTIONAL_RUN:,} optional items in a row")
        head = self.head + other.head if self.optional else self.head
        tail = other.tail + self.tail if other.optional else other.tail
        return _Runs(self.optional and other.optional, head, tail)

    def otherwise(self, other: "_Runs") -> "_Runs":
        head, tail = max(self.head, other.head), max(self.tail, other.tail)
        run = max(head, tail, 1)
        return _Runs(True, run, run) if self.optional or other.optional else _Runs(False, head, tail)


_REQUIRED, _EMPTY = _Runs(False, 0, 0), _Runs(True, 0, 0)
_Part = _Runs | str  # an item, one of `(`, `|`, `)`, `?` and `~`, or the name of a Lark definition
_MARKS = {"[": ("(", "|"), "]": (")",)}  # Lark's optional group


def check_regex(pattern: str) -> None:
    _measure(_regex_parts(pattern), {})


def check_lark(lark: str) -> None:
    """A terminal that names others is as long as they are together, so those are measured first."""
    definitions = _definitions(lark)
    uses = {name: filter(str.isupper, definitions.keys() & parts) for name, parts in definitions.items()}
    terminals: dict[str, _Runs] = {}
    for name in without_recursion(uses):  # llguidance refuses a terminal that leads to a cycle
        terminals[name] = _measure(definitions[name], terminals if name.isupper() else {})


def _regex_parts(pattern: str) -> Iterator[_Part]:
    if re.search(r"\(\?[a-wyzA-Z]*+x", pattern):  # verbose: spaces and comments are nothing
        pattern = re.sub(r"(\\.)|\s|#.*", r"\1", pattern)
    for part in _REGEX_PART.finditer(pattern):
        if part.lastgroup not in ("nothing", "repeat"):
            yield {"open": "(", "optional": "?", "mark": part[0]}.get(part.lastgroup or "", _REQUIRED)


def _definitions(lark: str) -> dict[str, list[_Part]]:
    """Each name's expression. Directives, and rules with attributes, go under the name ''."""
    definitions: dict[str, list[_Part]] = defaultdict(list)
    parts, depth = definitions[""], 0
    for part in _LARK_PART.finditer(lark):
        match part.lastgroup:
            case "defined":
                parts, depth = definitions[part["defined"]], 0
                if parts:  # a name that is defined twice counts as either definition
                    parts.append("|")
            case "end" if depth <= 0:
                parts = definitions[""]
                parts += [_REQUIRED]
            case "mark":
                parts += _MARKS.get(part[0], part[0])
                depth += (part[0] in "([") - (part[0] in ")]")
            case "flags":
                parts.append(_measure(_regex_parts(f"(?{part['flags']}){part['regex']}"), {}))
            case "optional" | "name" | None:
                parts.append("?" if part["optional"] else part["name"] or _REQUIRED)
    return definitions


def _measure(parts: Iterable[_Part], terminals: dict[str, _Runs]) -> _Runs:
    outer: list[tuple[_Runs, _Runs, bool]] = []  # how things stood when each open group began
    branches, before, item, negated = _REQUIRED, _EMPTY, _EMPTY, False
    for part in parts:
        if part == "?":
            item = item.otherwise(_EMPTY)
            continue
        before, item = before.then(item), _EMPTY
        if part == "~":
            negated = True
        elif part == "(":
            outer.append((branches, before, negated))
            branches, before, negated = _REQUIRED, _EMPTY, False
        elif part == "|":
            branches, before = branches.otherwise(before), _EMPTY
        else:
            if part == ")" and outer:
                item, (branches, before, negated) = branches.otherwise(before), outer.pop()
            else:
                item = terminals.get(part, _REQUIRED) if isinstance(part, str) else part
            item, negated = item.otherwise(_EMPTY) if negated else item, False  # "anything but" may be nothing
    return branches.otherwise(before.then(item))
