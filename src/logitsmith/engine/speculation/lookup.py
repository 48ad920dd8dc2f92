"""Prompt lookup: the next tokens are guessed to be those that followed the longest earlier match of the last ones."""

import itertools
import sys
from collections.abc import Iterable

LONGEST_MATCH = 32  # tokens; a longer one is no better evidence
_COPY = 6  # a match of this length means that the model is copying
_EDIT = 8  # the most tokens that a copy may leave out or put in, and still be expected to go on
_END = chr(sys.maxunicode)  # of the prediction


class Lookup:
    """It holds tokens as characters, since `str.rfind` then searches them at memory speed with no index."""

    def __init__(self, prompt_ids: Iterable[int], prediction: Iterable[int]) -> None:
        prompt, predicted = _as_text(prompt_ids), _as_text(prediction)
        # After the end of the prompt, the prediction's start is found like any other part of it.
        self._text = (prompt[-LONGEST_MATCH:] + predicted + _END if predicted else "") + prompt
        self.length = len(prompt)  # of the sequence
        self._most = min(self.length, LONGEST_MATCH)  # that the next match can be: the last one, and every token since
        self._source = 0  # where the next token of the latest copy is
        self._strayed = _EDIT  # tokens since the model last followed that copy

    def extend(self, token_ids: list[int]) -> None:
        for token in _as_text(token_ids):
            self._text += token
            end = min(self._source + _EDIT, len(self._text) - 1)
            if self._strayed < _EDIT and (found := self._text.find(token, self._source, end)) >= 0:
                self._source, self._strayed = found + 1, 0
            else:
                self._strayed += 1
        self.length += len(token_ids)
        self._most = min(self._most + len(token_ids), LONGEST_MATCH)

    def guess(self, count: int) -> tuple[list[int], int]:
        """Up to `count` tokens, and the length of the match that they followed.

        A copy that goes on after a small edit counts as a long match, and so wins over a short one elsewhere.
        """
        start = self._after_longest_match()
        matched = self._most
        if matched >= _COPY:
            self._source, self._strayed = start, 0
        elif not self._strayed:
            start, matched = self._source, _COPY
        following, end, _ = self._text[start : start + count].partition(_END)
        if not end:  # a match that is nearer the end than `count` is a loop, which is guessed to go on
            following = "".join(itertools.islice(itertools.cycle(following), count))
        return list(map(ord, following)), matched

    def _after_longest_match(self) -> int:
        """Of several, the latest. If there is none, the end of the text."""
        while self._most:
            if (start := self._text.rfind(self._text[-self._most :], 0, -1)) >= 0:
                return start + self._most
            self._most -= 1
        return len(self._text)


def _as_text(token_ids: Iterable[int]) -> str:
    """An id past the last character becomes another token, which costs no more than a wrong guess."""
    return "".join([chr(min(token_id, sys.maxunicode - 1)) for token_id in token_ids])
