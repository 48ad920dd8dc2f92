"""A greedy search for the end of a grammar, which steps out of the loops that it falls into.

Its effort is counted in looks at a matcher's options, and not in time, so that every machine finds the same way. Its
deadline is only for a request that would hold up others.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from llguidance import LLMatcher

from logitsmith.processors.grammar.child.ways.moves import MANY, Move, Moves, Options, after, allows

_REPEATED_TOKENS = (16, 128, 1024)  # a cycle that still changes nothing after the last of these is a loop
_LOOP_EFFORT = 16  # finding one takes about as long as this many looks
_CLOSER_PENALTY, _PENALTY = 1, 3  # a loop is seldom the fault of the bracket or quote that closes one of its parts


class Turn(NamedTuple):
    options: Options
    move: Move


class Route(NamedTuple):
    turns: list[Turn]
    tail: list[int]  # the end of an earlier way, which the turns have led back to


def tokens_of(turns: Sequence[Turn]) -> list[int]:
    return [token for turn in turns for token in turn.move]


class Search:
    def __init__(self, moves: Moves, eos_token: int, effort: int, deadline: float) -> None:
        """`deadline` is in the thread's CPU time."""
        self._moves, self._eos_token, self.effort, self._deadline = moves, eos_token, effort, deadline
        self._penalties = Counter[Turn]()
        # Cycles that are no loops, such as the items up to `minItems`, and how many more times each is taken on trust.
        self._counted = Counter[tuple[Turn, ...]]()
        self._idle_examples = set[Move]()  # that have left the options as they were, since those last changed

    def route(self, start: LLMatcher, tails: Sequence[list[int]] = (), most_turns: int | None = None) -> Route | None:
        """It ends with the first of `tails` that finishes the grammar, as soon as one does."""
        matcher, turns, last_seen = start.deep_copy(), list[Turn](), dict[Options, int]()
        endings = [[*tail, self._eos_token] for tail in tails]
        while not matcher.is_accepting():
            if ending := next((each for each in endings if matcher.validate_tokens(each) == len(each)), None):
                return Route(turns, ending[:-1])
            if self._is_spent() or len(turns) == most_turns:
                return None
            options = self._look(matcher)
            if move := self._next_move(matcher, options, tuple(turns[last_seen.get(options, len(turns)) :])):
                last_seen[options] = len(turns)
                turns.append(Turn(options, move))
                matcher.try_consume_tokens(list(move))
                continue
            back = last_seen[options] if options else _last_fork(turns)
            if back is None or (earlier := after(start, tokens_of(turns[:back]))) is None:
                return None
            self._penalise(turns[back:])
            matcher, turns = earlier, turns[:back]
            last_seen = {turn.options: at for at, turn in enumerate(turns)}
        return Route(turns, [])

    def detours(self, start: LLMatcher, turns: list[Turn]) -> Iterator[list[Turn]]:
        """Routes that leave this one at a single turn: every turn's second option, then every third, and so on."""
        first_seen = {turn.options: at for at, turn in reversed(list(enumerate(turns)))}
        forks = {at: self._other_moves(turns[at]) for at in sorted(first_seen.values())}
        for rank in count():
            if not (forks := {at: moves for at, moves in forks.items() if rank < len(moves)}):
                return
            for at, moves in forks.items():
                if self._is_spent():
                    return
                head = [*turns[:at], Turn(turns[at].options, moves[rank])]
                self.effort -= 1
                if (matcher := after(start, tokens_of(head))) and (rest := self.route(matcher, (), len(turns) - at)):
                    yield head + rest.turns

    def _is_spent(self) -> bool:
        return self.effort <= 0 or time.thread_time() > self._deadline

    def _other_moves(self, turn: Turn) -> list[Move]:
        if len(turn.options) == 1:
            return []
        others = [move for move in turn.options if move != turn.move]
        if turn.move in self._moves.closers:
            return others[:2]
        others = [*others[:1], *others[1:][-1:], *others[1:-1]]  # the last is the least like the move that was made
        return [*self._moves.examples, *others] if len(others) >= MANY else [*others, *self._moves.examples]

    def _look(self, matcher: LLMatcher) -> Options:
        self.effort -= 1
        return self._moves.options(matcher)

    def _next_move(self, matcher: LLMatcher, options: Options, cycle: tuple[Turn, ...]) -> Move | None:
        """None at a dead end or in a loop. `cycle` is the turns since the options were last the same, if they were."""
        if len(cycle) != 1:
            self._idle_examples.clear()  # the free text of two patterns looks the same, and waits for other words
        elif self._nears_a_maximum(matcher, cycle) and (example := self._example(matcher, options)):
            return example
        if options and not (cycle and self._is_loop(matcher, cycle)):
            return self._choose(matcher, options)
        # If no example would do in place of the loop, one may follow its first turn, as in `[a-z]+é`.
        is_second_loop = len(cycle) == 1 and self._penalties[Turn(options, options[0])]
        return self._example(matcher, options) if is_second_loop else None

    def _choose(self, matcher: LLMatcher, options: Options) -> Move:
        if not self._penalties or not self._penalties[Turn(options, options[0])]:
            return options[0]
        best = min(options, key=lambda move: self._penalties[Turn(options, move)] // _PENALTY)
        return best if best in self._moves.closers else self._example(matcher, options) or best

    def _example(self, matcher: LLMatcher, options: Options) -> Move | None:
        """One that leads on to other options. No single character shows that free text waits for a certain word."""
        for move in self._moves.examples:
            if move in self._idle_examples or self._penalties[Turn(options, move)] or not allows(matcher, move):
                continue
            if self._leads_on(matcher, options, move):
                return move
            self._idle_examples.add(move)
        return None

    def _leads_on(self, matcher: LLMatcher, options: Options, example: Move) -> bool:
        """Not by its length alone, or one pattern's example would fill another string up to its `minLength`."""
        if (later := after(matcher, list(example))) is None or later.is_accepting():
            return later is not None
        if (later_options := self._look(later)) == options:
            return False
        filled = after(matcher, list(options[0]) * self._moves.characters_in(example))
        return filled is None or self._look(filled) != later_options

    def _nears_a_maximum(self, matcher: LLMatcher, cycle: tuple[Turn, ...]) -> bool:
        """Free text under a `maxLength` is no loop, but only an example ends it before it is full."""
        options, move = cycle[0]
        if len(options) < MANY or self._counted[cycle] or not self._moves.examples:
            return False
        return not allows(matcher, move * _REPEATED_TOKENS[-1])

    def _penalise(self, turns: list[Turn]) -> None:
        for turn in turns:
            closes_a_part = len(turns) > 1 and turn.move in self._moves.closers
            self._penalties[turn] += _CLOSER_PENALTY if closes_a_part else _PENALTY

    def _is_loop(self, matcher: LLMatcher, cycle: tuple[Turn, ...]) -> bool:
        """Equal options may hide a count, so the cycle is repeated to see whether they ever change."""
        if self._counted[cycle]:
            self._counted[cycle] -= 1
            return False
        tokens = tokens_of(cycle)
        for length in _REPEATED_TOKENS:
            later = after(matcher, tokens * (length // len(tokens) + 1))
            if later is None or not self._repeats(later, cycle):
                self._counted[cycle] = length // len(tokens)
                return False
        self.effort -= _LOOP_EFFORT
        return True

    def _repeats(self, matcher: LLMatcher, cycle: tuple[Turn, ...]) -> bool:
        for options, move in cycle:
            if matcher.is_accepting() or self._look(matcher) != options:
                return False
            matcher.try_consume_tokens(list(move))
        return True


def _last_fork(turns: list[Turn]) -> int | None:
    return next((at for at in reversed(range(len(turns))) if len(turns[at].options) > 1), None)
