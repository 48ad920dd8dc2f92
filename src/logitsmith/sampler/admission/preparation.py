"""Slow preparation, off the step loop: a bounded pool, a deadline and a bounded cache."""

import contextlib
import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any

from logitsmith.contracts import Vocabulary
from logitsmith.params import limits
from logitsmith.registry.registry import Use
from logitsmith.sampler.admission.footprint import approximate_bytes, spelled_out
from logitsmith.sampler.failures import refusal_by

WORKERS = 2
MAX_THREADS = 8  # work cannot be cancelled, so a worker that is past its deadline is replaced, up to this many in all
CACHE_SIZE = 128
CACHE_BYTES = 256 * 2**20


@dataclass(slots=True, eq=False)
class _Job:
    key: Hashable
    use: Use
    config_bytes: int
    deadline: float
    future: Future[Any] = field(default_factory=Future)
    running: bool = False
    late: bool = False  # past its deadline: its request has been refused, though the work may still run


class Preparer:
    """Runs `Processor.prepare` once for each distinct config. Any thread may call it."""

    def __init__(self, vocabulary: Vocabulary, seconds: float = limits.PREPARE_SECONDS) -> None:
        self._vocabulary = vocabulary
        self._seconds = seconds
        self._changed = threading.Condition()
        self._cache: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()  # each result, and its size
        self._jobs: dict[Hashable, _Job] = {}  # waiting or running, oldest first
        self._workers = 0
        self._watching = False

    def start(self, use: Use) -> Future[Any]:
        """The future result. It ends in InvalidRequest if preparation raises or outlasts the deadline.

        A failure is not cached, but work that is still running past its deadline is not begun a second time.
        """
        spelling = spelled_out(use.config)
        key = object() if spelling is None else (use.processor, hashlib.sha256(spelling).digest())
        job = _Job(key, use, len(spelling or b""), time.monotonic() + self._seconds)
        with self._changed:
            if key in self._cache:
                self._cache.move_to_end(key)
                job.future.set_result(self._cache[key][0])
            elif key not in self._jobs and len(self._jobs) >= limits.MAX_QUEUE:
                full = ValueError(f"{limits.MAX_QUEUE} preparations are waiting already; try again later")
                job.future.set_exception(refusal_by(use.processor, full))
            else:
                job = self._jobs.setdefault(key, job)
                self._start_threads()
        return job.future

    def _start_threads(self) -> None:
        """Start the threads that the jobs need; each ends when it has nothing to do."""
        late = sum(job.late for job in self._jobs.values())
        while self._workers < min(WORKERS + late, MAX_THREADS, len(self._jobs)):
            _spawn(self._work)
            self._workers += 1
        if not self._watching:
            _spawn(self._watch_deadlines)
            self._watching = True

    def _work(self) -> None:
        while job := self._next_job():
            result, size, failure = None, 0, None
            try:
                result = job.use.processor.prepare(job.use.config, self._vocabulary)
                size = job.config_bytes + _size(result, self._vocabulary)
            except BaseException as error:
                failure = refusal_by(job.use.processor, error)
            with self._changed:
                del self._jobs[job.key]
                if not failure and isinstance(job.key, tuple):  # a late result too, which serves a retry
                    self._keep(job.key, result, size)
                self._changed.notify()
            _complete(job.future, result, failure)

    def _next_job(self) -> _Job | None:
        with self._changed:
            busy = sum(job.running and not job.late for job in self._jobs.values())
            job = next((job for job in self._jobs.values() if not job.running), None)
            if job is None or busy >= WORKERS:
                self._workers -= 1
                return None
            job.running = True
            return job

    def _keep(self, key: Hashable, result: Any, size: int) -> None:
        if size <= CACHE_BYTES:
            self._cache[key] = (result, size)
        while len(self._cache) > CACHE_SIZE or sum(size for _, size in self._cache.values()) > CACHE_BYTES:
            self._cache.popitem(last=False)

    def _watch_deadlines(self) -> None:
        while job := self._next_late_job():
            late = TimeoutError(f"preparation took longer than the limit of {self._seconds:g} s")
            _complete(job.future, None, refusal_by(job.use.processor, late))

    def _next_late_job(self) -> _Job | None:
        """Wait until a job misses its deadline, or none is left that could."""
        with self._changed:
            while job := next((job for job in self._jobs.values() if not job.late), None):
                if (left := job.deadline - time.monotonic()) <= 0:
                    job.late = True
                    if not job.running:
                        del self._jobs[job.key]
                    self._start_threads()
                    return job
                self._changed.wait(left)
            self._watching = False
            return None


def _spawn(work: Any) -> None:
    # A daemon, unlike ThreadPoolExecutor's threads: work that cannot be cancelled must not hold up an exit.
    threading.Thread(target=work, name="logitsmith-prepare", daemon=True).start()


def _size(result: Any, vocabulary: Vocabulary) -> int:
    try:
        return approximate_bytes(result, vocabulary)
    except Exception:  # measuring reads the result's attributes, and must not fail work that succeeded
        return 0


def has_failed(future: Future[Any]) -> bool:
    return future.done() and future.exception() is not None


def when_all(futures: Sequence[Future[Any]]) -> Future[None]:
    """Done when all are, or failed as soon as one fails. Cancelling it leaves the shared work alone."""
    combined: Future[None] = Future()

    def check(done: Future[Any]) -> None:
        if has_failed(done) or all(future.done() for future in futures):
            errors = [future.exception() for future in futures if has_failed(future)]
            _complete(combined, None, errors[0] if errors else None)

    if not futures:
        combined.set_result(None)
    for future in futures:
        future.add_done_callback(check)
    return combined


def _complete(future: Future[Any], result: Any, error: BaseException | None) -> None:
    with contextlib.suppress(InvalidStateError):  # the work and its deadline race, and the first wins
        future.set_exception(error) if error else future.set_result(result)
