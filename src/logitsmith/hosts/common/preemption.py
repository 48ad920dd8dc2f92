"""What a host must carry across a preemption, and how to find it again if the request comes back with no id."""

import dataclasses
import hashlib
from array import array
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, Self

from logitsmith.params import SamplingParams
from logitsmith.sampler import Snapshot

_DEFAULTS = SamplingParams()


def request_digest(params: SamplingParams, prompt: list[int]) -> bytes:
    return hashlib.sha256(params.model_dump_json().encode() + array("i", prompt).tobytes()).digest()


class Saved(NamedTuple):
    """Its size does not grow with the request's: the host brings the parameters and the tokens back itself."""

    stream: Snapshot  # of the random stream alone
    length: int  # of the output
    digest: bytes  # of the parameters, the prompt and the output
    error: str | None  # if the request has failed, and the host is being handed EOS for it

    @classmethod
    def of(cls, snapshot: Snapshot, request: bytes, error: str | None) -> Self:
        """`request` is the `request_digest`."""
        stream = dataclasses.replace(snapshot, params=_DEFAULTS, prompt_ids=array("i"), output_ids=array("i"))
        return cls(stream, len(snapshot.output_ids), _digest(request, snapshot.output_ids), error)


class RemovedRequests:
    """The latest requests that have left the batch, among which a returning one is known by its tokens."""

    def __init__(self, capacity: int) -> None:
        self._saved: deque[Saved] = deque(maxlen=capacity)  # newest first

    def add(self, saved: Saved) -> None:
        self._saved.appendleft(saved)

    def claim(self, request: bytes, output: list[int], rest: Iterable[Saved]) -> Saved | None:
        """The request that this one continues, if any. `rest` are requests that may have left unannounced."""
        tokens = array("i", output)
        # Normally the host has drawn one more token since the request's last step with us, so those are tried first.
        candidates = sorted((*self._saved, *rest), key=lambda each: abs(each.length + 1 - len(output)))
        best = next((each for each in candidates if each.digest == _digest(request, tokens[: each.length])), None)
        self._saved = deque((each for each in self._saved if each is not best), self._saved.maxlen)
        return best


def _digest(request: bytes, output: "array[int]") -> bytes:
    return hashlib.sha256(request + output.tobytes()).digest()
