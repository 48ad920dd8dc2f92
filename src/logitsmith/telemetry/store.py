"""The logs that samplers are writing, and the writers that carry their records to the sinks."""

import math
import threading
import time
import weakref
from collections.abc import Iterable, Sequence

from logitsmith.telemetry.log import UNMEASURED, Log, Losses
from logitsmith.telemetry.records import Sink
from logitsmith.telemetry.target import Target
from logitsmith.telemetry.writer import Writer

TokenStats = tuple[Log, int, Sequence[float]]  # a log, a token id and that token's STATS


class LogStore:
    """One lock guards the logs and the writers' queues, so any thread may call it."""

    def __init__(self, sinks: Sequence[Sink], deadline: float, max_queued: int) -> None:
        self.deadline, self.losses = deadline, Losses()
        self._lock = threading.Condition()
        self._writers = [Writer(sink, self._lock, self.losses, deadline, max_queued) for sink in sinks]
        self._newest = weakref.WeakValueDictionary[str, Log]()  # by key

    def open(self, target: Target, choice: int, start: int) -> Log:
        log = Log(target, choice, start)
        with self._lock:
            if (older := self._newest.get(log.key)) is not None:
                older.superseded = True
            self._newest[log.key] = log
            self._changed(log, 0)  # an earlier use of the key is cleared, even if no token follows
        return log

    def append(self, records: Iterable[TokenStats]) -> None:
        with self._lock:
            for log, token, stats in records:
                log.append(token, stats)
                self._changed(log, len(log) - 1)
                if stats is UNMEASURED:
                    self.losses.report(log, "a token was committed whose logits no step had seen")
                self.losses.count(log)

    def cut(self, log: Log, position: int) -> None:
        if position < log.end:
            with self._lock:
                log.cut(position)
                self._changed(log, len(log))

    def finish(self, log: Log) -> "Receipt":
        with self._lock:
            log.due = time.monotonic() + self.deadline
            self._changed(log, len(log))  # with nothing new too, so that a sink can check what it holds
            for writer in self._writers:
                writer.hurry()
        return Receipt(log, self._writers, self._lock)

    def abandon(self, log: Log | None) -> None:
        """Give a run that will never be finished one last deadline."""
        if log is not None:
            log.due, log.abandoned = time.monotonic() + self.deadline, True

    def flush(self) -> bool:
        """Wait up to the deadline for the sinks that are up. Returns whether every sink has stored everything."""
        with self._lock:
            awaited = {writer: writer.hurry() for writer in self._writers if writer.down_since is None}

            def late() -> list[Writer]:
                return [writer for writer, batch in awaited.items() if not writer.has_stored(batch)]

            self._lock.wait_for(lambda: all(writer.down_since for writer in late()), self.deadline)
            for writer in late():
                writer.complain()
            return all(writer.has_stored(awaited.get(writer, math.inf)) for writer in self._writers)

    def close(self) -> None:
        due = time.monotonic() + self.deadline
        with self._lock:
            for writer in self._writers:
                writer.stop()
        for writer in self._writers:
            writer.join(max(due - time.monotonic(), 0))
        with self._lock:
            for writer in self._writers:
                writer.drop_all()

    def _changed(self, log: Log, kept: int) -> None:
        """Tell each writer that the log's records are new from index `kept` on."""
        for writer in self._writers:
            writer.enqueue(log, kept)


class Receipt:
    """What became of a finished sequence's records."""

    def __init__(self, log: Log, writers: list[Writer], lock: threading.Condition) -> None:
        self._log, self._writers, self._lock = log, writers, lock

    def wait(self, timeout: float = math.inf) -> bool:
        """Whether the outcome is known, after at most `timeout` seconds. By the deadline it always is."""
        left = (self._log.due or 0) - time.monotonic()
        with self._lock:
            if not self._lock.wait_for(lambda: not self._unfinished_writers(), min(timeout, left)) and timeout < left:
                return False
            for writer in self._unfinished_writers():
                writer.complain()
                writer.drop(self._log)
            return True

    @property
    def lost(self) -> int:
        """How many of the records are not known to be stored: all of them until `wait` says otherwise."""
        with self._lock:
            return len(self._log) if self._unfinished_writers() else self._log.lost

    def _unfinished_writers(self) -> list[Writer]:
        return [writer for writer in self._writers if writer.owes(self._log)]
