"""The clients' side of the engine loop: the bounded queue, and the way from the engine to each request's stream."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from logitsmith.engine import Delta, Engine, Request
from logitsmith.params import SamplingParams
from logitsmith.params.sampling import sequence_count
from logitsmith.server.openai.errors import ApiError
from logitsmith.server.runtime.cores import Cores
from logitsmith.server.runtime.memory import Account
from logitsmith.server.runtime.stream import Stream
from logitsmith.server.runtime.worker import Worker

logger = logging.getLogger("logitsmith")

_SMALL_PLACES = 4
_SMALL_LOGPROBS = 20  # the most that OpenAI's API gives
_SEARCH_SIZES = {"best_of": "samples", "beam": "width", "smc": "particles"}


@dataclass(slots=True)
class _Places:
    """One HTTP request's share of the queue."""

    count: int  # one for each sequence, of which a search may have more than it has choices
    choices: int
    is_small: bool
    requests: Sequence[Request] = ()  # while they are in the engine


class EngineLoop:
    """Joins the event loop to the engine's thread.

    Call `run` on the engine's thread, `stop` on any, and every other method on the event loop.
    """

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine = engine
        self.capacity = capacity  # in sequences: running, waiting, or finished and not yet written
        self.load = 0  # how many of those places are taken
        self.error: ApiError | None = None  # why no request is taken any more
        self.cores = Cores()
        self._small_load = 0
        self._worker = Worker(engine, self.cores)
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._places: dict[Stream, _Places] = {}
        self._routes: dict[Hashable, tuple[Stream, int]] = {}

    @property
    def unwritten(self) -> int:
        """How many choices have finished, in replies that are not yet written to their end."""
        return sum(places.choices - stream.unfinished for stream, places in self._places.items())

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

    def check(self, places: int = 0, *, is_small: bool = True) -> None:
        """Raise unless this many more places would be taken now.

        Small requests can always have a sixteenth of the capacity, on top of it if larger ones have taken it all.
        """
        if self.error:
            raise self.error.copy()
        is_assured = is_small and self._small_load + places <= self.capacity // 16
        if places and self.load + places > self.capacity and not is_assured:
            raise ApiError(429, "the server's queue is full; try again later", code="queue_full")

    def reserve(self, params: SamplingParams, prompts: int, account: Account, *, streamed: bool) -> Stream:
        """Places in the queue, taken before the work of tokenising. The caller must `release` them."""
        self._event_loop = asyncio.get_running_loop()
        count, logprobs = prompts * sequence_count(params), max(params.logprobs or 0, params.prompt_logprobs or 0)
        if count > self.capacity:
            raise _never_fits(params, count, self.capacity)
        is_small = count <= _SMALL_PLACES and logprobs <= _SMALL_LOGPROBS and not params.return_sampling_mask
        places = _Places(count, prompts * params.n, is_small)
        self.check(count, is_small=is_small)
        self._count(places, count)
        stream = Stream(params, places.choices, account, lambda: self._withdraw(places), streamed=streamed)
        self._places[stream] = places
        return stream

    def submit(self, stream: Stream, requests: Sequence[Request]) -> None:
        """Hand a stream's requests to the engine, and route their deltas back to it."""
        stream.check()
        self._places[stream].requests = requests
        self._routes.update((request.id, (stream, position)) for position, request in enumerate(requests))
        self._worker.submit(requests)

    def release(self, stream: Stream) -> None:
        """Free the places of a stream that has ended, once its reply is written or given up."""
        places = self._places.pop(stream)
        self._count(places, -places.count)

    def close(self, error: ApiError) -> None:
        """End every stream with `error`, and answer all later requests with it."""
        self.error = error
        for stream in self._places:
            stream.fail(error)

    def _count(self, places: _Places, change: int) -> None:
        self.load += change
        if places.is_small:
            self._small_load += change

    def _withdraw(self, places: _Places) -> None:
        """Take an ended stream's requests out of the engine, if any are still there."""
        request_ids, places.requests = [request.id for request in places.requests], ()
        for request_id in request_ids:
            del self._routes[request_id]
        self._worker.abort(request_ids)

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


def _never_fits(params: SamplingParams, count: int, capacity: int) -> ApiError:
    field = name = "n"
    if params.search and sequence_count(params) > params.n:
        field, name = "search", f"search.{_SEARCH_SIZES[params.search.method]}"
    return ApiError(400, f"{name}: must give at most {capacity:,} sequences over all prompts, got {count:,}", field)
