"""`thinking_token_budget`: ends thinking once all its blocks together hold that many tokens."""

from typing import Any, NamedTuple

import pydantic

from logitsmith.contracts import Edits, History, Vocabulary
from logitsmith.params import SamplingParams
from logitsmith.processors.field_processor import FieldProcessor
from logitsmith.processors.thinking.closing import Closing, leaves_no_room_to_think
from logitsmith.processors.thinking.markers import Marker, MarkerConfig, Place


class Usage(NamedTuple):
    """How much of the budget is used, at one position of the output."""

    place: Place
    earlier: int  # tokens in finished blocks
    current: int  # tokens in the open block
    closed: int | None = None  # how far into `Closing.tokens` the block is, once the budget is spent


class ThinkingBudget(FieldProcessor):
    """Prefers the closing tokens and never forces them, so a mask can delay the end but cannot fail the request."""

    name = "thinking_token_budget"
    prepared: Closing

    class Config(pydantic.BaseModel):
        budget: int
        markers: MarkerConfig
        closing_phrase: Marker | None

    @classmethod
    def config_from(cls, params: SamplingParams) -> dict[str, Any] | None:
        if params.thinking_token_budget is None or leaves_no_room_to_think(params):
            return None
        return {
            "budget": params.thinking_token_budget,
            "markers": MarkerConfig.given_in(params),
            "closing_phrase": params.thinking_closing_phrase,
        }

    @classmethod
    def prepare(cls, config: Config, vocabulary: Vocabulary) -> Closing:
        return Closing.of(config.markers, config.closing_phrase, vocabulary)

    def __init__(self) -> None:
        place, in_prompt = self.prepared.markers.after_prompt(self.prompt_ids)
        # Before each output token, and after the last.
        self._usages = [self._close_if_spent(Usage(place, 0, in_prompt))]

    def edit(self, history: History, edits: Edits) -> None:
        if (closed := self._usages[-1].closed) is not None:
            self.prepared.prefer(closed, edits)

    def accept(self, token_id: int) -> None:
        markers, last = self.prepared.markers, self._usages[-1]
        place, ended = markers.advance(last.place, token_id)
        if ended:  # the end marker's first tokens were counted before they were known to be one
            usage = Usage(place, last.earlier + self._block_length(last), 0)
        elif last.closed is None:
            usage = Usage(place, last.earlier, last.current + last.place.inside)
        else:
            usage = Usage(place, last.earlier, last.current, self.prepared.after(last.closed, token_id))
        self._usages.append(self._close_if_spent(usage))

    def rollback(self, count: int) -> None:
        del self._usages[len(self._usages) - count :]

    def _close_if_spent(self, usage: Usage) -> Usage:
        """Start to close the block if the budget is spent. An end marker that the model has begun is just finished."""
        if usage.closed is not None or not usage.place.inside or usage.earlier + usage.current < self.config.budget:
            return usage
        begun = self._marker_tokens(usage.place.tail)
        return usage._replace(closed=self.prepared.marker_at + begun if begun else 0)

    def _block_length(self, usage: Usage) -> int:
        """The tokens of a block that the next token ends."""
        if usage.closed is not None:
            return max(usage.current, self.config.budget)
        return max(usage.current - self._marker_tokens(usage.place.tail), 0)

    def _marker_tokens(self, tail: bytes) -> int:
        """How many tokens of the first end marker the tail spells. Whitespace alone is no sign of the marker."""
        markers, spelled = self.prepared.markers, b""
        for count, token in enumerate(markers.end_ids[0][:-1] if tail.strip() else (), start=1):
            spelled += markers.spell(token)
            if spelled.lstrip() == tail.lstrip():
                return count
        return 0
