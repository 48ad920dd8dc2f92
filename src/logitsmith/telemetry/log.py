"""One run's records, kept in memory until the run ends so that they can be sent again to a sink that lost them."""

import logging
import math
import secrets
from array import array
from collections.abc import Sequence

import numpy as np

from logitsmith.telemetry.records import STATS, UNKNOWN, DetailedUpdate, Update, trace_of
from logitsmith.telemetry.target import Target, key_of

logger = logging.getLogger("logitsmith.telemetry")

_WIDTH = 1 + len(STATS)
UNMEASURED = (math.nan,) * len(STATS)


class Log:
    """The records of one run, which is one generation of one choice. The lock of its `Telemetry` guards every field."""

    def __init__(self, target: Target, choice: int, start: int) -> None:
        self.target, self.choice = target, choice
        self.key = key_of(target.req_id, choice)
        self.start = self.end = start  # the output positions of the first record and of the next
        self.due: float | None = None  # once the run has finished, when its records must be stored
        self.superseded = self.abandoned = False
        self.dropped_by: set[object] = set()  # the writers that have stopped sending this log
        self.counted = 0  # how much of `lost` is already in `Losses.total`
        self._run = secrets.token_hex(8)
        self._furthest = start  # the largest `end` before any cut
        self._values = array("d")
        self._unmeasured: list[int] = []  # the positions of tokens that were committed without statistics

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def lost(self) -> int:
        """How many records are lost. If a writer dropped the log that is all of them: its sink may have restarted."""
        return len(self) if self.dropped_by else len(self._unmeasured)

    def append(self, token: int, stats: Sequence[float]) -> None:
        self._values.append(token)
        self._values.extend(stats)
        if stats is UNMEASURED:
            self._unmeasured.append(self.end)
        self.end += 1

    def cut(self, position: int) -> None:
        """Drop the records from `position` on."""
        self._furthest, self.start, self.end = max(self._furthest, self.end), min(self.start, position), position
        del self._values[len(self) * _WIDTH :]
        self._unmeasured = [earlier for earlier in self._unmeasured if earlier < position]

    def agreement(self, output: Sequence[int]) -> int:
        """The position up to which the records' tokens are those of `output`."""
        pairs = enumerate(zip(self._values[::_WIDTH], output[self.start :], strict=False), start=self.start)
        differing = (position for position, (logged, token) in pairs if logged not in (token, UNKNOWN))
        return next(differing, min(self.end, len(output)))

    def update(self, kept: int) -> Update:
        rows = np.frombuffer(self._values[kept * _WIDTH :])
        records = trace_of(self.target.req_id, self.choice, self.start + kept, rows)
        return DetailedUpdate(self._run, kept, records, self.target.flags, self.end < self._furthest, self.superseded)


class Losses:
    """Counts lost records, and reports each cause once."""

    def __init__(self) -> None:
        self.total = 0
        self._reported: set[str] = set()

    def count(self, log: Log) -> None:
        if (more := log.lost - log.counted) > 0:
            self.total += more
            log.counted += more

    def report(self, log: Log, cause: str) -> None:
        if cause not in self._reported:
            self._reported.add(cause)
            logger.warning("telemetry of %r is lost: %s. Further such losses are only counted.", log.key, cause)
