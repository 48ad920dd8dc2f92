"""The thinking that may come before a structured answer."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from logitsmith.contracts import Vocabulary
from logitsmith.kernels import bitmask
from logitsmith.processors.grammar.compiler import Grammar
from logitsmith.processors.grammar.sorted_tokens import SortedTokens, sorted_tokens
from logitsmith.processors.thinking.markers import MarkerConfig, Markers, Place
from logitsmith.processors.work import paced


class Progress(NamedTuple):
    """How far the output is into the preamble."""

    place: Place
    opened: int  # tokens of the start marker so far


class Preamble:
    """One thinking block: the prompt opens it, or the output's first tokens do, or there is none."""

    def __init__(self, config: MarkerConfig, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self._markers = markers = Markers(config, vocabulary)
        self._grammar = grammar
        self._sorted = sorted_tokens(vocabulary) if markers.on_text else SortedTokens(())
        self._inside = grammar.no_endings & ~self._overshooting(b"", paced(self._sorted.ids))
        self._allowed_inside = lru_cache(maxsize=32)(self._allowed_inside_after)

    @property
    def opener(self) -> int:
        return self._markers.start_ids[0]

    def begin(self, prompt_ids: Sequence[int]) -> Progress:
        return Progress(self._markers.after_prompt(prompt_ids)[0], 0)

    def advance(self, progress: Progress, token: int) -> tuple[Progress | None, bool]:
        """The progress after `token`, or None once the preamble is over; and whether the token is the answer's."""
        place, opened = progress
        after, ended = self._markers.advance(place, token)
        if place.inside or after.inside:
            return None if ended else Progress(after, opened), False
        if token == self._markers.start_ids[opened]:
            return Progress(after, opened + 1), False
        if opened:
            raise ValueError(f"token {token} breaks off the marker that starts thinking")
        return None, True

    def allowed(self, progress: Progress) -> bitmask.Mask:
        """The tokens that go on with the preamble."""
        if progress.place.inside:
            return self._allowed_inside(progress.place.tail)
        return bitmask.only(self._markers.start_ids[progress.opened], self._grammar.size)

    def closing(self, progress: Progress) -> list[int]:
        """The fewest tokens of the markers after which the answer may start."""
        place, opened = progress
        end_ids = self._markers.end_ids[0]
        if not place.inside:
            return [*self._markers.start_ids[opened:], *end_ids] if opened else []
        rests = (end_ids[start:] for start in range(len(end_ids) - 1, 0, -1)) if place.tail else ()
        return list(next((rest for rest in rests if self._ends_block(place, rest)), end_ids))

    def _ends_block(self, place: Place, tokens: Sequence[int]) -> bool:
        for token in tokens[:-1]:
            place, _ = self._markers.advance(place, token)
        return self._markers.advance(place, tokens[-1])[1] and not self._markers.overshoots(place.tail, tokens[-1])

    def _allowed_inside_after(self, tail: bytes) -> bitmask.Mask:
        """Any token but EOS, a stop id, or one with text past the end marker, which the grammar would never see."""
        begun = [tail[start:] for start in range(len(tail))]
        rests = {end.removeprefix(part) for part in begun for end in self._markers.ends if end.startswith(part)}
        finishing = {token for rest in rests for token in self._sorted.starting_with(rest)}
        return self._inside & ~self._overshooting(tail, finishing)

    def _overshooting(self, tail: bytes, tokens: Iterable[int]) -> bitmask.Mask:
        found = [token for token in tokens if self._markers.overshoots(tail, token)]
        return bitmask.from_ids(found, self._grammar.size)
