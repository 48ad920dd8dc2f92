"""Runs parts against the clock, each in its own process: a fault on a GPU breaks all later calls in the same one."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import events
from benchmarks.gpu.events import Event

ROOT = Path(__file__).parents[2]
PASSED, FAILED, CRASHED, CUT_SHORT = "passed", "failed", "crashed", "cut short"
NO_TIME, NEEDS_CUDA, TOO_SLOW = "not run: no time was left", "not run: needs CUDA", "not run: slow in the interpreter"
_POLL_SECONDS = 0.05


class Part(NamedTuple):
    name: str
    arguments: Sequence[str]  # to Python
    budget: float  # seconds


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0.0
    events: Sequence[Event] = ()
    output: str = ""

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["kind"] == kind]


def run(parts: Sequence[Part], deadline: float, jobs: int, environment: Mapping[str, str]) -> Iterator[Result]:
    """Yield each part's result as it ends, all of them by `deadline`, a time on `time.monotonic`."""
    waiting, running = list(parts), list[_Process]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            while running or (waiting and time.monotonic() < deadline):
                if waiting and len(running) < jobs and time.monotonic() < deadline:
                    running.append(_Process(waiting.pop(0), deadline, environment, Path(folder, str(len(waiting)))))
                for process in [each for each in running if each.is_over]:
                    running.remove(process)
                    yield process.end()
                time.sleep(_POLL_SECONDS)
        finally:
            for process in running:
                process.kill()
    yield from (Result(part.name, NO_TIME) for part in waiting)


class _Process:
    def __init__(self, part: Part, deadline: float, environment: Mapping[str, str], stem: Path) -> None:
        self._name, self._start = part.name, time.monotonic()
        self._deadline = min(deadline, self._start + part.budget)
        self._events, self._output = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
        with self._output.open("wb") as output:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *part.arguments],
                cwd=ROOT,
                env={**environment, events.VARIABLE: str(self._events)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,  # so that the compilers that it starts are killed with it
            )

    @property
    def is_over(self) -> bool:
        return self._child.poll() is not None or time.monotonic() >= self._deadline

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may never end
            self._child.wait(0.5)

    def end(self) -> Result:
        status, seconds = self._child.poll(), time.monotonic() - self._start
        self.kill()
        said, output = events.read(self._events), self._output.read_text(encoding="utf-8", errors="replace")
        if status:
            output += f"\nEnded by signal {-status}." if status < 0 else f"\nExit status {status}."
        return Result(self._name, _verdict(status, said), seconds, said, output)


def _verdict(status: int | None, said: list[Event]) -> str:
    """A part passes only by doing all that it planned, and something."""
    kinds = [event["kind"] for event in said]
    planned = sum(event["count"] for event in said if event["kind"] == "planned")
    if status is None:
        return CUT_SHORT
    if "failed" in kinds and status in (0, 1):
        return FAILED
    return PASSED if status == 0 and 0 < planned == kinds.count("passed") else CRASHED
