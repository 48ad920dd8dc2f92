"""For a host that gives no request ids, and brings a preempted request back as if it were new."""

from collections import deque
from collections.abc import Iterable, Sequence

from logitsmith.params import SamplingParams
from logitsmith.sampler import Snapshot


class RemovedSequences:
    """The latest snapshots of sequences that have left, among which a returning request is known by its tokens."""

    def __init__(self, capacity: int) -> None:
        self._snapshots: deque[Snapshot] = deque(maxlen=capacity)  # newest first

    def add(self, snapshot: Snapshot) -> None:
        self._snapshots.appendleft(snapshot)

    def claim(
        self, params: SamplingParams, prompt: list[int], output: Sequence[int], others: Iterable[Snapshot]
    ) -> Snapshot | None:
        """The snapshot that this request continues. `others` are of sequences that may have left unannounced."""
        matches = [
            each
            for each in (*self._snapshots, *others)
            if each.output_ids.tolist() == output[: len(each.output_ids)]
            and each.prompt_ids.tolist() == prompt
            and each.params.model_dump() == params.model_dump()
        ]
        # The host drew one more token after the sequence's last step with us.
        best = min(matches, key=lambda each: abs(len(each.output_ids) + 1 - len(output)), default=None)
        self._snapshots = deque((each for each in self._snapshots if each is not best), self._snapshots.maxlen)
        return best
