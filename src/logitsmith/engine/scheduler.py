"""Who runs in a step: first come, first served, and the newest gives way when the KV cache is full."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from logitsmith.engine.generation import Sequence
from logitsmith.engine.model.cache import BLOCK, KVCache


class Chunk(NamedTuple):
    """The positions of one sequence that a step feeds to the model."""

    sequence: Sequence
    start: int
    end: int


class Scheduler:
    def __init__(self, cache: KVCache, max_batch_size: int, prefill_tokens: int) -> None:
        self.cache = cache
        self.max_batch_size = max_batch_size
        self.prefill_tokens = prefill_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def make_room(self) -> list[Sequence]:
        """Give every running sequence room for its newest token. Returns those preempted to pay for it."""
        preempted = []
        served = 0
        while served < len(self.running):
            if self._reserve(self.running[served]):
                served += 1
                continue
            newest = self.running[-1]
            self.remove(newest)
            self.waiting.appendleft(newest)
            preempted.append(newest)
        return preempted

    def admit(self) -> list[Sequence]:
        """Start waiting sequences while the batch and the cache have room."""
        first = len(self.running)
        while self.waiting and len(self.running) < self.max_batch_size and self._reserve(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        return self.running[first:]

    def chunks(self) -> list[Chunk]:
        """One token for each decoding sequence; the others share `prefill_tokens`, so no stream stalls for long."""
        chunks, budget, followers = [], self.prefill_tokens, self._followers()
        for sequence in self.running:
            count = 0 if sequence in followers else sequence.uncached
            if count > 1:
                count = min(count, budget)
                budget -= count
            if count:
                chunks.append(Chunk(sequence, sequence.cached, sequence.cached + count))
        return chunks

    def advance(self, chunks: list[Chunk]) -> None:
        """Note that the model has read these, and pass what it read of a prompt on to the request's other choices."""
        for sequence, _, end in chunks:
            sequence.cached = end
        for follower, leader in self._followers().items():
            if (end := min(leader.cached, follower.copyable)) > follower.cached:
                self.cache.copy(leader.blocks, follower.blocks, follower.cached, end)
                follower.cached = end

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.cache.release(sequence.blocks)
        sequence.cached = 0

    def clear(self) -> None:
        self.waiting.clear()
        self.running.clear()
        self.cache.release_all()

    def _followers(self) -> dict[Sequence, Sequence]:
        """The choices that wait for their prompt, each with the one that reads it. A short one is not worth a wait."""
        leaders: dict[Hashable, Sequence] = {}
        for sequence in self.running:
            if sequence.cached > leaders.setdefault(sequence.request.id, sequence).cached:
                leaders[sequence.request.id] = sequence
        behind = [each for each in self.running if each.cached < each.copyable and each.copyable >= BLOCK]
        return {each: leaders[each.request.id] for each in behind if leaders[each.request.id] is not each}

    def _reserve(self, sequence: Sequence) -> bool:
        return self.cache.grow(sequence.blocks, len(sequence.token_ids))
