"""Who runs in a step. Within a group of requests it is first come, first served; groups share the engine fairly."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator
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
        self.running: list[Generation] = []  # oldest first
        self._queues: OrderedDict[Hashable, deque[Generation]] = OrderedDict()  # of each group, oldest first
        self._shares: Counter[Hashable] = Counter()  # how many sequences each group has running, if any

    @property
    def waiting(self) -> int:
        """Any thread may read this: `list` copies the queues without letting go of the GIL."""
        return sum(map(len, list(self._queues.values())))

    def enqueue(self, generations: list[Generation]) -> None:
        """Queue the choices of one request."""
        self._queues.setdefault(generations[0].request.group, deque()).extend(generations)

    def make_room(self) -> list[Generation]:
        """Give every running sequence room for its newest token, and a place to each group that has none.

        Returns the sequences that were preempted to pay for it.
        """
        preempted: list[Generation] = []
        for generation in list(self.running):
            while generation not in preempted and not self._reserve(generation):
                preempted.append(self._preempt())
        while self._owes_a_place():
            preempted.append(self._preempt())
        return preempted

    def admit(self) -> Iterator[Generation]:
        """Start waiting sequences, one for each item that is taken, while the batch and the cache have room."""
        while self._queues and len(self.running) < self.max_batch_size and self._reserve(generation := self._next()):
            self._dequeue(generation)
            self.running.append(generation)
            self._shares[generation.request.group] += 1
            yield generation

    def chunks(self, scored_tokens: int) -> list[Chunk]:
        """One token for each decoding sequence; the others share `prefill_tokens`, so no stream stalls for long.

        At most `scored_tokens` of those are read for `prompt_logprobs`, which needs their logits too.
        """
        followers = self._followers()
        readers = self._with_one_slow([generation for generation in self.running if generation not in followers])
        prefills = [generation for generation in readers if generation.uncached > 1]
        counts = self._prefill_counts(prefills, scored_tokens)
        return [Chunk(each, each.cached, each.cached + count) for each in readers if (count := counts.get(each, 1))]

    def advance(self, chunks: list[Chunk]) -> None:
        """Note that the model has read these, and pass what it read of a prompt on to the request's other choices."""
        for generation, _, end in chunks:
            generation.cached = end
        for follower, leader in self._followers().items():
            if (end := min(leader.cached, follower.copyable)) > follower.cached:
                self.cache.copy(leader.blocks, follower.blocks, follower.cached, end)
                follower.cached = end

    def remove(self, generation: Generation) -> None:
        group = generation.request.group
        if generation in self.running:
            self.running.remove(generation)
            self._shares[group] -= 1
            if not self._shares[group]:
                del self._shares[group]
        elif generation in self._queues.get(group, ()):
            self._dequeue(generation)
        self.cache.release(generation.blocks)
        generation.cached = 0

    def clear(self) -> None:
        self._queues.clear()
        self.running.clear()
        self._shares.clear()
        self.cache.release_all()

    def _next(self) -> Generation:
        """The first in the queue of the group that has the fewest running; of several, the oldest group."""
        for group, queue in self._queues.items():
            if group not in self._shares:
                return queue[0]
        return self._queues[min(self._queues, key=self._shares.__getitem__)][0]

    def _dequeue(self, generation: Generation) -> None:
        queue = self._queues[generation.request.group]
        queue.remove(generation)
        if not queue:
            del self._queues[generation.request.group]

    def _owes_a_place(self) -> bool:
        """Whether a group with nothing running lacks room, while another has several sequences running."""
        if not self._queues or len(self.running) == len(self._shares):
            return False
        if not (placeless := len(self._queues.keys() - self._shares.keys())):
            return False
        is_full = len(self.running) + placeless > self.max_batch_size
        return is_full or not self.cache.has_room(len(self._next().token_ids))

    def _preempt(self) -> Generation:
        """Send back the newest sequence of the group that has the most."""
        victim = max(reversed(self.running), key=lambda generation: self._shares[generation.request.group])
        self.remove(victim)
        self._queues.setdefault(victim.request.group, deque()).appendleft(victim)
        self._queues.move_to_end(victim.request.group, last=False)
        return victim

    def _with_one_slow(self, generations: list[Generation]) -> list[Generation]:
        """Slow sequences take turns: only the one that has sat out the most steps runs."""
        if slow := [generation for generation in generations if generation.request.is_slow]:
            for generation in slow:
                generation.skipped_steps += 1
            max(slow, key=lambda generation: generation.skipped_steps).skipped_steps = 0
        return [generation for generation in generations if not generation.skipped_steps]

    def _prefill_counts(self, prefills: list[Generation], scored_tokens: int) -> dict[Generation, int]:
        """Half of the budget goes first to the groups with the least to read, and the rest to the oldest sequences."""
        counts = dict.fromkeys(prefills, 0)
        unread: Counter[Hashable] = Counter()
        for generation in prefills:
            unread[generation.request.group] += generation.uncached
        shortest_first = sorted(prefills, key=lambda generation: unread[generation.request.group])
        budget = self.prefill_tokens
        for order, kept in ((shortest_first, self.prefill_tokens // 2), (prefills, 0)):
            for generation in order:
                count = min(generation.uncached - counts[generation], budget - kept)
                if generation.unscored:
                    count = min(count, scored_tokens)
                    scored_tokens -= count
                counts[generation] += count
                budget -= count
        return counts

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
