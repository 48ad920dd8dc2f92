"""A vocabulary's tokens in the order of their bytes, to find those that start with a text."""

from collections.abc import Sequence

from logitsmith.contracts import Vocabulary
from logitsmith.processors.per_vocabulary import PerVocabulary, per_vocabulary
from logitsmith.processors.prefixes import prefix_slice


class SortedTokens(PerVocabulary):
    def __init__(self, texts: Sequence[bytes]) -> None:
        # Tuples, since every full garbage collection would walk lists.
        self.ids = tuple(sorted(range(len(texts)), key=texts.__getitem__))
        self._texts = tuple(texts[token] for token in self.ids)

    def starting_with(self, text: bytes) -> Sequence[int]:
        return self.ids[prefix_slice(self._texts, text)]


@per_vocabulary
def sorted_tokens(vocabulary: Vocabulary) -> SortedTokens:
    return SortedTokens(vocabulary.token_bytes)
