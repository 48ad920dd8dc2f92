"""`Telemetry`: the sinks, and the runs that are being written to them."""

import math
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Self

from logitsmith import defaults
from logitsmith.telemetry.log import UNMEASURED, Log, Losses
from logitsmith.telemetry.records import Sink
from logitsmith.telemetry.target import Target
from logitsmith.telemetry.writer import Writer

_MAX_DEADLINE_SECONDS = 3600

Record = tuple[Log, int, Sequence[float]]  # a token id and its STATS


class Telemetry:
    """Writes the records of every request that has a `req_id` to all of `sinks`, each on its own thread.

    A finished request waits at most `deadline` seconds for them. A sink that falls `max_queued` records behind loses
    the runs that do not fit. Several samplers may share one. It closes at the end of a `with` block, or at exit.
    """

    def __init__(self, *sinks: Sink, deadline: float = defaults.TELEMETRY_DEADLINE, max_queued: int = 2**20) -> None:
        _check(sinks, deadline, max_queued)
        self._deadline = deadline
        self._lock, self._losses = threading.Condition(), Losses()
        self._writers = [Writer(sink, self._lock, self._losses, deadline, max_queued) for sink in sinks]
        self._newest = weakref.WeakValueDictionary[str, Log]()  # by key
        self._close = weakref.finalize(self, _close, self._writers, self._lock, deadline)

    @property
    def lost(self) -> int:
        """How many records have been lost so far."""
        return self._losses.total

    def close(self) -> None:
        """Write what is queued, within the deadline, and close the sinks."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, target: Target, choice: int, start: int) -> Log:
        log = Log(target, choice, start)
        with self._lock:
            if (older := self._newest.get(log.key)) is not None:
                older.superseded = True
            self._newest[log.key] = log
            self._changed(log, 0)  # an earlier use of the key is cleared, even if no token follows
        return log

    def _append(self, records: Iterable[Record]) -> None:
        with self._lock:
            for log, token, stats in records:
                log.append(token, stats)
                self._changed(log, len(log) - 1)
                if stats is UNMEASURED:
                    self._losses.report(log, "a token was committed whose logits no step had seen")
                self._losses.count(log)

    def _cut(self, log: Log, position: int) -> None:
        if position < log.end:
            with self._lock:
                log.cut(position)
                self._changed(log, len(log))

    def _finish(self, log: Log) -> "Receipt":
        with self._lock:
            log.due = time.monotonic() + self._deadline
            self._changed(log, len(log))  # with nothing new too, so that a sink can check what it holds
            for writer in self._writers:
                writer.hurry()
        return Receipt(self, log)

    def _abandon(self, log: Log | None) -> None:
        """Give a run that will never be finished one last deadline."""
        if log is not None:
            log.due, log.abandoned = time.monotonic() + self._deadline, True

    def _flush(self) -> bool:
        with self._lock:
            awaited = {writer: writer.hurry() for writer in self._writers if writer.down_since is None}

            def late() -> list[Writer]:
                return [writer for writer, batch in awaited.items() if not writer.has_stored(batch)]

            self._lock.wait_for(lambda: all(writer.down_since for writer in late()), self._deadline)
            for writer in late():
                writer.complain()
            return all(writer.has_stored(awaited.get(writer, math.inf)) for writer in self._writers)

    def _changed(self, log: Log, kept: int) -> None:
        for writer in self._writers:
            writer.enqueue(log, kept)


class Receipt:
    """What became of a finished sequence's records."""

    def __init__(self, telemetry: Telemetry, log: Log) -> None:
        self._telemetry, self._log = telemetry, log

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether the outcome is known, after at most `timeout` seconds. By the deadline it always is."""
        left = (self._log.due or 0) - time.monotonic()
        with self._telemetry._lock:
            if not self._telemetry._lock.wait_for(lambda: not self._owing(), min(timeout, left)) and timeout < left:
                return False
            for writer in self._owing():
                writer.complain()
                writer.drop(self._log)
            return True

    @property
    def lost(self) -> int:
        """How many of the records are not known to be stored: all of them until `wait` says otherwise."""
        with self._telemetry._lock:
            return len(self._log) if self._owing() else self._log.lost

    def _owing(self) -> list[Writer]:
        return [writer for writer in self._telemetry._writers if writer.owes(self._log)]


def _check(sinks: Sequence[Sink], deadline: float, max_queued: int) -> None:
    if not sinks or not all(hasattr(sink, "write") and hasattr(sink, "close") for sink in sinks):
        raise TypeError("Telemetry takes one or more sinks, as in Telemetry(ValkeySink(url), JsonLinesSink(path))")
    if not 0 < deadline <= _MAX_DEADLINE_SECONDS:
        raise ValueError(f"deadline: must be above 0 and at most {_MAX_DEADLINE_SECONDS} seconds, got {deadline!r}")
    if max_queued < 1:
        raise ValueError(f"max_queued: must be at least 1, got {max_queued!r}")


def _close(writers: list[Writer], lock: threading.Condition, deadline: float) -> None:
    due = time.monotonic() + deadline
    with lock:
        for writer in writers:
            writer.stop()
    for writer in writers:
        writer.join(max(due - time.monotonic(), 0))
    with lock:
        for writer in writers:
            writer.drop_all()
