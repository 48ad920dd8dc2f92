"""`repetition_detection`: stops an output that has fallen into a loop, or ends the thinking that has."""

from array import array
from typing import Any

import pydantic

from logitsmith.contracts import DrawnToken, Edits, History, Vocabulary
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.processors.thinking.closing import Closing, leaves_no_room_to_think
from logitsmith.processors.thinking.markers import Marker, MarkerConfig, Place

_REASON = "repetition_detected"


class LoopDetection(FieldProcessor):
    """While it closes a thinking block, a token's record is how many of the closing tokens have been said."""

    name = "repetition_detection"
    observes_raw = False
    prepared: Closing | None  # None if the output cannot think

    class Config(pydantic.BaseModel):
        markers: MarkerConfig | None
        closing_phrase: Marker | None
        has_own_markers: bool

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        if params.repetition_detection is None or not params.repetition_detection.max_pattern_size:
            return None
        return {
            "markers": None if leaves_no_room_to_think(params) else MarkerConfig.given_in(params),
            "closing_phrase": params.thinking_closing_phrase,
            "has_own_markers": bool(params.thinking_start or params.thinking_end or params.thinking_closing_phrase),
        }

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> Closing | None:
        try:
            return Closing.of(config.markers, config.closing_phrase, vocabulary) if config.markers else None
        except InvalidRequest:
            if config.has_own_markers:
                raise
            return None  # a vocabulary that cannot spell the usual markers has no thinking to save

    def __init__(self) -> None:
        first = self.prepared.markers.after_prompt(self.prompt_ids)[0] if self.prepared else Place(False, b"")
        self._places = [first]  # before each output token, and after the last

    def edit(self, history: History, edits: Edits) -> None:
        if self.prepared and (closed := _closed(history)) is not None:
            self.prepared.prefer(closed, edits)

    def observe_token(self, history: History, token: DrawnToken) -> None:
        closing, closed = self.prepared, _closed(history)
        is_thinking = self._place_after(token.token_id).inside
        if closing and closed is not None:
            if is_thinking:
                _go_on_closing(closing, closed, history, token)
        elif _ends_in_loop(history, token.token_id):
            if closing and is_thinking:  # a budget may already have begun the closing phrase
                token.keep(closing.begun_in([*history.output_ids[-len(closing.tokens) :], token.token_id]))
            else:
                token.stop(_REASON)

    def accept(self, token_id: int) -> None:
        self._places.append(self._place_after(token_id))

    def rollback(self, count: int) -> None:
        del self._places[len(self._places) - count :]

    def _place_after(self, token_id: int) -> Place:
        return self.prepared.markers.advance(self._places[-1], token_id)[0] if self.prepared else self._places[-1]


def _go_on_closing(closing: Closing, closed: int, history: History, token: DrawnToken) -> None:
    """Any token but the one asked for means that a mask is in the way."""
    has_begun_marker = closed > closing.marker_at
    cuts_phrase_short = not has_begun_marker and token.token_id == closing.tokens[closing.marker_at]
    if token.token_id == closing.tokens[closed] or cuts_phrase_short:
        token.keep(closing.after(closed, token.token_id))
    elif has_begun_marker or _ends_in_loop(history, token.token_id):  # starting the marker again would be a new loop
        token.stop(_REASON)


def _closed(history: History) -> int | None:
    return history.records[-1] if history.output_ids else None


def _ends_in_loop(history: History, token_id: int) -> bool:
    pattern = history.params.repetition_detection
    assert pattern is not None
    tail = array("i", [*history.output_ids[1 - pattern.max_pattern_size * pattern.min_count :], token_id])
    longest = min(pattern.max_pattern_size, len(tail) // pattern.min_count)
    sizes = [size for size in range(pattern.min_pattern_size or 1, longest + 1) if tail[-1 - size] == token_id]
    data = tail.tobytes()  # bytes compare many times faster than lists
    return any(data.endswith(data[-size * tail.itemsize :] * pattern.min_count) for size in sizes)
