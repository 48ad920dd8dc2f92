"""What a host must carry across a preemption, and how to find it again if the request comes back with no id."""

from array import array
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from logitsmith.params import SamplingParams
from logitsmith.sampler import Snapshot


class Saved(NamedTuple):
    snapshot: Snapshot
    error: str | None  # if the request has failed, and the host is being handed EOS for it

    def leads_to(self, params: SamplingParams, prompt: "array[int]", output: "array[int]") -> bool:
        own = self.snapshot
        same_tokens = own.prompt_ids == prompt and own.output_ids == output[: len(own.output_ids)]
        return same_tokens and own.params.model_dump() == params.model_dump()


class RemovedRequests:
    """The latest requests that have left the batch, among which a returning one is known by its tokens."""

    def __init__(self, capacity: int) -> None:
        self._saved: deque[Saved] = deque(maxlen=capacity)  # newest first

    def add(self, saved: Saved) -> None:
        self._saved.appendleft(saved)

    def claim(
        self, params: SamplingParams, prompt: list[int], output: list[int], rest: Iterable[Saved]
    ) -> Saved | None:
        """The request that this one continues, if any. `rest` are requests that may have left unannounced."""
        tokens = array("i", prompt), array("i", output)  # arrays compare far faster than lists convert
        # Normally the host has drawn one more token since the request's last step with us, so those are tried first.
        candidates = sorted(
            (*self._saved, *rest), key=lambda each: abs(len(each.snapshot.output_ids) + 1 - len(output))
        )
        best = next((each for each in candidates if each.leads_to(params, *tokens)), None)
        self._saved = deque((each for each in self._saved if each is not best), self._saved.maxlen)
        return best
