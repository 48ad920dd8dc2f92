"""The tokens with which a processor ends a thinking block."""

from typing import NamedTuple, Self

from logitsmith.contracts import Edits, Vocabulary
from logitsmith.params import SamplingParams
from logitsmith.processors.thinking.markers import Marker, MarkerConfig, Markers, token_ids


class Closing(NamedTuple):
    markers: Markers
    tokens: tuple[int, ...]  # the closing phrase, then the first end marker
    marker_at: int  # where that marker starts in `tokens`

    @classmethod
    def of(cls, config: MarkerConfig, phrase: Marker | None, vocabulary: Vocabulary) -> Self:
        markers = Markers(config, vocabulary)
        phrase_ids = token_ids(phrase, vocabulary, "thinking_closing_phrase") if phrase else ()
        return cls(markers, phrase_ids + markers.end_ids[0], len(phrase_ids))

    def prefer(self, closed: int, edits: Edits) -> None:
        """Ask for the token after the first `closed`. It is never forced, so a mask cannot fail the request."""
        edits.prefer(self.tokens[closed])
        edits.prefer(self.tokens[self.marker_at])  # if that is masked, cut the phrase short

    def after(self, closed: int, token_id: int) -> int:
        """How far the closing has got after one more token, if the block is still open."""
        if token_id == self.tokens[closed]:
            return closed + 1 if closed + 1 < len(self.tokens) else self.marker_at
        return self.marker_at + (token_id == self.tokens[self.marker_at])

    def begun_in(self, output: list[int]) -> int:
        """How many of the closing tokens the output ends with, short of all."""
        counts = range(1, len(self.tokens))
        return max((count for count in counts if tuple(output[-count:]) == self.tokens[:count]), default=0)


def leaves_no_room_to_think(params: SamplingParams) -> bool:
    """Whether the whole output is JSON or a choice. A closing phrase would then land inside one of its strings."""
    language = params.structured_outputs
    return bool(language and not (params.structured_outputs_after_thinking or language.regex or language.grammar))
