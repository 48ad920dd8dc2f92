"""What a host must carry across a preemption, and how to find it again if the request comes back with no id."""

import dataclasses
import hashlib
import pickle
from array import array
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, Self

from logitsmith.params import SamplingParams
from logitsmith.sampler import Snapshot

_DEFAULTS = SamplingParams()
# A request cannot go on without its records, so those that have some are kept for far longer than the others.
MAX_WITH_RECORDS, MAX_RECORD_BYTES = 4096, 64 * 2**20


def request_digest(params: SamplingParams, prompt: list[int]) -> bytes:
    return hashlib.sha256(params.model_dump_json().encode() + array("i", prompt).tobytes()).digest()


class Saved(NamedTuple):
    """Only its records grow with the request: the host brings the parameters and the tokens back itself."""

    stream: Snapshot  # of the random stream and the records alone
    length: int  # of the output
    digest: bytes  # of the parameters, the prompt and the output
    error: str | None  # if the request has failed, and the host is being handed EOS for it
    next_ids: list[int] | None  # if it has records: the only tokens that can follow without a gap in them

    @classmethod
    def of(cls, snapshot: Snapshot, request: bytes, error: str | None) -> Self:
        """`request` is the `request_digest`."""
        stream = dataclasses.replace(snapshot, params=_DEFAULTS, prompt_ids=array("i"), output_ids=array("i"))
        next_ids = snapshot.uncommitted_ids if snapshot.records else None
        return cls(stream, len(snapshot.output_ids), _digest(request, snapshot.output_ids), error, next_ids)

    def leads_to(self, request: bytes, output: "array[int]") -> bool:
        if (added := len(output) - self.length) < 0:
            return False
        if (drawn := self.next_ids) is not None and (added > len(drawn) or [*output[self.length :]] != drawn[:added]):
            return False  # as for a twin with the same past, which then drew another token
        return self.digest == _digest(request, output[: self.length])


class RemovedRequests:
    """The latest requests that have left the batch, among which a returning one is known by its tokens."""

    def __init__(self, capacity: int) -> None:
        self._saved: deque[Saved] = deque(maxlen=capacity)  # newest first
        self._with_records: dict[int, tuple[Saved, int]] = {}  # by identity, oldest first, each with its size
        self._record_bytes = 0

    def add(self, saved: Saved) -> None:
        if saved.next_ids is None:
            self._saved.appendleft(saved)
            return
        size = len(pickle.dumps(saved.stream))
        self._with_records[id(saved)] = saved, size
        self._record_bytes += size
        while len(self._with_records) > MAX_WITH_RECORDS or self._record_bytes > MAX_RECORD_BYTES:
            self._record_bytes -= self._with_records.pop(next(iter(self._with_records)))[1]

    def claim(self, request: bytes, output: list[int], rest: Iterable[Saved]) -> Saved | None:
        """The request that this one continues, if any. `rest` are requests that may have left unannounced."""
        tokens = array("i", output)
        # Normally the host has drawn one more token since the request's last step with us, so those are tried first.
        with_records = (saved for saved, _ in reversed(self._with_records.values()))
        candidates = sorted((*self._saved, *with_records, *rest), key=lambda each: abs(each.length + 1 - len(output)))
        best = next((each for each in candidates if each.leads_to(request, tokens)), None)
        self._saved = deque((each for each in self._saved if each is not best), self._saved.maxlen)
        self._record_bytes -= self._with_records.pop(id(best), (None, 0))[1]
        return best


def _digest(request: bytes, output: "array[int]") -> bytes:
    return hashlib.sha256(request + output.tobytes()).digest()
