"""Finds stop strings in streamed text, and gives out nothing that a stop string could take back."""

from bisect import bisect_right
from collections.abc import Iterable


class StopStrings:
    """Finds stop strings in text that arrives in pieces, and holds back what may be the start of one."""

    def __init__(self, stops: Iterable[str], *, include: bool = False) -> None:
        self._stops = sorted(stops)
        self._longest = max(map(len, self._stops), default=0)
        self._include = include
        self._tail = ""  # the longest end of the text that begins some stop string
        self._released = 0  # how much of the tail has been given out

    def push(self, piece: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is now final, and the stop string that `piece` completed, if any and if `armed`."""
        text = self._tail + piece
        if armed and (match := self._earliest_match(text)):
            start, stop = match
            final = text[self._released : start + len(stop) if self._include else start]
            self._tail, self._released = "", 0
            return final, stop
        near_the_end = range(max(len(text) - self._longest, 0), len(text))
        start = next((at for at in near_the_end if self._begins_a_stop(text[at:])), len(text))
        end = len(text) if self._include else max(start, self._released)
        final = text[self._released : end]
        self._tail, self._released = text[start:], end - start
        return final, None

    def flush(self) -> str:
        """Give out what was held back. A match may still start in it."""
        held = self._tail[self._released :]
        self._released = len(self._tail)
        return held

    def _earliest_match(self, text: str) -> tuple[int, str] | None:
        """Only matches that end past the tail count: earlier ones were ignored on purpose."""
        starts = ((text.find(stop, max(0, len(self._tail) - len(stop) + 1)), stop) for stop in self._stops)
        return min((match for match in starts if match[0] >= 0), default=None)

    def _begins_a_stop(self, text: str) -> bool:
        after = bisect_right(self._stops, text)
        return after < len(self._stops) and self._stops[after].startswith(text)
