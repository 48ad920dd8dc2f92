"""The logs of sequences that were removed from a sampler but not finished, as a preempted one is."""

from collections.abc import Hashable

from logitsmith.telemetry.log import Log

MAX_SUSPENDED = 4096


class SuspendedLogs:
    """A log is claimed under its request's id or, since some hosts give a returning request a new id, under its key."""

    def __init__(self) -> None:
        self._logs: dict[Hashable, Log] = {}  # by request id, oldest first
        self._owners: dict[str, Hashable] = {}  # the request id for each key

    def put(self, request_id: Hashable, log: Log) -> Log | None:
        """Returns the log that makes way for this one, if any."""
        evicted = self.take(request_id)
        if len(self._logs) >= MAX_SUSPENDED:
            evicted = self.take(next(iter(self._logs)))
        self._logs[request_id] = log
        if not log.superseded:
            self._owners[log.key] = request_id
        return evicted

    def claim(self, request_id: Hashable, key: str) -> Log | None:
        if (own := self._logs.get(request_id)) is not None and own.key == key:
            return self.take(request_id)
        return self.take(self._owners[key]) if key in self._owners else None

    def take(self, request_id: Hashable) -> Log | None:
        log = self._logs.pop(request_id, None)
        if log is not None and log.key in self._owners and self._owners[log.key] == request_id:
            del self._owners[log.key]
        return log
