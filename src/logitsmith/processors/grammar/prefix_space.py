"""A grammar's first token, where a space that starts it is not text."""

import numpy as np

from logitsmith.contracts import Vocabulary
from logitsmith.contracts.vocabulary import spaced_tokens
from logitsmith.kernels import bitmask


class PrefixSpace:
    """Each token that starts with a space has a twin without it, which only the matcher knows.

    `first_mask` is the matcher's own, and so covers the twins. `opener` is the token that opens thinking, if any may.
    """

    def __init__(self, vocabulary: Vocabulary, first_mask: bytes, endings: frozenset[int], opener: int | None) -> None:
        self._size, self._endings, self._opener = vocabulary.size, endings, opener
        self._token_bytes, self._spaced = vocabulary.token_bytes, spaced_tokens(vocabulary)
        first_twin = self._size + 1
        fits = bitmask.unpack(np.frombuffer(first_mask, np.int32), first_twin + len(self._spaced))[first_twin:]
        fits |= [self.is_blank(token) or self._opens(token) for token in self._spaced.tolist()]
        is_text = ~np.isin(self._spaced, list(endings))
        self._allowed = bitmask.from_ids(self._spaced[fits & is_text], self._size)
        self._refused = bitmask.from_ids(self._spaced[~fits & is_text], self._size)

    def first_mask(self, ordinary: bitmask.Mask) -> bitmask.Mask:
        """The tokens that may come first, given those that could if every space were text."""
        return ordinary & ~self._refused | self._allowed

    def check(self, token: int) -> None:
        """The parser would name the twin, which is no token of the model's."""
        if bitmask.allows(self._refused, token):
            raise ValueError(f"the grammar does not allow token {token}")

    def is_blank(self, token: int) -> bool:
        return self._token_bytes[token] == b" " and token not in self._endings

    def before(self, token: int) -> list[int]:
        """What must come first, for `token` to start the text with all its bytes."""
        if not self._token_bytes[token].startswith(b" "):
            return []
        return [each for each in self._spaced.tolist() if self.is_blank(each)][-1:]

    def for_preamble(self, token: int) -> int:
        return self._opener if self._opener is not None and self._opens(token) else token

    def for_parser(self, token: int) -> int:
        index = int(self._spaced.searchsorted(token))
        has_twin = index < len(self._spaced) and self._spaced[index] == token and token not in self._endings
        return self._size + 1 + index if has_twin else token

    def _opens(self, token: int) -> bool:
        return self._opener is not None and self._token_bytes[token] == b" " + self._token_bytes[self._opener]
