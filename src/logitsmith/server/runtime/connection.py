"""A connection that drops a client who has stopped reading, or stopped in its headers. uvicorn would wait for ever."""

import asyncio
import sys
from typing import Any

from fastapi import Request
from uvicorn.protocols.http.auto import AutoHTTPProtocol

_ABORT = "logitsmith.abort"
_CHECKS = 4  # of a stalled client's progress, in the time that it is allowed


def protocol_with(stall_seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's own HTTP protocol, which ends a connection that takes or gives no byte in `stall_seconds`."""

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
        def __init__(self, *, app_state: dict[str, Any], **options: Any) -> None:
            super().__init__(app_state=app_state | {_ABORT: self._abort_connection}, **options)
            self._stall_timer: asyncio.TimerHandle | None = None
            self._silence_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:
            self._stall_transport = transport
            transport.set_write_buffer_limits(high=1, low=0)  # so writing is paused whenever bytes are left unsent
            super().connection_made(transport)
            self._await_request()

        def data_received(self, data: bytes) -> None:
            self._stop_silence_timer()
            super().data_received(data)
            self._await_request()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._start_stall_timer(_unsent_bytes(self._stall_transport), _CHECKS)

        def resume_writing(self) -> None:
            self._stop_stall_timer()
            super().resume_writing()

        def connection_lost(self, error: Exception | None) -> None:
            self._stop_stall_timer()
            self._stop_silence_timer()
            super().connection_lost(error)

        def _await_request(self) -> None:
            """No handler watches the headers, or the rest of a refused body. Any byte ends uvicorn's own timer."""
            if self.cycle is None or self.cycle.response_complete:
                self._silence_timer = asyncio.get_running_loop().call_later(stall_seconds, self._stall_transport.close)

        def _stop_silence_timer(self) -> None:
            if self._silence_timer:
                self._silence_timer.cancel()

        def _start_stall_timer(self, unsent: int, checks_left: int) -> None:
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(stall_seconds / _CHECKS, self._check_progress, unsent, checks_left - 1)

        def _stop_stall_timer(self) -> None:
            if self._stall_timer:
                self._stall_timer.cancel()

        def _check_progress(self, before: int, checks_left: int) -> None:
            if (unsent := _unsent_bytes(self._stall_transport)) < before:
                self._start_stall_timer(unsent, _CHECKS)
            elif checks_left:
                self._start_stall_timer(unsent, checks_left)
            else:
                self._abort_connection()

        def _abort_connection(self) -> None:
            self._stall_transport.abort()  # `close` would wait for the unsent bytes

    return Protocol


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """Linux queues megabytes, and takes no more until a third has gone, so a slow reader shows only in that queue."""
    unsent = transport.get_write_buffer_size()
    if sys.platform == "linux":
        import fcntl
        import termios

        queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        unsent += int.from_bytes(queued, sys.byteorder)
    return unsent


def abort(request: Request) -> None:
    """Cut the request's connection, and drop what was not sent."""
    if cut := request.scope.get("state", {}).get(_ABORT):
        cut()
