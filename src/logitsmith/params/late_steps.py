"""Lets a step that is running late have the GIL to itself.

Reading, writing and preparation each rest between their turns, but not at the same moments. All at once they would
leave the engine, which must win the GIL back after each torch call, a fifth of the time.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SLACK_SECONDS = 0.02  # a step is late once it has taken this much longer than the CPU time of the step before
LONGEST_WAIT_SECONDS = 0.2  # in one step, since a plug-in can make a step last for any time


class LateSteps:
    def __init__(self) -> None:
        self._step: tuple[float, threading.Event] | None = None  # when it becomes late, and an event for its end
        self._cpu_seconds = 0.0  # of the last step, so that a large model's steps are not all late

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Put this around each of the engine's steps."""
        ended, cpu_began = threading.Event(), time.thread_time()
        self._step = time.monotonic() + self._cpu_seconds + SLACK_SECONDS, ended
        try:
            yield
        finally:
            self._step, self._cpu_seconds = None, time.thread_time() - cpu_began
            ended.set()

    def wait(self) -> None:
        """Slow work calls this between two turns. It returns at once unless a step is late."""
        if step := self._step:
            late_at, ended = step
            if 0 < (overdue := time.monotonic() - late_at) < LONGEST_WAIT_SECONDS:
                ended.wait(LONGEST_WAIT_SECONDS - overdue)


late_steps = LateSteps()  # one for the process, as the GIL is
