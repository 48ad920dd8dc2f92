"""Finds the lexemes with which a greedy lexer could run past the end of a lexeme, and so lose a text."""

from functools import cache, reduce
from operator import or_

from logitsmith.processors.grammar.gbnf.lexer_model import LexerModel
from logitsmith.processors.grammar.gbnf.merging import Merging
from logitsmith.processors.grammar.gbnf.nodes import Node, TooComplex
from logitsmith.processors.grammar.gbnf.parser_model import ParserModel, Row, Thread

_MOST_STEPS = 1_000_000  # two or three seconds, which is well within the deadline for compiling


class OverrunFinder:
    """Goes through every row of lexemes that the parser can expect, and every way in which the lexer can end one.

    Steps are counted over all of one finder's searches.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._lexer = LexerModel(self._spend)

    def find(self, root: Node, with_stacks: bool) -> set[Node]:
        """Without stacks, a rule is taken to return to all of its uses at once.

        That finds overruns that cannot happen, but it copes with an ambiguous grammar, whose stacks are too many.
        """
        parser = ParserModel(root, self._lexer.is_nullable, self._spend)
        merges = cache(Merging(root, self._spend).merges)
        rows: list[Row] = []
        seen: set[Row] = set()

        @cache
        def followers(threads: frozenset[Thread]) -> set[Node]:
            """The lexemes that can come next. Their rows are queued."""
            found = set(parser.rows_from(threads))
            rows.extend(found - seen)
            seen.update(found)
            return {thread.node for row in found for thread in row}

        @cache
        def stopping_bytes(threads: frozenset[Thread]) -> int:
            """The bytes at which the threads' lexemes must end, so that the next can start."""
            following, ended = followers(threads), {thread.node for thread in threads}
            if len(ended) == 1 and ended <= following and merges(*ended):
                following = following - ended
            return reduce(or_, map(self._lexer.first_bytes, following), 0)

        for threads in parser.openings(() if with_stacks else None):
            followers(threads)
        overrunning = set()
        for row in rows:
            by_lexeme: dict[Node, list[Thread]] = {thread.node: [] for thread in row}
            for thread in row:
                by_lexeme[thread.node].append(thread)
            for ending in self._lexer.endings(frozenset(by_lexeme)):
                threads_ended = [thread for lexeme in ending.ended for thread in by_lexeme[lexeme]]
                self._spend(len(threads_ended) + len(ending.going_on))
                stopping = stopping_bytes(parser.past(threads_ended))
                overrunning |= {lexeme for lexeme, next_bytes in ending.going_on if next_bytes & stopping}
        return overrunning

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooComplex
