"""Bytes in and out: a bounded, strict JSON body; JSON replies; server-sent events."""

import asyncio
import codecs
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from logitsmith.params import InvalidRequest, json_reader, limits
from logitsmith.params.errors import refusal
from logitsmith.params.turns import give_way
from logitsmith.server.openai.errors import ApiError, client_gone, internal
from logitsmith.server.runtime import costs
from logitsmith.server.runtime.json_writer import blocks, encode, pieces
from logitsmith.server.runtime.memory import Account
from logitsmith.server.runtime.threads import LARGE_BODY_BYTES, Threads

logger = logging.getLogger("logitsmith")


async def read_body(request: Request, account: Account, threads: Threads, stall_seconds: float) -> bytearray:
    """Refuses a body that is too large as soon as its header, or its length so far, says so.

    The account is charged for each piece as it comes, and at the end for all that parsing will make of them.
    """
    _check_origin(request)
    _check_size(int(request.headers.get("content-length", 0)))
    body, parsed_bytes = bytearray(), 0
    try:
        async with asyncio.timeout(stall_seconds) as timeout:
            async for piece in request.stream():
                timeout.reschedule(None)  # a rest is the server's delay, not the client's
                _check_size(len(body) + len(piece))
                account.take(2 * len(piece))
                body += piece
                parsed_bytes += costs.parsed(piece)
                if len(body) > LARGE_BODY_BYTES:
                    await threads.rest_after_piece()
                timeout.reschedule(asyncio.get_running_loop().time() + stall_seconds)
    except ClientDisconnect:
        raise client_gone() from None
    except TimeoutError:
        raise ApiError(408, f"no more of the body came for {stall_seconds:g} s", code="body_stalled") from None
    account.take(parsed_bytes)
    return body


def parse_object(data: bytearray) -> dict[str, Any]:
    body = bytes(data).removeprefix(codecs.BOM_UTF8)
    try:
        value = json_reader.parse(body, allow_inf_nan=False)
    except InvalidRequest:
        raise
    except ValueError as error:
        cause = str(error)
    else:
        if not isinstance(value, dict):
            raise InvalidRequest("the body must be a JSON object")
        return value
    _refuse_non_finite(body)
    raise InvalidRequest(f"the body must be JSON in UTF-8 ({cause})")


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


async def wait_for_disconnect(request: Request) -> None:
    """Returns when the client has gone. Its body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


class CountedResponse(StreamingResponse):
    """Takes each text only when the client has read the last. An `ApiError` from the texts cuts the response short.

    `ended` is called however the response ends, with the error if there was one.
    """

    media_type = "application/json"

    def __init__(
        self, texts: AsyncIterator[str], ended: Callable[[ApiError | None], None], headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(self._written(texts), headers=headers)
        self._ended = ended
        self._error: ApiError | None = client_gone()  # until the last text has been sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        except ApiError as error:
            self._error = error.copy()
        except OSError:
            pass  # how newer ASGI servers say that the client has gone
        finally:
            self._ended(self._error)

    async def _written(self, texts: AsyncIterator[str]) -> AsyncIterator[str]:
        async for text in texts:
            yield text
        self._error = None


class EventStream(CountedResponse):
    """Sends the text of some events, then `[DONE]`. A failure ends them with an error event."""

    media_type = "text/event-stream"

    def __init__(self, texts: AsyncIterator[str], ended: Callable[[ApiError | None], None]) -> None:
        super().__init__(texts, ended, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def _written(self, texts: AsyncIterator[str]) -> AsyncIterator[str]:
        error = None
        try:
            async for text in texts:
                yield text
        except ApiError as failure:
            error = failure.copy()
        except Exception:
            logger.exception("a stream failed")
            error = internal()
        yield (events([error.body]) if error else "") + "data: [DONE]\n\n"
        self._error = error


def events(values: Iterable[Any]) -> str:
    return "".join(f"data: {encode(value)}\n\n" for value in values)


def long_events(values: Iterable[Any]) -> Iterator[str]:
    """`events`, block by block."""
    return blocks(chain.from_iterable(chain(["data: "], pieces(value), ["\n\n"]) for value in values))


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise ApiError(413, f"the body must be at most {limits.MAX_BODY_BYTES:,} bytes", code="body_too_large")


def _check_origin(request: Request) -> None:
    """Any web page can post a form to a loopback port, but a browser sends JSON only if the server allows it."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and kind != "application/json":
        raise ApiError(415, "a request from a browser must have the Content-Type application/json")


def _refuse_non_finite(body: bytes) -> None:
    """Python's `json` writes NaN and Infinity without complaint, so say which field has one."""
    try:
        fields = json_reader.parse(body, allow_inf_nan=True)
    except ValueError:
        return
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if name.isidentifier() and _has_non_finite(value):
            raise refusal(name[:60], value, "must hold only finite numbers, since JSON has no NaN or Infinity")


def _has_non_finite(value: Any) -> bool:
    give_way()
    if isinstance(value, dict | list):
        return any(map(_has_non_finite, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not math.isfinite(value)
