"""A compiled grammar, and one sequence's place in it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import guidance_tokenizer
from logitsmith.kernels import bitmask
from logitsmith.params.structured import StructuredOutputs
from logitsmith.processors.grammar.source import lark_source, reason
from logitsmith.processors.grammar.stack import with_stack_for

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_MAX_THREADS = 32


class Grammar:
    """Shared by all sequences that ask for one language. `endings` are the EOS and stop ids."""

    def __init__(self, language: StructuredOutputs, vocabulary: Vocabulary, endings: Iterable[int]) -> None:
        self.size = vocabulary.size
        self.endings = frozenset(token for token in endings if token < self.size)
        self.only_endings = bitmask.from_ids(list(self.endings), self.size)
        self.no_endings = ~self.only_endings & bitmask.pack(np.ones(self.size, np.bool_))
        self.start = with_stack_for(lark_source(language), partial(_compile, vocabulary))
        faults = [self.start.get_error()] if self.start.is_error() else self.start.get_grammar_warnings()
        if faults:
            raise ValueError(f"cannot be enforced: {reason(faults[0])}")
        self.first_mask = self.start.compute_bitmask()


def _compile(vocabulary: Vocabulary, lark: str) -> LLMatcher:
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(guidance_tokenizer(vocabulary), lark, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults show only now, and each copy inherits the lexer states built here
    return matcher


class Parser:
    """Follows tokens through a grammar.

    A token that does not fit is only counted, and `allowed` raises until it is taken back. So a rejected draft costs
    no replay of the history. Endings are counted too, and never reach the matcher, which could not roll them back.
    """

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.matcher = grammar.start.deep_copy()
        self._tokens: list[int] = []
        self._consumed = 0  # how many of the tokens the matcher holds
        self._valid = 0  # those, and the endings that rightly follow them
        self.next_mask: bitmask.Mask | None = None  # the matcher's mask, if `fill_together` has computed it

    def push(self, token: int) -> None:
        position, self.next_mask = len(self._tokens), None
        self._tokens.append(token)
        if token in self.grammar.endings:
            self._valid += position == self._valid and self.matcher.is_accepting()
        elif position == self._consumed and self.matcher.try_consume_tokens([token]):
            self._valid = self._consumed = position + 1

    def pop(self, count: int) -> None:
        length, self.next_mask = len(self._tokens) - count, None
        del self._tokens[length:]
        excess = max(self._consumed - length, 0)
        self._consumed, self._valid = self._consumed - excess, min(self._valid, length)
        if self.matcher.is_error() or (excess and not self.matcher.rollback(excess)):
            self.matcher = self.grammar.start.deep_copy()  # Lark's stop= and max_tokens= cannot roll back
            self.matcher.consume_tokens(self._tokens[: self._consumed])

    def allowed(self) -> bitmask.Mask:
        """The tokens that may come next."""
        grammar = self.grammar
        if self._valid < len(self._tokens):
            self._check_matcher()
            raise ValueError(f"the grammar does not allow token {self._tokens[self._valid]}")
        if self._consumed < self._valid:  # the caller goes on past the end, as with ignore_eos
            return grammar.only_endings
        raw = np.frombuffer(self.matcher.compute_bitmask(), np.int32) if self.next_mask is None else self.next_mask
        self._check_matcher()
        mask = raw[: len(grammar.no_endings)] & grammar.no_endings
        return mask | grammar.only_endings if bitmask.allows(raw, grammar.size) else mask

    def _check_matcher(self) -> None:
        if self.matcher.is_error():  # its mask would allow an ending
            raise ValueError(f"the grammar cannot go on: {reason(self.matcher.get_error())}")

    @property
    def needs_mask(self) -> bool:
        """Whether `allowed` would have to ask the matcher."""
        return self.next_mask is None and self._consumed == len(self._tokens)

    @staticmethod
    def fill_together(parsers: Sequence[Parser]) -> None:
        """Compute the next masks of one vocabulary's parsers in parallel, on as many threads as torch uses."""
        import torch
        from llguidance.numpy import fill_next_token_bitmask_par

        threads = min(torch.get_num_threads(), _MAX_THREADS)
        waiting = [parser for parser in parsers if parser.needs_mask]
        if threads < 2 or len(waiting) < 2:
            return
        masks = np.empty((len(waiting), len(waiting[0].grammar.first_mask) // 4), np.int32)
        rows = [(parser.matcher, row) for row, parser in enumerate(waiting)]
        fill_next_token_bitmask_par(_executor(threads, os.getpid()), rows, masks)
        for parser, mask in zip(waiting, masks, strict=True):
            parser.next_mask = mask


@cache
def _executor(threads: int, process_id: int) -> LLExecutor:
    """One for each process, since threads do not survive a fork."""
    import llguidance

    return llguidance.LLExecutor(threads)
