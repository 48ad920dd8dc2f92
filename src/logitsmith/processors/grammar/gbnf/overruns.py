"""Finds the lexemes with which a greedy lexer could run past the end of a lexeme, and so lose a text.

It goes through every state that the lexer could be in. Three things are simplified, and each can only add states: a rule
may return to any of its uses, a counted repeat may go on for ever, and a character is known only by its first byte in
UTF-8, which is also all that the lexer has seen when it decides to go on.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

from logitsmith.processors.grammar.gbnf.merging import Merging
from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, reachable

Bytes = int  # a set of byte values, as bits

_MOST_STEPS = 1_000_000  # about a second
_UTF_8_LENGTHS = ((0, 0x7F), (0x80, 0x7FF), (0x800, 0xFFFF), (0x10000, 0x10FFFF))


class TooComplex(Exception):
    """The search took too many steps."""


@dataclass(eq=False, slots=True)
class _Place:
    """A point inside a lexeme: `done` items into `node`, after which comes `rest`, or else the lexeme's end."""

    node: Node
    done: int
    rest: "_Place | None"


class _Moves(NamedTuple):
    """What can happen at a place."""

    may_end: bool
    targets: dict[Bytes, list[_Place | None]]  # where a character leads, by its first byte
    first: Bytes  # all of those bytes


_State = frozenset[tuple[Node, _Place | None]]  # each lexeme that is still being matched, and its place
_Point = tuple[Node, bool]  # the start of a node outside the lexemes, or with True, its end


class OverrunFinder:
    """What it learns about the insides of lexemes is kept between searches, and so is its count of steps."""

    def __init__(self) -> None:
        self._steps = 0
        self._places: dict[tuple[Node, int, _Place | None], _Place] = {}
        self._moves: dict[_Place | None, _Moves] = {}

    def find(self, root: Node) -> set[Node]:
        links, merging = _links(root), Merging(root, self._spend)
        self._spend(len(links))

        @cache
        def after(lexeme: Node) -> tuple[_State, Bytes]:
            """The lexemes that can follow it, and the bytes at which it must end so that they can."""
            state = self._lexemes_from((lexeme, True), links)
            merges = any(other is lexeme for other, _ in state) and merging.merges(lexeme)
            firsts = (self._moves_at(place).first for other, place in state if not (merges and other is lexeme))
            return state, reduce(or_, firsts, 0)

        @cache
        def next_states(ended: frozenset[Node]) -> set[_State]:
            return self._successors(frozenset().union(*(after(lexeme)[0] for lexeme in ended)))

        openings = [(root, False), *(point for point in links if point[0].kind is Kind.TOKEN and point[1])]
        seen = set[_State]().union(*(self._successors(self._lexemes_from(point, links)) for point in openings))
        states, overrunning = list(seen), set()
        for state in states:
            ended = frozenset(lexeme for lexeme, place in state if self._moves_at(place).may_end)
            following = reduce(or_, (after(lexeme)[1] for lexeme in ended), 0)
            overrunning |= {lexeme for lexeme, place in state if self._moves_at(place).first & following}
            found = self._successors(state) | next_states(ended)
            self._spend(len(found))
            states += found - seen
            seen |= found
        return overrunning

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooComplex

    def _lexemes_from(self, first: _Point, links: dict[_Point, list[_Point]]) -> _State:
        """The lexemes that can come next, each at its start."""
        found, points, seen = set(), [first], {first}
        for node, at_end in points:
            onward = links.get((node, at_end), [])
            if node.kind is Kind.LEXEME and not at_end:
                start = self._place(node.children[0], 0, None)
                found.add((node, start))
                onward = [(node, True)] if self._moves_at(start).may_end else []
            self._spend(1 + len(onward))
            points += [point for point in onward if point not in seen]
            seen.update(onward)
        return frozenset(found)

    def _successors(self, state: _State) -> set[_State]:
        """The states after one more character."""
        targets: dict[Bytes, list[tuple[Node, _Place | None]]] = defaultdict(list)
        for lexeme, place in state:
            for first, places in self._moves_at(place).targets.items():
                targets[first] += [(lexeme, target) for target in places]
        successors = set()
        for part in _partition(targets):
            items = [item for first in targets if first & part for item in targets[first]]
            self._spend(len(items) + len(targets) // 8)
            successors.add(frozenset(items))
        self._spend(len(state))
        return successors

    def _moves_at(self, start: _Place | None) -> _Moves:
        if start not in self._moves:
            targets: dict[Bytes, list[_Place | None]] = defaultdict(list)
            places, seen = [start], {start}
            for place in filter(None, places):
                if first := _next_bytes(place):
                    targets[first].append(self._after_character(place))
                else:
                    onward = self._without_character(place)
                    places += [other for other in onward if other not in seen]
                    seen.update(onward)
            self._spend(2 * len(places))
            self._moves[start] = _Moves(None in seen, targets, reduce(or_, targets, 0))
        return self._moves[start]

    def _after_character(self, place: _Place) -> _Place | None:
        if place.done + 1 < len(place.node.text):
            return self._place(place.node, place.done + 1, place.rest)
        return place.rest

    def _without_character(self, place: _Place) -> list[_Place | None]:
        """Where a place in a sequence, a choice or a repeat leads."""
        node, done, rest = place.node, place.done, place.rest
        if node.kind is Kind.CHOICE:
            return [self._place(child, 0, rest) for child in node.children]
        if node.kind is Kind.SEQUENCE:
            if done == len(node.children):
                return [rest]
            return [self._place(node.children[done], 0, self._place(node, done + 1, rest))]
        again = self._place(node.children[0], 0, rest if node.most == 1 else self._place(node, 1, rest))
        return [again, rest] if done or not node.least else [again]

    def _place(self, node: Node, done: int, rest: _Place | None) -> _Place:
        """One object for each place, so that places are quick to compare however deep they are."""
        if (node, done, rest) not in self._places:
            self._places[node, done, rest] = _Place(node, done, rest)
        return self._places[node, done, rest]


def _links(root: Node) -> dict[_Point, list[_Point]]:
    """Where the parser can go from each point without a lexeme. A special token ends any lexeme, so it is no link."""
    links: dict[_Point, list[_Point]] = defaultdict(list)
    for node in reachable(root, stop=Kind.LEXEME):
        start, end = (node, False), (node, True)
        if node.kind is Kind.SEQUENCE:
            points = [start, *((child, at_end) for child in node.children for at_end in (False, True)), end]
            for source, target in list(pairwise(points))[::2]:
                links[source].append(target)
        elif node.kind in (Kind.CHOICE, Kind.REPEAT):
            for child in node.children:
                links[start].append((child, False))
                links[child, True].append(end)
        if node.kind is Kind.REPEAT and not node.least:
            links[start].append(end)
        if node.kind is Kind.REPEAT and node.most != 1:
            links[node.children[0], True].append((node.children[0], False))
    return links


def _next_bytes(place: _Place) -> Bytes:
    """The first bytes of the character that is due at a place; none if the place is not in a text or a class."""
    if place.node.kind is Kind.TEXT:
        return 1 << _first_byte(ord(place.node.text[place.done]))
    found = 0
    for first, last in place.node.ranges:
        for low, high in _UTF_8_LENGTHS:
            if first <= high and low <= last:
                found |= (2 << _first_byte(min(last, high))) - (1 << _first_byte(max(first, low)))
    return found


def _first_byte(code: int) -> int:
    return chr(code).encode()[0]


def _partition(sets: Iterable[Bytes]) -> list[Bytes]:
    """The bytes of the sets, in the largest parts that no set divides."""
    parts: list[Bytes] = []
    covered = 0
    for members in sets:
        if members & covered:
            parts = [piece for part in parts for piece in (part & members, part & ~members) if piece]
        if members & ~covered:
            parts.append(members & ~covered)
        covered |= members
    return parts
