"""Running a file of requests: each result is written as it finishes, so that a rerun continues."""

import sys
from collections import deque
from collections.abc import Callable, Hashable

from logitsmith.cli._options import SEARCH_NOT_LOGGED, with_req_id
from logitsmith.cli._progress import Bars
from logitsmith.cli._request_file import BadLine, RequestLine
from logitsmith.cli._result_file import ResultFile, result_json
from logitsmith.cli._terminal import report, write_json
from logitsmith.engine import Delta, Engine, Request, Result
from logitsmith.engine.results import RefusedDelta, add_delta, empty_result
from logitsmith.params import InvalidRequest


class FileRun:
    def __init__(self, lines: list[RequestLine | BadLine], output: ResultFile | None) -> None:
        self._output = output
        self._write = output.write if output else write_json
        self._total = len(lines)
        self._queue: deque[RequestLine] = deque()
        self._running: dict[Hashable, tuple[RequestLine, Request, Result]] = {}
        self._succeeded = self._failed = 0
        self._has_warned = False
        earlier = dict(output.earlier) if output else {}
        for line in lines:
            if isinstance(line, BadLine):
                self._fail(line.number, line.problem)
            elif line.key not in earlier:
                self._queue.append(line)
            elif earlier.pop(line.key):
                self._succeeded += 1
            else:
                self._fail(line.number, "failed in an earlier run; delete its result to try it again")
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
        shown = sys.stderr.isatty() and (self._output is not None or not sys.stdout.isatty())
        with Bars(shown=shown, requests=self._total, done=self._succeeded + self._failed) as bars:
            while self._queue or self._running:
                while self._queue and engine.counts().waiting < window:
                    self._submit(engine, self._queue.popleft())
                for delta in engine.step():
                    self._collect(delta)
                bars.show_requests(self._succeeded + self._failed)
                bars.show_searches(request for _, request, _ in self._running.values())

    def _submit(self, engine: Engine, line: RequestLine) -> None:
        try:
            prompt, params = line.prompt_and_params()
            request = engine.request(prompt, with_req_id(params, line.key) if engine.sampler.telemetry else params)
        except InvalidRequest as error:
            self._fail(line.number, str(error))
        else:
            if engine.sampler.telemetry and params.search and not self._has_warned:
                report(SEARCH_NOT_LOGGED)
                self._has_warned = True
            engine.submit(request)
            self._running[request.id] = line, request, empty_result(request)

    def _collect(self, delta: Delta) -> None:
        line, request, result = self._running[delta.request_id]
        add_delta(result, delta)
        if not all(choice.finish_reason for choice in result.choices):
            return
        del self._running[delta.request_id]
        if not isinstance(delta, RefusedDelta):  # a refused line has no result, so that it runs once it is put right
            names = {"line": line.number, "id": line.fields.get("id"), "key": line.key}
            self._write(names | result_json(result, request.params))
        if error := next((choice.error for choice in result.choices if choice.error), None):
            self._fail(line.number, error)
        else:
            self._succeeded += 1

    def _fail(self, number: int, problem: str) -> None:
        self._failed += 1
        report(f"line {number}: {problem}")

    def _summary(self) -> str:
        earlier = f" ({self._resumed} in an earlier run)" if self._resumed else ""
        failed = f", {self._failed} failed" if self._failed else ""
        return f"{self._succeeded} of {self._total} requests done{earlier}{failed}"
