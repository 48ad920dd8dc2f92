"""One sequence's guesses at its next tokens, each with the chance that it is accepted."""

import bisect
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from logitsmith.engine.speculation.lookup import Lookup

MAX_DRAFTS = 24
# A guess is of one kind: it follows a match of at least one of these lengths, or else a grammar forces it.
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10)
_FORCED = len(_MATCH_LENGTHS)
_FIRST_HIT_RATES = (0.15, 0.3, 0.45, 0.55, 0.7, 0.85, 0.9)  # of each kind, before the sequence has shown its own
_LEARNING_RATE = 0.08


class Guess(NamedTuple):
    token_ids: list[int]
    chances: list[float]  # for each token, that it and all before it are right


class Drafter:
    """It learns from every guess, offered to the model or not. So measuring the acceptance costs no pass."""

    def __init__(self, prompt_ids: Iterable[int], prediction: Iterable[int]) -> None:
        self._lookup = Lookup(prompt_ids, prediction)
        self._hit_rates = list(_FIRST_HIT_RATES)
        self._last: list[tuple[int, int]] = []  # the last guess's tokens, each with its kind

    def guess(self, token_ids: list[int], forced: list[int]) -> Guess:
        """`token_ids` are all of the sequence's, and `forced` is what its grammar says must follow."""
        new = token_ids[self._lookup.length :]
        self._learn(new)
        self._lookup.extend(new)
        guessed, matched = self._lookup.guess(MAX_DRAFTS)
        if guessed[: len(forced)] != forced:
            guessed = forced
        # Each token that is right makes the match longer.
        kinds = [_FORCED] * len(forced)
        kinds += [bisect.bisect(_MATCH_LENGTHS, matched + at) - 1 for at in range(len(forced), len(guessed))]
        self._last = list(zip(guessed, kinds, strict=True))
        return Guess(guessed, list(itertools.accumulate((self._hit_rates[kind] for kind in kinds), operator.mul)))

    def _learn(self, new: list[int]) -> None:
        for token_id, (guessed, kind) in zip(new, self._last, strict=False):
            self._hit_rates[kind] += _LEARNING_RATE * ((token_id == guessed) - self._hit_rates[kind])
            if token_id != guessed:
                return
