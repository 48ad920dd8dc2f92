"""The threads that prepare requests. Jobs wait only for jobs of their own lane, so none waits for slower kinds."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from logitsmith.params import limits
from logitsmith.params.errors import Overloaded
from logitsmith.processors.work import Abandoned, TooSlow, Work
from logitsmith.sampler.admission.futures import SharedResult, complete

MAX_THREADS = 16  # in each lane; Python cannot end a thread, so one that is stuck keeps its place
QUICK_SECONDS = 0.25  # after this, a job in the lane of the smallest inputs has overstayed
SMALL_BYTES = 16 * 1024


class Task(NamedTuple):
    name: str  # of the processor; each has its own lanes
    size: int  # of the input, in bytes
    key: Hashable  # tasks with equal keys are run once
    run: Callable[[], Any]
    refusal: Callable[[BaseException], BaseException]  # restates what `run` raises
    seconds: float  # until its callers are refused, waiting included


@dataclass(slots=True, eq=False)
class _Job:
    task: Task
    size_class: int
    result: SharedResult = field(init=False)
    attempt: int = 0  # how many times it has raised `TooSlow`
    deadline: float = 0.0
    is_awaited: bool = True
    work: Work | None = None  # while it runs
    began: float = 0.0

    @property
    def lane(self) -> Hashable:
        """Once a job has been timed, that says more of its cost than its size does."""
        return self.task.name, self.attempt, None if self.attempt else self.size_class

    @property
    def overstays_at(self) -> float:
        """When it stops counting as one of its lane's workers."""
        return self.began + (QUICK_SECONDS if self.size_class == self.attempt == 0 else self.task.seconds)


class Lanes:
    """Any thread may call it. It has threads only while it has jobs."""

    def __init__(self, workers: int) -> None:
        self._workers = workers  # in each lane, not counting jobs that have overstayed
        self._changed = threading.Condition()
        self._jobs: dict[Hashable, _Job] = {}  # waiting or running, by key
        self._waiting: dict[Hashable, dict[_Job, None]] = defaultdict(dict)  # by lane, oldest first
        self._running: dict[Hashable, set[_Job]] = defaultdict(set)  # by lane
        self._is_watched = False

    def submit(self, task: Task) -> Future[Any]:
        """The caller's own future. Once all a task's futures are cancelled, it is dropped or told to end."""
        with self._changed:
            job = self._jobs.get(task.key)
            if job and (future := job.result.join()):
                return future
            if job is None:
                job = _Job(task, _size_class(task.size))
                if len(self._waiting[job.lane]) >= limits.MAX_QUEUE:
                    return complete(Future(), error=_overloaded(task, f"{limits.MAX_QUEUE} are waiting already"))
                self._jobs[task.key] = job
                self._waiting[job.lane][job] = None
            job.result, job.deadline = SharedResult(partial(self._drop_unwanted, job)), time.monotonic() + task.seconds
            job.is_awaited, future = True, job.result.join()
            assert future is not None
            self._dispatch()
            return future

    def _drop_unwanted(self, job: _Job) -> None:
        with self._changed:
            if job.result.is_unwanted:  # or else a new caller has come meanwhile
                self._drop(job)

    def _drop(self, job: _Job) -> None:
        """A running job stays known until it ends, so that work which cannot be ended is not begun a second time."""
        job.is_awaited = False
        if job.work:
            job.work.abandon()
        elif self._jobs.get(job.task.key) is job:
            del self._jobs[job.task.key], self._waiting[job.lane][job]
        self._changed.notify()

    def _dispatch(self) -> None:
        """Start each job that has room in its lane."""
        now = time.monotonic()
        for lane, waiting in self._waiting.items():
            running = self._running[lane]
            while waiting and self._has_room(running, now):
                job = next(iter(waiting))
                job.work, job.began = Work(job.attempt), now
                del waiting[job]
                running.add(job)
                _spawn(partial(self._run, job, job.work))
        if self._jobs and not self._is_watched:
            self._is_watched = True
            _spawn(self._watch)
        self._changed.notify()

    def _has_room(self, running: set[_Job], now: float) -> bool:
        return len(running) < MAX_THREADS and sum(now < job.overstays_at for job in running) < self._workers

    def _run(self, job: _Job, work: Work) -> None:
        result, error = None, None
        try:
            result = work.run(job.task.run)
        except BaseException as raised:
            error = raised
        with self._changed:
            self._running[job.lane].remove(job)
            job.work = None
            runs_again = isinstance(error, Abandoned | TooSlow) and job.is_awaited
            if runs_again:
                if isinstance(error, TooSlow):
                    job.attempt += 1
                self._waiting[job.lane][job] = None
            else:
                del self._jobs[job.task.key]
            self._dispatch()
        if not runs_again:
            job.result.complete(result, error and job.task.refusal(error))

    def _watch(self) -> None:
        while late := self._next_late():
            result, error = late
            result.complete(None, error)

    def _next_late(self) -> tuple[SharedResult, BaseException] | None:
        """Wait until a job misses its deadline, or none is left that could. Meanwhile, replace those that overstay."""
        with self._changed:
            while awaited := [job for job in list(self._jobs.values()) if job.is_awaited]:
                job, now = min(awaited, key=lambda job: job.deadline), time.monotonic()
                if job.deadline <= now:
                    error = _lateness(job, now)
                    self._drop(job)
                    return job.result, error
                self._dispatch()
                self._changed.wait(min(job.deadline - now, QUICK_SECONDS))
            self._is_watched = False
            return None


def _size_class(size: int) -> int:
    """0 up to `SMALL_BYTES`, and one more for each factor of 4."""
    return ((size // SMALL_BYTES).bit_length() + 1) // 2


def _lateness(job: _Job, now: float) -> BaseException:
    seconds = job.task.seconds
    if job.work and now - job.began > 0.75 * seconds:
        return job.task.refusal(TimeoutError(f"preparation took longer than the limit of {seconds:g} s"))
    return _overloaded(job.task, f"this one was not ready in {seconds:g} s")


def _overloaded(task: Task, detail: str) -> Overloaded:
    return Overloaded(f"too many requests are preparing {task.name}, and {detail}; try again later")


def _spawn(work: Callable[[], None]) -> None:
    # A daemon, unlike ThreadPoolExecutor's threads: work that cannot be ended must not hold up an exit.
    threading.Thread(target=work, name="logitsmith-prepare", daemon=True).start()
