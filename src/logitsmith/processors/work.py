"""What a built-in's `prepare` can ask of the thread pool that runs it. Outside that pool, nothing is limited."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from logitsmith.params.late_steps import late_steps
from logitsmith.params.turns import give_way, on_give_way

_Item = TypeVar("_Item")

_TRIAL_SECONDS = (0.1, 1.0, None)
_FIRST_TURN_SECONDS = 0.01  # most preparations need no more, and so never pause
_TURN_SECONDS = 0.004
_PAUSE_SECONDS = 0.004
_HANDOVER_SECONDS = 0.0005
_LONGEST_WAIT_SECONDS = 1.0
_PACED_ITEMS = 256
_turn = threading.Lock()  # held by the one thread whose turn it is to run a long loop


class Abandoned(Exception):
    """Nobody waits for this work any more."""


class TooSlow(Exception):
    """Work has outlasted its `trial_seconds`, and is to be begun again in a lane of slower work."""


class Work:
    """One run of one preparation. `attempt` counts the earlier runs that raised `TooSlow`."""

    def __init__(self, attempt: int) -> None:
        self.trial_seconds = _TRIAL_SECONDS[attempt]  # of CPU time, for work that can be cut short; None in the last
        self.has_proved_slow = attempt > 0
        self._is_abandoned = False
        self._interrupt: Callable[[], None] | None = None
        self._lock = threading.RLock()  # a finaliser may abandon the work on a thread that holds it
        self._turn_ends = 0.0
        self._has_turn = False

    def run(self, function: Callable[[], _Item]) -> _Item:
        earlier_work, earlier_pause = _current.set(self), on_give_way.set(self._pause_if_due)
        self._turn_ends = time.monotonic() + _FIRST_TURN_SECONDS
        try:
            return function()
        finally:
            self._end_turn()
            _current.reset(earlier_work)
            on_give_way.reset(earlier_pause)

    def abandon(self) -> None:
        """Make the work raise `Abandoned` as soon as it can. Any thread may call this."""
        with self._lock:
            self._is_abandoned = True
            if self._interrupt:
                self._interrupt()

    @contextmanager
    def waiting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Around a wait that needs no GIL, and that `interrupt` can cut short."""
        self._end_turn()
        try:
            with self._lock:
                self._check()
                self._interrupt = interrupt
            yield
        finally:
            with self._lock:
                self._interrupt = None
                self._check()

    def _pause_if_due(self) -> None:
        """Long loops take turns, and between two turns none of them runs. So the step loop has the GIL to itself.

        A step lets go of the GIL hundreds of times, and each time a busy thread would keep it for 5 ms.
        """
        self._check()
        if time.monotonic() < self._turn_ends:
            return
        time.sleep(_PAUSE_SECONDS)
        late_steps.wait()
        if self._has_turn:
            self._end_turn()
            time.sleep(_HANDOVER_SECONDS)  # lets a waiting thread take the lock first
        self._has_turn = _turn.acquire(timeout=_LONGEST_WAIT_SECONDS)  # its holder may be stuck in a host's tokenizer
        self._turn_ends = time.monotonic() + _TURN_SECONDS

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            _turn.release()

    def _check(self) -> None:
        if self._is_abandoned:
            raise Abandoned


_current: ContextVar[Work | None] = ContextVar("work", default=None)


def current_work() -> Work:
    return _current.get() or Work(len(_TRIAL_SECONDS) - 1)


def paced(items: Sequence[_Item]) -> Iterator[_Item]:
    """The items of a loop as long as the vocabulary, giving way now and then."""
    for start in range(0, len(items), _PACED_ITEMS):
        give_way()
        yield from items[start : start + _PACED_ITEMS]
