"""Refuses a long run of optional items, such as `.*.*.*`, in a schema's `pattern`.

llguidance takes time and memory in the square of such a run, in one piece of work that its own limits do not cut short,
and perhaps only when the output gets there. This reads just enough syntax to measure runs, and leaves errors to it.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from logitsmith.params import limits

_REGEX_PART = re.compile(
    r"(?P<nothing>\(\?[a-zA-Z-]*+\))|(?P<open>\((?:\?P?<[^>(]*+>|\?[a-zA-Z-]*+:)?)|(?P<mark>[|)])"
    r"|(?P<optional>(?:[?*]|\{\s*+0*+\s*+[,}][\s0-9]*+\}?)\??)|(?P<repeat>(?:\+|\{[\s0-9,]*+\})\??)"
    r"|\[\^?\]?(?:\\.|\[(?:\\.|[^\[\]\\])*+\]|[^\]\\])*+\]?"
    r"|\\(?:[pPxuU]\{[^}\\]*+\}|[pP].|x..|u....|U........|.)|.",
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
_Part = _Runs | str  # an item, or one of `(`, `|`, `)` and `?`


def check_regex(pattern: str) -> None:
    _measure(_regex_parts(pattern))


def _regex_parts(pattern: str) -> Iterator[_Part]:
    if re.search(r"\(\?[a-wyzA-Z]*+x", pattern):  # verbose: spaces and comments are nothing
        pattern = re.sub(r"(\\.)|\s|#.*", r"\1", pattern)
    for part in _REGEX_PART.finditer(pattern):
        if part.lastgroup not in ("nothing", "repeat"):
            yield {"open": "(", "optional": "?", "mark": part[0]}.get(part.lastgroup or "", _REQUIRED)


def _measure(parts: Iterable[_Part]) -> _Runs:
    outer: list[tuple[_Runs, _Runs]] = []  # how things stood when each open group began
    branches, before, item = _REQUIRED, _EMPTY, _EMPTY
    for part in parts:
        if part == "?":
            item = item.otherwise(_EMPTY)
            continue
        before, item = before.then(item), _EMPTY
        if part == "(":
            outer.append((branches, before))
            branches, before = _REQUIRED, _EMPTY
        elif part == "|":
            branches, before = branches.otherwise(before), _EMPTY
        elif part == ")" and outer:
            item, (branches, before) = branches.otherwise(before), outer.pop()
        else:
            item = _REQUIRED
    return branches.otherwise(before.then(item))
