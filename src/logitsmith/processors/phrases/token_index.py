"""Searches a vocabulary by its tokens' text."""

import codecs
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from logitsmith.contracts import Vocabulary
from logitsmith.params.turns import give_way
from logitsmith.processors.per_vocabulary import PerVocabulary, per_vocabulary
from logitsmith.processors.prefixes import prefix_slice
from logitsmith.processors.work import paced

_WINDOW = 8  # bytes
_SEPARATOR = b"\xff"  # in no UTF-8 text


class TokenIndex(PerVocabulary):
    """Each token's text, case-folded if asked. Bytes that are not UTF-8 read as U+FFFD, as they do in the output."""

    def __init__(self, token_bytes: Sequence[bytes], ignore_case: bool) -> None:
        self._bytes, self._ignore_case = token_bytes, ignore_case
        # The texts are kept in tuples: every full garbage collection would walk lists, and stall the steps.
        self.texts = tuple(self.read(b"", token)[0] for token in paced(range(len(token_bytes))))
        self.longest = max(map(len, self.texts))
        # The tokens that can go on with a character which an earlier token began.
        self.continuing = [token for token, data in enumerate(token_bytes) if b"\x80" <= data < b"\xc0"]

        order = sorted(range(len(self.texts)), key=self.texts.__getitem__)
        self._order, self._sorted_texts = np.array(order, np.intp), tuple(self.texts[token] for token in order)
        self._windows, self._owners = _sorted_windows([text.encode() + _SEPARATOR for text in paced(self.texts)])

    def fold(self, text: str) -> str:
        return text.casefold() if self._ignore_case else text

    def read(self, pending: bytes, token: int) -> tuple[str, bytes]:
        """The text that a token adds after the `pending` bytes of a character, and the bytes that it leaves pending."""
        data = pending + self._bytes[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        return self.fold(text), data[used:]

    def starting_with(self, text: str) -> NDArray[np.intp]:
        return self._order[prefix_slice(self._sorted_texts, text)]

    def containing(self, text: str) -> list[int]:
        give_way()  # it is called for each of a request's phrases
        data = text.encode()
        low, high = (np.uint64(int.from_bytes(data[:_WINDOW].ljust(_WINDOW, fill))) for fill in (b"\x00", b"\xff"))
        found = slice(self._windows.searchsorted(low), self._windows.searchsorted(high, "right"))
        owners: list[int] = self._owners[found].tolist()
        return owners if len(data) <= _WINDOW else [token for token in owners if text in self.texts[token]]


def _sorted_windows(texts: list[bytes]) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    """The eight bytes from each position of each text, as sorted numbers, and their tokens: a shallow suffix array."""
    joined = b"".join(texts)
    windows = np.ndarray(len(joined), ">u8", joined + bytes(_WINDOW), strides=(1,)).astype(np.uint64)
    order = windows.argsort()
    return windows[order], np.repeat(np.arange(len(texts), dtype=np.int32), list(map(len, texts)))[order]


@per_vocabulary
def _exact_index(vocabulary: Vocabulary) -> TokenIndex:
    return TokenIndex(vocabulary.token_bytes, ignore_case=False)


@per_vocabulary
def _folded_index(vocabulary: Vocabulary) -> TokenIndex:
    return TokenIndex(vocabulary.token_bytes, ignore_case=True)


def index_of(vocabulary: Vocabulary, ignore_case: bool) -> TokenIndex:
    """The vocabulary's index, built on first use."""
    return _folded_index(vocabulary) if ignore_case else _exact_index(vocabulary)
