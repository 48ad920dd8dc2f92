"""A sequence's random numbers: each is a hash of a key, an output position and a lane."""

import zlib
from collections.abc import Iterable

from logitsmith.kernels import rng

# For random drafts, and for a token that fails its trial. A processor's lanes start in the lower half of the 2**32 and
# count up by one for each number that it draws in a call, so these two at the very top are out of its reach.
ACCEPT_LANE = 2**32 - 2
REDRAW_LANE = 2**32 - 1


class RandomStream:
    """A key, made from a seed and the choice index, holds from its position on. So a new seed leaves the past alone."""

    def __init__(self, choice: int, keys: Iterable[tuple[int, int]] = ()) -> None:
        self.choice = choice
        self.keys = list(keys)  # (first position, key), in order of position

    def reseed(self, seed: int, position: int) -> None:
        earlier = [(start, key) for start, key in self.keys if start < position]
        self.keys = [*earlier, (position, rng.stream_key(seed, self.choice))]

    def key_at(self, position: int) -> int:
        for start, key in reversed(self.keys):
            if start <= position:
                return key
        return self.keys[0][1]

    def uniform(self, position: int, lane: int) -> float:
        return rng.uniform(self.key_at(position), position, lane)

    def changes_after(self, position: int) -> bool:
        return self.keys[-1][0] > position


class ProcessorRandom:
    """The numbers behind one processor's `history.random`. Set `drawn` to 0 before each call of the processor."""

    def __init__(self, stream: RandomStream, name: str) -> None:
        self._stream = stream
        # Lanes go by the processor's name, so that its numbers do not depend on which other processors are on.
        self._first_lane = rng.FIRST_FREE_LANE + (zlib.crc32(name.encode()) >> 1)
        self.drawn = 0

    def draw(self, position: int) -> float:
        self.drawn += 1
        return self._stream.uniform(position, self._first_lane + self.drawn)
