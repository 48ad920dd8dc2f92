"""The thread that feeds one sink."""

import threading
import time
from collections.abc import Mapping

from logitsmith.telemetry.log import Log, Losses, logger
from logitsmith.telemetry.records import Sink, Update

LINGER_SECONDS = 0.25  # records gather for this long unless someone is waiting; also the pause between retries


class Writer:
    """Sends changed logs to one sink, in batches, on a thread of its own.

    The queue maps each changed log to how many of its records the sink may keep; the rest are sent. So a rewind, a
    retry and a new record are queued alike, and any number of steps make one write. Call every method but `join` with
    `lock` held.
    """

    def __init__(self, sink: Sink, lock: threading.Condition, losses: Losses, deadline: float, capacity: int) -> None:
        self._sink, self._lock, self._losses = sink, lock, losses
        self._deadline, self._capacity = deadline, capacity
        self._queue: dict[Log, int] = {}
        self._sending: dict[Log, int] = {}
        self._size = 0  # records queued or being sent; too high after a rewind, until it is next counted
        self._batch = self._stored_batch = 0  # the numbers of the last batch taken, and of the last stored in full
        self._hurried = self._stopping = False
        self.down_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="logitsmith-telemetry", daemon=True)
        self._thread.start()

    def has_stored(self, batch: float) -> bool:
        return self._stored_batch >= batch or not (self._queue or self._sending)

    def owes(self, log: Log) -> bool:
        """Whether the log has records that the sink has yet to store."""
        return self not in log.dropped_by and (log in self._queue or log in self._sending)

    def enqueue(self, log: Log, kept: int) -> None:
        self._size += len(log) - kept
        if self._stopping:
            self._lose(log, "the telemetry is closed")
        elif self._size > self._capacity and self._overflows(len(log) - kept):
            self._lose(log, f"the queue for {self._sink} is full")
        elif self not in log.dropped_by:
            if not self._queue:
                self._lock.notify_all()
            self._queue[log] = min(kept, self._queue.get(log, kept))

    def hurry(self) -> int:
        """Send the queue now. Returns the number of the batch that completes all that has been queued."""
        if self._queue:
            self._hurried = True
            self._lock.notify_all()
        return self._batch + bool(self._queue)

    def drop(self, log: Log) -> None:
        self._queue.pop(log, None)
        log.dropped_by.add(self)
        self._losses.count(log)

    def drop_all(self) -> None:
        for log in self._queue | self._sending:
            self.complain()
            self.drop(log)

    def complain(self, cause: str = "") -> None:
        """Note that the sink is down or too slow. Only the start of an outage is logged."""
        if self.down_since is None:
            self.down_since = time.monotonic()
            cause = cause or f"no answer within {self._deadline:g} s"
            logger.warning("telemetry cannot reach %s: %s. Generation goes on; losses are counted.", self._sink, cause)

    def stop(self) -> None:
        self._stopping = True
        self._lock.notify_all()

    def join(self, timeout: float) -> None:
        if self._thread is not threading.current_thread():  # the garbage collector can run on any
            self._thread.join(timeout)

    def _lose(self, log: Log, cause: str) -> None:
        self.drop(log)
        self._losses.report(log, cause)

    def _overflows(self, newest: int) -> bool:
        self._size = self._count_records()
        return max(self._size, newest) > self._capacity

    def _count_records(self) -> int:
        return sum(max(len(log) - kept, 0) for log, kept in (self._queue | self._sending).items())

    def _run(self) -> None:
        while updates := self._take():
            began = time.monotonic()
            try:
                refused = dict(self._sink.write(updates) or {})
            except Exception as error:
                self._failed(f"{type(error).__name__}: {error}".rstrip(". "))
            else:
                self._stored(refused, time.monotonic() - began)
        self._sink.close()

    def _take(self) -> list[Update]:
        """The next batch; an empty one only when it is time to stop."""
        with self._lock:
            while not (self._queue and self._hurried) and not self._stopping:
                self._lock.wait_for(lambda: self._queue or self._stopping)
                self._lock.wait_for(lambda: self._hurried or self._stopping, LINGER_SECONDS)
                self._hurried = bool(self._queue)
            self._sending, self._queue, self._hurried = self._queue, {}, False
            self._batch += 1
            return [log.update(kept) for log, kept in self._sending.items()]

    def _stored(self, refused: Mapping[int, str], seconds: float) -> None:
        with self._lock:
            if self.down_since is not None and seconds < self._deadline:
                self.down_since = None
                logger.info("telemetry reaches %s again", self._sink)
            again = [
                log for i, log in enumerate(self._sending) if i in refused and self._should_resend(log, refused[i])
            ]
            if again:
                self._queue |= dict.fromkeys(again, 0)
                self.hurry()
            else:
                self._stored_batch = self._batch
            self._finish_batch()

    def _should_resend(self, log: Log, cause: str) -> bool:
        """Whether to send a log that the sink refused again, from its first record. A second refusal loses it."""
        if self in log.dropped_by or (log.abandoned and log.superseded):  # removed, and its key has been used again
            return False
        if not self._sending[log]:
            self._lose(log, cause)
        return self not in log.dropped_by

    def _failed(self, cause: str) -> None:
        """Queue the batch again. Once an outage is older than the deadline, replies wait for one attempt only."""
        with self._lock:
            self.complain(cause)
            now = time.monotonic()
            long_outage = now - (self.down_since or now) > self._deadline
            for log, kept in self._sending.items():
                if self._stopping or (log.due is not None and (long_outage or now > log.due)):
                    self.drop(log)
                elif self not in log.dropped_by:
                    self._queue[log] = min(kept, self._queue.get(log, kept))
            self._finish_batch()

    def _finish_batch(self) -> None:
        self._sending = {}
        self._size = self._count_records()
        self._lock.notify_all()
