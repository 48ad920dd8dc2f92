"""Who runs in a step: first come, first served, and the newest gives way when the KV cache is full."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from logitsmith.engine.generation import Generation
from logitsmith.engine.model.cache import BLOCK, KVCache


class Chunk(NamedTuple):
    """The positions of one sequence that a step feeds to the model."""

    generation: Generation
    start: int
    end: int


class Scheduler:
    def __init__(self, cache: KVCache, max_batch_size: int, prefill_tokens: int) -> None:
        self.cache = cache
        self.max_batch_size = max_batch_size
        self.prefill_tokens = prefill_tokens
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []  # oldest first

    def make_room(self) -> list[Generation]:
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

    def admit(self) -> list[Generation]:
        """Start waiting sequences while the batch and the cache have room."""
        first = len(self.running)
        while self.waiting and len(self.running) < self.max_batch_size and self._reserve(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        return self.running[first:]

    def chunks(self) -> list[Chunk]:
        """One token for each decoding sequence; the others share `prefill_tokens`, so no stream stalls for long."""
        chunks, budget, followers = [], self.prefill_tokens, self._followers()
        for generation in self.running:
            count = 0 if generation in followers else generation.uncached
            if count > 1:
                count = min(count, budget)
                budget -= count
            if count:
                chunks.append(Chunk(generation, generation.cached, generation.cached + count))
        return chunks

    def advance(self, chunks: list[Chunk]) -> None:
        """Note that the model has read these, and pass what it read of a prompt on to the request's other choices."""
        for generation, _, end in chunks:
            generation.cached = end
        for follower, leader in self._followers().items():
            if (end := min(leader.cached, follower.copyable)) > follower.cached:
                self.cache.copy(leader.blocks, follower.blocks, follower.cached, end)
                follower.cached = end

    def remove(self, generation: Generation) -> None:
        if generation in self.running:
            self.running.remove(generation)
        elif generation in self.waiting:
            self.waiting.remove(generation)
        self.cache.release(generation.blocks)
        generation.cached = 0

    def clear(self) -> None:
        self.waiting.clear()
        self.running.clear()
        self.cache.release_all()

    def _followers(self) -> dict[Generation, Generation]:
        """The choices that wait for their prompt, each with the one that reads it. A short one is not worth a wait."""
        leaders: dict[Hashable, Generation] = {}
        for generation in self.running:
            if generation.cached > leaders.setdefault(generation.request.id, generation).cached:
                leaders[generation.request.id] = generation
        behind = [each for each in self.running if each.cached < each.copyable and each.copyable >= BLOCK]
        return {each: leaders[each.request.id] for each in behind if leaders[each.request.id] is not each}

    def _reserve(self, generation: Generation) -> bool:
        return self.cache.grow(generation.blocks, len(generation.token_ids))
