"""`Telemetry`: the sinks that a sampler writes to, and how long it waits for them."""

import weakref
from collections.abc import Sequence
from typing import Self

from logitsmith import defaults
from logitsmith.telemetry.records import Sink
from logitsmith.telemetry.store import LogStore

_MAX_DEADLINE_SECONDS = 3600


class Telemetry:
    """Writes the records of every request that has a `req_id` to all of `sinks`, each on its own thread.

    A finished request waits at most `deadline` seconds for them. A sink that falls `max_queued` records behind loses
    the runs that do not fit. Several samplers may share one. It closes at the end of a `with` block, or at exit.
    """

    def __init__(self, *sinks: Sink, deadline: float = defaults.TELEMETRY_DEADLINE, max_queued: int = 2**20) -> None:
        _check(sinks, deadline, max_queued)
        self.logs = LogStore(sinks, deadline, max_queued)  # for `Sampler`, and not public
        self._close = weakref.finalize(self, self.logs.close)

    @property
    def lost(self) -> int:
        """How many records have been lost so far."""
        return self.logs.losses.total

    def close(self) -> None:
        """Write what is queued, within the deadline, and close the sinks."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check(sinks: Sequence[Sink], deadline: float, max_queued: int) -> None:
    if not sinks or not all(hasattr(sink, "write") and hasattr(sink, "close") for sink in sinks):
        raise TypeError("Telemetry takes one or more sinks, as in Telemetry(ValkeySink(url), JsonLinesSink(path))")
    if not 0 < deadline <= _MAX_DEADLINE_SECONDS:
        raise ValueError(f"deadline: must be above 0 and at most {_MAX_DEADLINE_SECONDS} seconds, got {deadline!r}")
    if max_queued < 1:
        raise ValueError(f"max_queued: must be at least 1, got {max_queued!r}")
