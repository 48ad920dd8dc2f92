"""Who runs in a step. Within a group of requests it is first come, first served; groups share the engine fairly."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence

from logitsmith.engine.blocks.manager import BlockManager
from logitsmith.engine.blocks.states import StateManager
from logitsmith.engine.chunk import Chunk
from logitsmith.engine.generation import Generation
from logitsmith.params.sampling import sequence_count


class Scheduler:
    def __init__(self, blocks: BlockManager | StateManager, max_batch_size: int, prefill_tokens: int) -> None:
        self.blocks = blocks
        self.max_batch_size = max_batch_size
        self.prefill_tokens = prefill_tokens
        self.running: list[Generation] = []  # oldest first
        self._queues: OrderedDict[Hashable, deque[Generation]] = OrderedDict()  # of each group, oldest first
        self._shares: Counter[Hashable] = Counter()  # how many sequences each group has running, if any

    @property
    def waiting(self) -> int:
        """Any thread may read this: `list` copies the queues without letting go of the GIL."""
        return sum(map(len, list(self._queues.values())))

    def enqueue(self, generations: Sequence[Generation], *, first: bool = False) -> None:
        """Queue sequences of one request. They go `first`, and their group too, if they have had a place before."""
        group = generations[0].request.group
        queue = self._queues.setdefault(group, deque())
        if first:
            queue.extendleft(reversed(generations))
            self._queues.move_to_end(group, last=False)
        else:
            queue.extend(generations)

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
        while self._queues and len(self.running) < self.max_batch_size:
            generation = self._next()
            if not self.blocks.open(generation.table, generation.token_ids, generation.reusable):
                return
            self._dequeue(generation)
            self.running.append(generation)
            self._shares[generation.request.group] += 1
            yield generation

    def chunks(self, scored_tokens: int) -> list[Chunk]:
        """One token for each decoding sequence; the others share `prefill_tokens`, so no stream stalls for long.

        At most `scored_tokens` of those are read for `prompt_logprobs`, which needs their logits too.
        """
        for generation in self.running:
            if generation.uncached > 1:  # since its admission, another sequence may have read the same tokens
                self.blocks.reuse(generation.table, generation.token_ids, generation.reusable)
        twins = self._twins()
        readers = self._with_one_slow(list(twins))
        prefills = [generation for generation in readers if generation.uncached > 1]
        counts = self._prefill_counts(prefills, scored_tokens)
        return [
            Chunk(each, each.table.length, each.table.length + count, twins[each])
            for each in readers
            if (count := counts.get(each, 1))
        ]

    def reserve_drafts(self, chunk: Chunk, drafts: list[int]) -> None:
        """Give the chunk its drafts, unless the cache lacks the room. They are not worth a preemption."""
        if self.blocks.grow(chunk.generation.table, chunk.end + len(drafts)):
            chunk.drafts = drafts

    def advance(self, generation: Generation, length: int) -> None:
        """Note that the model has read the sequence up to `length`, which other sequences may now reuse."""
        request, start = generation.request, generation.table.length
        request.progress.count_reading(start, length, len(request.prompt_ids))
        self.blocks.extend(generation.table, generation.token_ids, length)

    def remove(self, generation: Generation) -> None:
        group = generation.request.group
        if generation in self.running:
            self.running.remove(generation)
            self._shares[group] -= 1
            if not self._shares[group]:
                del self._shares[group]
        elif generation in self._queues.get(group, ()):
            self._dequeue(generation)
        self.blocks.release(generation.table)

    def clear(self) -> None:
        self._queues.clear()
        self.running.clear()
        self._shares.clear()
        self.blocks.clear()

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
        return is_full or not self.blocks.has_room(len(self._next().token_ids))

    def _preempt(self) -> Generation:
        """Send back the newest sequence of the group that has the most."""
        victim = max(reversed(self.running), key=lambda generation: self._shares[generation.request.group])
        self.remove(victim)
        self.enqueue([victim], first=True)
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

    def _twins(self) -> dict[Generation, list[Generation]]:
        """A request's sequences that have the same tokens, under the first of them. The model reads only that one."""
        found: dict[Hashable, list[Generation]] = {}
        for generation in self.running:
            request = generation.request
            key: Hashable = generation
            if sequence_count(request.params) > 1 and not request.is_slow:
                key = (request.id, *generation.token_ids[len(request.prompt_ids) :])
            found.setdefault(key, []).append(generation)
        return {first: others for first, *others in found.values()}

    def _reserve(self, generation: Generation) -> bool:
        return self.blocks.grow(generation.table, len(generation.token_ids))
