"""Rids a term of intersection and negation, by way of a deterministic automaton."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from logitsmith.processors.grammar.schema.regex import terms
from logitsmith.processors.grammar.schema.regex.terms import EMPTY, NO_TEXT, Kind, Term, Unsupported

_MOST_STATES = 1000
_LARGEST_RESULT = 20_000  # in terms
_MOST_WORK = 1_000_000  # terms differentiated for one schema, which takes about 2 s
_START, _END = -1, -2  # two more states, around the automaton's own

Edges = dict[int, dict[int, Term]]  # by source and target


class Automata:
    def __init__(self) -> None:
        self._results: dict[Term, Term | str] = {}  # or why there is none
        self._work = 0

    def plain(self, term: Term) -> Term:
        """The same texts, from classes, sequences, alternatives and repeats alone. Raises Unsupported."""
        if term.is_plain:
            return term
        if term.kind in (Kind.BOTH, Kind.NOT):
            return self._converted(term)
        parts = [self.plain(part) for part in term.parts]
        if term.kind is Kind.REPEAT:
            return terms.repeated(parts[0], term.least, term.most)
        return terms.sequence(*parts) if term.kind is Kind.SEQUENCE else terms.either(*parts)

    def may_match(self, term: Term) -> bool:
        """False only if no text does."""
        try:
            return self.plain(term) != NO_TEXT
        except Unsupported:
            return True

    def _converted(self, term: Term) -> Term:
        if term not in self._results:
            try:
                letters = _letters(term)
                self._results[term] = _eliminated(_edges(letters, *self._explored(term, letters)))
            except Unsupported as error:
                self._results[term] = str(error)
        if isinstance(result := self._results[term], str):
            raise Unsupported(result)
        return result

    def _explored(self, term: Term, letters: list[Term]) -> tuple[list[Term], list[list[int]]]:
        """The states, and for each the state that each letter leads to. A state that is plain is not followed."""
        states, numbers, moves = [term], {term: 0}, []
        for state in states:
            followed = [] if state.is_plain else letters
            self._work += state.size * len(followed) + len(states) // 4  # the second is for eliminating it
            if len(states) > _MOST_STATES or self._work > _MOST_WORK:
                raise Unsupported("it is too complex")
            targets = [terms.derivative(state, letter.ranges[0][0]) for letter in followed]
            for target in targets:
                if target not in numbers:
                    numbers[target] = len(states)
                    states.append(target)
            moves.append([numbers[target] for target in targets])
        return states, moves


def _letters(term: Term) -> list[Term]:
    """Classes whose characters the term cannot tell apart."""
    classes = list({each.ranges for each in _within(term) if each.ranges})
    cuts = {cut for ranges in classes for first, last in ranges for cut in (first, last + 1)}
    letters = defaultdict(list)
    for start, end in pairwise(sorted(cuts | {0, terms.LAST_CODE_POINT + 1})):
        membership = tuple(any(first <= start <= last for first, last in ranges) for ranges in classes)
        letters[membership].append((start, end - 1))
    return [terms.one_of(ranges) for ranges in letters.values()]


def _within(term: Term) -> Iterator[Term]:
    yield term
    for part in term.parts:
        yield from _within(part)


def _edges(letters: list[Term], states: list[Term], moves: list[list[int]]) -> Edges:
    endings = [state if state.is_plain else EMPTY if state.takes_empty else NO_TEXT for state in states]
    groups = _equivalent(endings, moves)
    edges: Edges = {_START: {groups[0]: EMPTY}}
    for ending, group, targets in zip(endings, groups, moves, strict=True):
        edges[group] = exits = {} if ending == NO_TEXT else {_END: ending}
        for letter, target in zip(letters, targets, strict=False):
            exits[groups[target]] = terms.one_of(exits.get(groups[target], NO_TEXT).ranges + letter.ranges)
    return edges


def _equivalent(endings: list[Term], moves: list[list[int]]) -> list[int]:
    """A number for each state, shared by states that take the same texts. This is Moore's algorithm."""
    signs: list[object] = list(endings)
    count = 0
    while True:
        numbers: dict[object, int] = {}
        groups = [numbers.setdefault(sign, len(numbers)) for sign in signs]
        if len(numbers) == count:
            return groups
        count = len(numbers)
        signs = [(group, *(groups[target] for target in targets)) for group, targets in zip(groups, moves, strict=True)]


def _eliminated(edges: Edges) -> Term:
    while len(edges) > 1:
        entries: dict[int, list[int]] = defaultdict(list)
        for source, targets in edges.items():
            for target in targets.keys() - {source}:
                entries[target].append(source)
        # The state with the fewest paths through it goes first, which keeps the result short.
        _, _, state = min((len(entries[s]) * len(edges[s].keys() - {s}), -s, s) for s in edges if s != _START)
        _bypass(edges, state, entries[state])
    return edges[_START].get(_END, NO_TEXT)


def _bypass(edges: Edges, state: int, sources: list[int]) -> None:
    exits = edges.pop(state)
    loop = terms.repeated(exits.pop(state, NO_TEXT))
    for source in sources:
        entry = edges[source].pop(state)
        for target, onward in exits.items():
            joined = terms.either(edges[source].get(target, NO_TEXT), terms.sequence(entry, loop, onward))
            if joined.size > _LARGEST_RESULT:
                raise Unsupported("it is too complex")
            edges[source][target] = joined
