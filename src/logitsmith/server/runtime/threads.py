"""The threads that read requests and write long replies. They share the GIL with the engine, so slow work takes turns.

The engine lets go of the GIL in each torch call, and must win it back from every thread that is busy. So only one slow
request is read at a time, and one long reply written, each in short turns with a rest between them.
"""

import asyncio
import contextvars
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

from logitsmith.params import InvalidRequest
from logitsmith.params.late_steps import late_steps
from logitsmith.params.turns import on_give_way
from logitsmith.server.openai.errors import ApiError, client_gone, overloaded
from logitsmith.server.runtime.cores import Cores

_Result = TypeVar("_Result")

LARGE_BODY_BYTES = 2**16  # a larger body is slow from the start
_QUICK_SECONDS = 0.025  # of CPU time, after which any other is too
_TURN_SECONDS = 0.01
_LONGEST_REST_SECONDS = 0.05
_QUICK_AT_ONCE = 2
_QUICK_PATIENCE_SECONDS = 0.1  # then a quick request starts regardless, since a plug-in's validator can hang
_LARGE_AT_ONCE = 16  # large bodies that take turns; others wait without a thread
SLOW_AT_ONCE = 48  # with those, all requests that take turns; others are refused, so that threads are left


class Threads:
    def __init__(self, engine_is_busy: Callable[[], bool], cores: Cores) -> None:
        self._engine_is_busy, self._cores = engine_is_busy, cores
        self._readers = ThreadPoolExecutor(SLOW_AT_ONCE + _LARGE_AT_ONCE + 8, "logitsmith-read")
        self._writer = ThreadPoolExecutor(1, "logitsmith-write")
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._quick = threading.Semaphore(_QUICK_AT_ONCE)
        self._turns = _Turns()
        self._receiving = asyncio.Lock()
        self._received_at = 0.0  # the event loop's CPU time at the last piece of a large body
        self._rest_lock = threading.Lock()
        self._rested_at = 0.0  # when the work so far will have been paid for with as much rest

    async def rest_after_piece(self) -> None:
        """Await this after each piece of a large body, which the event loop would otherwise take in without a pause.

        uvicorn reads the piece where it cannot be timed, so all that the loop has done since the last one is counted.
        """
        async with self._receiving:
            worked, self._received_at = time.thread_time() - self._received_at, time.thread_time()
            await asyncio.sleep(self._rest_due(min(worked, _TURN_SECONDS)))

    async def read(self, work: Callable[[], _Result], body_bytes: int, gone: threading.Event) -> _Result:
        """Run `work`, which ends at its next `give_way` once `gone` is set."""
        reading = _Reading(self._quick, self._turns, self._rest, gone)
        run, context = asyncio.get_running_loop().run_in_executor, contextvars.copy_context()
        if body_bytes <= LARGE_BODY_BYTES:
            return await run(self._readers, context.run, reading.run_quick, work)
        async with self._large:
            return await run(self._readers, context.run, reading.run_slow, work)

    async def write(self, blocks: Iterator[str]) -> AsyncIterator[str]:
        """`blocks`, each made only when it is asked for. Replies take turns, block by block."""
        while block := await asyncio.get_running_loop().run_in_executor(self._writer, self._next_block, blocks):
            yield block

    def _next_block(self, blocks: Iterator[str]) -> str:
        began = time.perf_counter()
        block = next(blocks, "")
        self._rest(time.perf_counter() - began)
        return block

    def _rest(self, worked: float) -> None:
        time.sleep(self._rest_due(worked))
        late_steps.wait()

    def _rest_due(self, worked: float) -> float:
        """Receiving, reading and writing share one allowance: half of the time, while the engine is busy."""
        if not self._engine_is_busy():
            return 0.0
        self._cores.note_slow_work()
        with self._rest_lock:
            now = time.perf_counter()
            self._rested_at = min(max(self._rested_at, now - worked) + 2 * worked, now + _LONGEST_REST_SECONDS)
            return max(self._rested_at - now, 0.0)


class _Turns:
    """A lock that is taken in order of arrival. A `threading.Lock` would go straight back to its last holder."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[threading.Event] = deque()  # the holder first

    def __len__(self) -> int:
        return len(self._queue)

    def acquire(self) -> None:
        turn = threading.Event()
        with self._lock:
            self._queue.append(turn)
            self._queue[0].set()
        turn.wait()

    def release(self) -> None:
        with self._lock:
            self._queue.popleft()
            if self._queue:
                self._queue[0].set()


class _Reading:
    """One request's work on a reader's thread: at once while it is quick, and in turns when it proves slow."""

    def __init__(
        self, quick: threading.Semaphore, turns: _Turns, rest: Callable[[float], None], gone: threading.Event
    ) -> None:
        self._quick, self._turns, self._rest, self._gone = quick, turns, rest, gone
        self._holds_quick = False
        self._quick_until = 0.0  # in the thread's CPU time
        self._turn_began: float | None = None
        self._interruption: ApiError | None = None

    def run_quick(self, work: Callable[[], _Result]) -> _Result:
        self._holds_quick = self._quick.acquire(timeout=_QUICK_PATIENCE_SECONDS)
        self._quick_until = time.thread_time() + _QUICK_SECONDS
        return self._run(work)

    def run_slow(self, work: Callable[[], _Result]) -> _Result:
        self._begin_turn()
        return self._run(work)

    def _run(self, work: Callable[[], _Result]) -> _Result:
        on_give_way.set(self._give_way)
        try:
            self._give_way()
            return work()
        except InvalidRequest:
            if self._interruption:  # what a processor's validator raises is restated as a fault of its config
                raise self._interruption.copy() from None
            raise
        finally:
            self._leave_quick()
            self._end_turn()

    def _give_way(self) -> None:
        if self._gone.is_set():
            self._interrupt(client_gone())
        if self._turn_began is not None:
            if time.perf_counter() - self._turn_began > _TURN_SECONDS:
                self._end_turn()
                self._begin_turn()
        elif time.thread_time() > self._quick_until:
            self._leave_quick()
            if len(self._turns) >= SLOW_AT_ONCE:
                self._interrupt(overloaded("too many requests that are slow to check are waiting"))
            self._begin_turn()

    def _interrupt(self, error: ApiError) -> NoReturn:
        self._interruption = error
        raise error.copy()

    def _begin_turn(self) -> None:
        self._turns.acquire()
        self._turn_began = time.perf_counter()

    def _end_turn(self) -> None:
        if self._turn_began is not None:
            self._rest(time.perf_counter() - self._turn_began)
            self._turn_began = None
            self._turns.release()

    def _leave_quick(self) -> None:
        if self._holds_quick:
            self._holds_quick = False
            self._quick.release()
