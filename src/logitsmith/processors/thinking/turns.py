"""Finds the assistant's current turn in a prompt. A marker before it was only mentioned, and opens no block."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.chat import reply_header


class Turns:
    """`markers` are the tokens of the thinking markers, which end no turn even if they are special."""

    def __init__(self, vocabulary: Vocabulary, markers: Sequence[Sequence[int]]) -> None:
        self._eos = frozenset(vocabulary.eos_token_ids)
        self._special = vocabulary.special_token_ids.difference(*markers)
        self._header = reply_header(vocabulary)
        self._token_bytes = vocabulary.token_bytes if self._header else ()
        # Whether the header goes on with a marker depends on the template's variables.
        for marker in markers if self._header else ():
            spelled = b"".join(self._token_bytes[token] for token in marker).strip()
            self._header = self._header.partition(spelled)[0].strip() if spelled else self._header

    def last(self, prompt_ids: Sequence[int]) -> list[int]:
        """The tokens after the last EOS, from the template's last header on, or else after the last special token."""
        tokens = _after_last(self._eos, list(prompt_ids))
        # A special token at the very end opens the turn, as the one after a tool's result does.
        if self._header and not self._special.intersection(tokens[-1:]):
            pieces = [self._token_bytes[token] for token in tokens]
            if (start := b"".join(pieces).rfind(self._header)) >= 0:
                return tokens[bisect_right(list(accumulate(map(len, pieces))), start) :]
        return _after_last(self._special, tokens)


def _after_last(boundaries: Iterable[int], tokens: list[int]) -> list[int]:
    present = set(tokens).intersection(boundaries)
    if not present:
        return tokens
    last = next(at for at in reversed(range(len(tokens))) if tokens[at] in present)
    return tokens[last + 1 :]
