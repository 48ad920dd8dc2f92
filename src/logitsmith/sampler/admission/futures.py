"""Futures for work that several callers wait for."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any


class SharedResult:
    """Gives each caller a future of its own. When every one of those has been cancelled, it calls `on_unwanted`."""

    def __init__(self, on_unwanted: Callable[[], None]) -> None:
        self._on_unwanted: Callable[[], None] | None = on_unwanted
        self._lock = threading.RLock()  # a finaliser may cancel a future on a thread that holds it
        self._waiting: set[Future[Any]] = set()
        self._outcome: tuple[Any, BaseException | None] | None = None
        self.is_unwanted = False

    def join(self) -> Future[Any] | None:
        """A new caller's future, or None if the others have already given the work up."""
        future: Future[Any] = Future()
        with self._lock:
            if self.is_unwanted:
                return None
            if self._outcome:
                complete(future, *self._outcome)
            else:
                self._waiting.add(future)
                future.add_done_callback(self._leave)
        return future

    def complete(self, result: Any, error: BaseException | None) -> None:
        """Only the first call counts, since the work and its deadline race."""
        with self._lock:
            self._outcome = self._outcome or (result, error)
            waiting, self._waiting, self._on_unwanted = self._waiting, set(), None
        for future in waiting:
            complete(future, *self._outcome)

    def _leave(self, future: Future[Any]) -> None:
        with self._lock:
            self._waiting.discard(future)
            if self._waiting or self._on_unwanted is None:
                return
            on_unwanted, self._on_unwanted, self.is_unwanted = self._on_unwanted, None, True
        on_unwanted()


def complete(future: Future[Any], result: Any = None, error: BaseException | None = None) -> Future[Any]:
    with contextlib.suppress(InvalidStateError):  # its caller has cancelled it
        future.set_exception(error) if error else future.set_result(result)
    return future
