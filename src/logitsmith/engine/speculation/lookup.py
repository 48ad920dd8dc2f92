"""Prompt lookup: the next tokens are guessed to be those that followed the longest earlier match of the last ones."""

import itertools
import sys
from collections.abc import Iterable

LONGEST_MATCH = 32  # tokens; a longer one is no better evidence


class Lookup:
    """It holds tokens as characters, since `str.rfind` then searches them at memory speed with no index."""

    def __init__(self, prompt_ids: Iterable[int], prediction: Iterable[int]) -> None:
        self._text = _as_text(prompt_ids)
        # With the end of the prompt, so that the prediction's start is found like any other part of it.
        self._prediction = self._text[-LONGEST_MATCH:] + predicted if (predicted := _as_text(prediction)) else ""
        # The longest that the next match can be: the last one, and every token since.
        self._most = min(len(self._text), LONGEST_MATCH)

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, token_ids: list[int]) -> None:
        self._text += _as_text(token_ids)
        self._most = min(self._most + len(token_ids), LONGEST_MATCH)

    def guess(self, count: int) -> tuple[list[int], int]:
        """Up to `count` tokens, and the length of the match that they followed."""
        while self._most:
            if following := self._following(self._text[-self._most :], count):
                return list(map(ord, following)), self._most
            self._most -= 1
        return [], 0

    def _following(self, suffix: str, count: int) -> str:
        if (start := self._prediction.rfind(suffix, 0, -1)) >= 0:
            return self._prediction[start + len(suffix) : start + len(suffix) + count]
        if (start := self._text.rfind(suffix, 0, -1)) >= 0:
            # A match that is nearer the end than `count` is a loop, which is guessed to go on.
            following = self._text[start + len(suffix) : start + len(suffix) + count]
            return "".join(itertools.islice(itertools.cycle(following), count))
        return ""


def _as_text(token_ids: Iterable[int]) -> str:
    """An id past the last character becomes another token, which costs no more than a wrong guess."""
    return "".join([chr(min(token_id, sys.maxunicode)) for token_id in token_ids])
