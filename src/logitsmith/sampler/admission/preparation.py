"""Runs each processor's `prepare` off the step loop, and keeps the results in a bounded cache."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.params import limits
from logitsmith.registry.registry import Use
from logitsmith.sampler.admission.footprint import approximate_bytes, spelled_out
from logitsmith.sampler.admission.futures import complete
from logitsmith.sampler.admission.lanes import Lanes, Task
from logitsmith.sampler.failures import refusal_by

WORKERS = 2  # in each lane
CACHE_SIZE = 128
CACHE_BYTES = 256 * 2**20


class Preparer:
    """Runs `Processor.prepare` once for each distinct config. Any thread may call it."""

    def __init__(self, vocabulary: Vocabulary, seconds: float = limits.PREPARE_SECONDS) -> None:
        self.lanes = Lanes(WORKERS)
        self._vocabulary = vocabulary
        self._seconds = seconds
        self._lock = threading.Lock()
        self._cache: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()  # each result, and its size

    def start(self, use: Use) -> Future[Any]:
        """The future result. It ends in InvalidRequest if preparation raises or outlasts the deadline.

        A failure is not cached. Cancelling the future ends the work, unless another caller waits for it too.
        """
        spelling = spelled_out(use.config)
        key: Any = None if spelling is None else (use.processor, hashlib.sha256(spelling).digest())
        if cached := self._cached(key):
            return complete(Future(), cached[0])
        size = len(spelling or b"")
        run, refusal = partial(self._prepare, use, key, size), partial(refusal_by, use.processor)
        return self.lanes.submit(Task(use.processor.name, size, key or object(), run, refusal, self._seconds))

    def _prepare(self, use: Use, key: Hashable, config_bytes: int) -> Any:
        if cached := self._cached(key):  # an equal job ended just as this one was submitted
            return cached[0]
        result = use.processor.prepare(use.config, self._vocabulary)
        if key is not None:  # a late result too, which serves a retry
            self._keep(key, result, config_bytes + _size(result, self._vocabulary))
        return result

    def _cached(self, key: Hashable) -> tuple[Any, int] | None:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _keep(self, key: Hashable, result: Any, size: int) -> None:
        with self._lock:
            if size <= CACHE_BYTES:
                self._cache[key] = (result, size)
            while len(self._cache) > CACHE_SIZE or sum(size for _, size in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)


def _size(result: Any, vocabulary: Vocabulary) -> int:
    try:
        return approximate_bytes(result, vocabulary)
    except Exception:  # measuring reads the result's attributes, and must not fail work that succeeded
        return 0
