"""The ways in which the lexer can end a lexeme. The answers hold all that can happen, and maybe more.

A counted repeat is taken to go on for ever. A character is known only by its first byte in UTF-8, which is also all
that the lexer has seen when it decides to go on.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from logitsmith.processors.grammar.gbnf.nodes import Kind, Node, Spend

Bytes = int  # a set of byte values, as bits

_UTF_8_LENGTHS = ((0, 0x7F), (0x80, 0x7FF), (0x800, 0xFFFF), (0x10000, 0x10FFFF))


class Ending(NamedTuple):
    """A point in a text at which some lexemes are complete."""

    ended: frozenset[Node]
    going_on: frozenset[tuple[Node, Bytes]]  # the lexemes that could take another character, and its first bytes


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


class LexerModel:
    """Its lexemes are nodes of the kind LEXEME. What it learns of one is kept."""

    def __init__(self, spend: Spend) -> None:
        self._spend = spend
        self._places: dict[tuple[Node, int, _Place | None], _Place] = {}
        self._moves: dict[_Place | None, _Moves] = {}
        self._endings: dict[frozenset[Node], set[Ending]] = {}

    def is_nullable(self, lexeme: Node) -> bool:
        return self._moves_at(self._start(lexeme)).may_end

    def first_bytes(self, lexeme: Node) -> Bytes:
        return self._moves_at(self._start(lexeme)).first

    def endings(self, lexemes: frozenset[Node]) -> set[Ending]:
        """What can happen when the lexemes are matched side by side, from the first character on."""
        if lexemes not in self._endings:
            seen = self._successors(frozenset((lexeme, self._start(lexeme)) for lexeme in lexemes))
            states, endings = list(seen), set()
            for state in states:
                alive = frozenset(lexeme for lexeme, _ in state)
                if len(alive) == 1 < len(lexemes):  # other rows have this lexeme too, and need not go through it again
                    endings |= self.endings(alive)
                    continue
                moves = [(lexeme, self._moves_at(place)) for lexeme, place in state]
                if ended := frozenset(lexeme for lexeme, move in moves if move.may_end):
                    endings.add(Ending(ended, frozenset((lexeme, move.first) for lexeme, move in moves if move.first)))
                found = self._successors(state) - seen
                states += found
                seen |= found
            self._endings[lexemes] = endings
        return self._endings[lexemes]

    def _start(self, lexeme: Node) -> _Place:
        return self._place(lexeme.children[0], 0, None)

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
