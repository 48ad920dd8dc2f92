"""Finds thinking blocks in a stream of tokens."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import pydantic

from logitsmith.contracts import Vocabulary
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.processors.prefixes import any_starts_with
from logitsmith.processors.thinking.turns import Turns

Marker = str | tuple[int, ...]


class MarkerConfig(pydantic.BaseModel):
    start: Marker
    ends: tuple[Marker, ...]

    @staticmethod
    def given_in(params: SamplingParams) -> dict[str, Any]:
        return {"start": params.thinking_start or "<think>", "ends": params.thinking_end or ("</think>",)}


class Place(NamedTuple):
    """Whether a stream of tokens is inside a thinking block, and how much of a marker it ends with."""

    inside: bool
    tail: bytes  # the longest end of the stream that begins a marker which could come next


class Markers:
    """If any marker is text, all are matched on the tokens' bytes, however those are split. Otherwise on ids."""

    def __init__(self, config: MarkerConfig, vocabulary: Vocabulary) -> None:
        self.start_ids = token_ids(config.start, vocabulary, "thinking_start")
        self.end_ids = [token_ids(end, vocabulary, "thinking_end") for end in config.ends]
        self.on_text = any(isinstance(marker, str) for marker in (config.start, *config.ends))
        self.spell = vocabulary.token_bytes.__getitem__ if self.on_text else b"[%d]".__mod__
        self._start = self._pattern(config.start, "thinking_start")
        self.ends = sorted({self._pattern(end, "thinking_end") for end in config.ends})
        self._awaited = {False: [self._start], True: self.ends}  # by `Place.inside`
        self._finders = {
            inside: re.compile(b"|".join(map(re.escape, patterns))) for inside, patterns in self._awaited.items()
        }
        self._turns = Turns(vocabulary, [self.start_ids, *self.end_ids])

    def advance(self, place: Place, token: int) -> tuple[Place, bool]:
        """The place after one more token, and whether that token ended a block."""
        inside, text, ended = place.inside, place.tail + self.spell(token), False
        while match := self._finders[inside].search(text):
            inside, text, ended = not inside, text[match.end() :], ended or inside
        return Place(inside, self._tail(text, inside)), ended

    def after_prompt(self, prompt_ids: Sequence[int]) -> tuple[Place, int]:
        """The place at the prompt's end, and the size of the block that the assistant's turn leaves open, if any."""
        pieces = list(map(self.spell, self._turns.last(prompt_ids)))
        text = b"".join(pieces)
        _, opener, thought = text.rpartition(self._start)
        if not opener or self._finders[True].search(thought):
            return Place(False, b""), 0
        last_of_opener = bisect_left(list(accumulate(map(len, pieces))), len(text) - len(thought))
        return Place(True, self._tail(thought[-max(map(len, self.ends)) :], True)), len(pieces) - last_of_opener - 1

    def ends_in_prompt(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the assistant's turn already holds the end of a block, as templates write to turn thinking off."""
        return bool(self._finders[True].search(b"".join(map(self.spell, self._turns.last(prompt_ids)))))

    def overshoots(self, tail: bytes, token: int) -> bool:
        """Whether the token would end the block and go on past the marker."""
        text = tail + self.spell(token)
        return bool((match := self._finders[True].search(text)) and match.end() < len(text))

    def _tail(self, text: bytes, inside: bool) -> bytes:
        ends = (text[start:] for start in range(len(text)))
        return next((end for end in ends if any_starts_with(self._awaited[inside], end)), b"")

    def _pattern(self, marker: Marker, field: str) -> bytes:
        pattern = marker.encode() if isinstance(marker, str) else b"".join(map(self.spell, marker))
        if not pattern:
            raise refusal(field, marker, "must be tokens that have text")
        return pattern


def token_ids(marker: Marker, vocabulary: Vocabulary, field: str) -> tuple[int, ...]:
    """The tokens by which a marker or phrase is forced."""
    if isinstance(marker, str) and vocabulary.tokenizer is None:
        raise refusal(field, marker, "must be token ids, since the sampler has no tokenizer")
    ids = tuple(vocabulary.encode(marker)) if isinstance(marker, str) else marker
    if not ids or max(ids) >= vocabulary.size:
        raise refusal(
            field, marker, f"must be token ids from 0 to {vocabulary.size - 1}, or text that the tokenizer can spell"
        )
    if isinstance(marker, str) and marker.encode() not in b"".join(vocabulary.token_bytes[token] for token in ids):
        raise refusal(field, marker, "must be text that the tokenizer can spell")
    return ids
