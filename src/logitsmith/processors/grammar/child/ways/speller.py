"""Spells text in as few tokens as the vocabulary allows."""

from collections.abc import Container, Iterable
from itertools import groupby

_LONGEST_TOKEN = 16  # bytes; longer ones are rare, and each length costs a look-up at every byte


class Speller:
    """`tokens` are the model's own. A method's `endings` would end the output, so it never uses them."""

    def __init__(self, tokens: list[bytes], special: set[int]) -> None:
        self.tokens, self.special = tokens, special
        # Of two tokens with one text the later wins, since SentencePiece lists its fallback bytes first.
        self._ids = {data: token for token, data in enumerate(tokens) if data and token not in special}

    def spell(self, text: bytes, endings: Container[int]) -> list[int] | None:
        """None if no tokens spell it."""
        # For each position that tokens can reach: how many it takes, and the last of them.
        best = {0: (0, 0)}
        for start in range(len(text)):
            if start not in best:
                continue
            count = best[start][0] + 1
            for end in range(start + 1, min(start + _LONGEST_TOKEN, len(text)) + 1):
                token = self._ids.get(text[start:end])
                if token is not None and token not in endings and (end not in best or count < best[end][0]):
                    best[end] = count, token
        if len(text) not in best:
            return None
        spelled, end = [], len(text)
        while end:
            spelled.append(best[end][1])
            end -= len(self.tokens[spelled[-1]])
        return spelled[::-1]

    def respell(self, tokens: Iterable[int], endings: Container[int], named: Container[int]) -> list[int]:
        """The same text. Special tokens stay where they are, as do those that a grammar has `named` by id."""
        spelled: list[int] = []
        for stays, group in groupby(tokens, lambda token: token in self.special or token in named):
            run = list(group)
            shorter = None if stays else self.spell(self.text(run), endings)
            spelled += shorter if shorter and len(shorter) <= len(run) else run
        return spelled

    def text(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.tokens[token] for token in tokens)
