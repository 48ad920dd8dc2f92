"""The server's process: warm up, listen, step the engine, drain.

The engine keeps the main thread and HTTP gets a second one. The model was loaded on the main thread, so its OpenMP
team lives there; a second team would outnumber the cores, and OpenMP would then let both sleep between operations.
"""

import asyncio
import contextlib
import gc
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn

from logitsmith.engine import Engine
from logitsmith.server.app import create_app
from logitsmith.server.openai.errors import ApiError
from logitsmith.server.runtime.connection import protocol_with
from logitsmith.server.runtime.loop import EngineLoop
from logitsmith.server.runtime.service import Service
from logitsmith.server.runtime.worker import probe

_TICK_SECONDS = 0.1
# The engine lets go of the GIL in each of a step's thousand torch calls. While another thread writes a long reply, it
# waits this long to get it back each time, so Python's 5 ms would turn a step into seconds.
_SWITCH_SECONDS = 1e-4
_LAST_WRITE_SECONDS = 2  # after the drain, for the error events to reach clients that are still reading
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so they never send on one that is being closed


class Server(uvicorn.Server):
    def __init__(
        self,
        engine: Engine,
        *,
        model: str,
        capacity: int,
        api_key: str | None,
        request_memory_mib: int,
        stall_seconds: int,
        drain_seconds: int,
        access_log: bool,
    ) -> None:
        engine.sampler.warm_up(engine.model.dtype)
        probe(engine)
        self._loop = EngineLoop(engine, capacity)
        self._drain_seconds = drain_seconds
        self._ready: Callable[[], None] = lambda: None
        service = Service(
            self._loop, model, api_key, request_memory_mib=request_memory_mib, stall_seconds=stall_seconds
        )
        config = uvicorn.Config(
            create_app(service),
            http=protocol_with(stall_seconds),
            log_level="info" if access_log else "warning",
            access_log=access_log,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _LAST_WRITE_SECONDS,
        )
        super().__init__(config)

    def serve_until_signal(self, listener: socket.socket, ready: Callable[[], None]) -> bool:
        """Call this on the main thread. Returns whether the engine lived to the end."""
        self._ready = ready
        _allow_connections(self._loop.capacity + self.config.backlog)
        listener.listen(self.config.backlog)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # a full collection would walk all of torch's and transformers' objects, and stall every stream
        http = threading.Thread(target=self._run_http, args=[listener], name="logitsmith-http")
        http.start()
        survived = self._loop.run()
        http.join()  # if the engine has died, HTTP stays up so that /health can report it
        gc.unfreeze()
        return survived and self.started

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn stops listening and waits for the requests in flight. Those that outlast the drain get an error."""
        ending = asyncio.create_task(self._end_the_drain())
        await super().shutdown(sockets)
        if self.force_exit:  # a second Ctrl-C, after which uvicorn waits for nothing
            await ending
            await asyncio.sleep(_TICK_SECONDS)

    async def _end_the_drain(self) -> None:
        deadline = time.monotonic() + self._drain_seconds
        while time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(_TICK_SECONDS)
        self._loop.close(ApiError(503, "the server is shutting down", code="shutting_down"))

    def _run_http(self, listener: socket.socket) -> None:
        try:
            self.run([listener])
        finally:
            self._loop.stop()


def _allow_connections(count: int) -> None:
    """The usual limit of 1,024 open files is less than a full queue, so clients would hang before they got a 429."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:  # "unlimited" is negative
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
