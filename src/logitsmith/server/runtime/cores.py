"""Shares the cores between the model and the slow work beside it."""

import os
import time
from concurrent.futures import Future
from typing import Any

import torch

from logitsmith.sampler.admission.preparation import WORKERS

LINGER_SECONDS = 0.25  # slow reading and writing come in turns, and keep their core in the rests between those


class Cores:
    """Gives the model fewer threads while requests are slowly read, prepared or written, if no core is spare.

    Each of the model's operations waits for its slowest thread, so a grammar that compiles on one thread's core delays
    every thread. Streams are slowed less if the model leaves that core to the grammar.
    """

    def __init__(self) -> None:
        self._threads = torch.get_num_threads()
        self._cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._preparing: list[Future[Any]] = []
        self._working_until = 0.0

    def watch(self, preparation: Future[Any]) -> None:
        self._preparing.append(preparation)

    def note_slow_work(self) -> None:
        """Say that a turn of slow reading or writing has just ended. Any thread may call this."""
        self._working_until = time.monotonic() + LINGER_SECONDS

    def share(self) -> None:
        """Set the model's threads for the next step. Call it on the thread that steps."""
        self._preparing = [preparation for preparation in self._preparing if not preparation.done()]
        taken = min(len(self._preparing), WORKERS) + int(time.monotonic() < self._working_until)
        threads = max(1, min(self._threads, self._cores - taken)) if taken else self._threads
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
