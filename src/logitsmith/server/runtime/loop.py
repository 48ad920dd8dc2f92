"""The clients' side of the engine loop: the bounded queue, and a stream of deltas for each HTTP request."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from logitsmith.engine import Delta, Engine, Request
from logitsmith.engine.results import RefusedDelta
from logitsmith.server.openai.errors import ApiError
from logitsmith.server.runtime.worker import Worker

logger = logging.getLogger("logitsmith")


class Stream:
    """A place in the queue, and then the deltas of one HTTP request's prompts, as a list for each wake-up.

    A delta's `request_id` is its prompt's position. A choice that fails ends them all, with an `ApiError`.
    """

    def __init__(self, loop: "EngineLoop", choices: int) -> None:
        self.requests: Sequence[Request] = ()
        self.unfinished = choices
        self._loop = loop
        self._deltas: list[Delta] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()
        self._closed = False

    def start(self, requests: Sequence[Request]) -> None:
        if self._error:
            raise self._error.copy()
        self.requests = requests
        self._loop.submit(self)

    def fail(self, error: ApiError) -> None:
        """Close the stream. The reader gets the deltas so far, and then `error`."""
        if not self._closed:
            self._error = error
            self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.release(self)
            self._changed.set()

    async def wait(self) -> None:
        """Wait until there are deltas or the stream has closed. Raises its error once no deltas are left."""
        while not (self._deltas or self._closed):
            self._changed.clear()
            await self._changed.wait()
        if self._error and not self._deltas:
            raise self._error.copy()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        await self.wait()
        deltas, self._deltas = self._deltas, []
        if not deltas:
            raise StopAsyncIteration
        return deltas

    def push(self, delta: Delta) -> None:
        if delta.finish_reason in ("error", "abort"):
            self.fail(_failure(delta))
            return
        self._deltas.append(delta)
        self._changed.set()
        if delta.finish_reason:
            self.unfinished -= 1
            self._loop.load -= 1
            if not self.unfinished:
                self.close()


class EngineLoop:
    """Joins the event loop to the engine's thread.

    Call `run` on the engine's thread, `stop` on any, and every other method on the event loop.
    """

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine = engine
        self.capacity = capacity  # in choices, running and waiting
        self.load = 0  # how many of those places are taken
        self.error: ApiError | None = None  # why no request is taken any more
        self._worker = Worker(engine)
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._streams: set[Stream] = set()
        self._routes: dict[Hashable, tuple[Stream, int]] = {}

    def run(self) -> bool:
        """Step the engine until `stop`, or return False as soon as it has died."""
        try:
            self._worker.run(self._on_event_loop(self._deliver), self._on_event_loop(self._fail))
        except BaseException:
            logger.exception("the engine has died")
            self.error = ApiError(503, "the engine has died; the server's log has the cause", code="engine_dead")
            self._on_event_loop(self.close)(self.error)
            return False
        return True

    def stop(self) -> None:
        self._worker.stop()

    def check(self, choices: int = 0) -> None:
        """Raise unless this many more choices would be taken now."""
        if self.error:
            raise self.error.copy()
        if choices > self.capacity:
            message = f"n: the prompts times n must be at most {self.capacity:,}, got {choices:,}"
            raise ApiError(400, message, "n")
        if self.load + choices > self.capacity:
            raise ApiError(429, "the server's queue is full; try again later", code="queue_full")

    def reserve(self, choices: int) -> Stream:
        """A place in the queue, taken before the work of tokenising. The caller must close it."""
        self._event_loop = asyncio.get_running_loop()
        self.check(choices)
        self.load += choices
        self._streams.add(stream := Stream(self, choices))
        return stream

    def close(self, error: ApiError) -> None:
        """End every stream with `error`, and answer all later requests with it."""
        self.error = error
        for stream in list(self._streams):
            stream.fail(error)

    def submit(self, stream: Stream) -> None:
        """Hand a stream's requests to the engine, and route their deltas back to it."""
        self._routes.update((request.id, (stream, position)) for position, request in enumerate(stream.requests))
        self._worker.submit(stream.requests)

    def release(self, stream: Stream) -> None:
        """Free a closed stream's place in the queue, and abort its unfinished requests."""
        self._streams.remove(stream)
        self.load -= stream.unfinished
        for request in stream.requests:
            del self._routes[request.id]
        if stream.unfinished and stream.requests:
            self._worker.abort([request.id for request in stream.requests])

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if route := self._routes.get(delta.request_id):
                stream, delta.request_id = route
                stream.push(delta)

    def _fail(self, request_ids: list[Hashable]) -> None:
        for stream in {self._routes[request_id][0] for request_id in request_ids if request_id in self._routes}:
            stream.fail(ApiError(500, "a step of the engine failed; the server's log has the cause"))

    def _on_event_loop(self, action: Callable[[Any], None]) -> Callable[[Any], None]:
        """`action`, to be called on the engine's thread and run on the event loop."""

        def schedule(value: Any) -> None:
            if value and self._event_loop:
                with contextlib.suppress(RuntimeError):  # the event loop has closed, and nobody is listening
                    self._event_loop.call_soon_threadsafe(action, value)

        return schedule


def _failure(delta: Delta) -> ApiError:
    if isinstance(delta, RefusedDelta):
        return ApiError.from_refusal(delta.refusal)
    # Not a 5xx, which clients retry: the server is sound, and the same request would most likely fail again.
    return ApiError(422, delta.error or "the request was aborted", code="generation_failed")
