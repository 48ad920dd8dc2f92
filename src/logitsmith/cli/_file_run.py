"""Running a file of requests: each result is written as it finishes, so that a rerun continues."""

import sys
from collections import deque
from collections.abc import Callable, Hashable

from logitsmith.cli._jobs import Job, JobBuilder
from logitsmith.cli._options import SEARCH_NOT_LOGGED
from logitsmith.cli._progress import Bars
from logitsmith.cli._request_file import RequestLine
from logitsmith.cli._result_file import ResultFile
from logitsmith.cli._rows import BadLine, Place
from logitsmith.cli._terminal import report, write_json
from logitsmith.engine import Delta, Engine
from logitsmith.params import InvalidRequest


class FileRun:
    def __init__(self, lines: list[RequestLine | BadLine], output: ResultFile | None, model: str) -> None:
        self._output, self._model = output, model
        self._write = output.write if output else write_json
        self._total = len(lines)
        self._queue: deque[RequestLine] = deque()
        self._running: dict[Hashable, Job] = {}  # by the id of each of its requests
        self._succeeded = self._failed = 0
        self._has_warned = False
        earlier = dict(output.earlier) if output else {}
        for line in lines:
            if isinstance(line, BadLine):
                self._fail(line.place, line.problem)
            elif line.key not in earlier:
                self._queue.append(line)
            elif earlier.pop(line.key):
                self._succeeded += 1
            else:
                self._fail(line.place, "failed in an earlier run; delete its result to try it again")
        self._resumed = self._succeeded
        if output and earlier:
            others = f"{len(earlier)} results of other lines or settings"
            report(f"{output.path} also holds {others}, which stay as they are")

    def run(self, load: Callable[[], Engine], window: int) -> bool:
        """Run what is left, with `window` requests queued ahead. Returns whether every line succeeded."""
        try:
            if self._queue:
                self._run_queue(load(), window)
        except KeyboardInterrupt:
            advice = "; run the same command to continue" if self._output else ""
            report(f"interrupted: {self._summary()}{advice}")
            raise
        report(self._summary())
        return not self._failed

    def _run_queue(self, engine: Engine, window: int) -> None:
        builder = JobBuilder(engine, self._model)
        shown = sys.stderr.isatty() and (self._output is not None or not sys.stdout.isatty())
        with Bars(shown=shown, requests=self._total, done=self._succeeded + self._failed) as bars:
            while self._queue or self._running:
                while self._queue and engine.counts().waiting < window:
                    self._submit(engine, builder, self._queue.popleft())
                for delta in engine.step():
                    self._collect(delta)
                bars.show_requests(self._succeeded + self._failed)
                bars.show_searches(request for job in set(self._running.values()) for request in job.requests)

    def _submit(self, engine: Engine, builder: JobBuilder, line: RequestLine) -> None:
        try:
            job = builder.job(line)
        except InvalidRequest as error:
            self._fail(line.place, str(error))
            return
        if engine.sampler.telemetry and job.requests[0].params.search and not self._has_warned:
            report(SEARCH_NOT_LOGGED)
            self._has_warned = True
        for request in job.requests:
            engine.submit(request)
            self._running[request.id] = job

    def _collect(self, delta: Delta) -> None:
        job = self._running[delta.request_id]
        job.add(delta)
        if job.unfinished:
            return
        for request in job.requests:
            del self._running[request.id]
        if not job.refusal:  # a refused line has no result, so that it runs once it is put right
            self._write(job.record())
        if job.error:
            self._fail(job.line.place, job.error)
        else:
            self._succeeded += 1

    def _fail(self, place: Place, problem: str) -> None:
        self._failed += 1
        report(f"{place}: {problem}")

    def _summary(self) -> str:
        earlier = f" ({self._resumed} in an earlier run)" if self._resumed else ""
        failed = f", {self._failed} failed" if self._failed else ""
        return f"{self._succeeded} of {self._total} requests done{earlier}{failed}"
