"""Bytes in and out: a bounded, strict JSON body; JSON replies; server-sent events."""

import codecs
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import pydantic_core
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from logitsmith.params import InvalidRequest, limits
from logitsmith.params.errors import refusal
from logitsmith.server.openai.errors import ApiError, client_gone, internal
from logitsmith.server.runtime.json_writer import blocks, encode, pieces

logger = logging.getLogger("logitsmith")


async def read_body(request: Request) -> bytes:
    """Refuses a body that is too large as soon as its header, or its length so far, says so."""
    _check_origin(request)
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            _check_size(len(body))
    except ClientDisconnect:
        raise client_gone() from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        value = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        _refuse_non_finite(body)
        raise InvalidRequest(f"the body must be valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("the body must be a JSON object")
    return value


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def long_json_response(value: Any) -> Response:
    """A reply of more than one block is written as the client reads it. Call this off the event loop."""
    rest = blocks(pieces(value))
    start = list(islice(rest, 2))
    if len(start) == 1:
        return Response(start[0], media_type="application/json")
    return StreamingResponse(chain(start, rest), media_type="application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


async def wait_for_disconnect(request: Request) -> None:
    """Returns when the client has gone. Its body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


class EventStream(StreamingResponse):
    """Sends the text of some events, then `[DONE]`. A failure ends them with an error event.

    `ended` is called however the response ends, with the error if there was one.
    """

    def __init__(self, texts: AsyncIterator[str], ended: Callable[[ApiError | None], None]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._events(texts), headers=headers, media_type="text/event-stream")
        self._ended = ended
        self._error: ApiError | None = client_gone()  # until the last event has been sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        except OSError:
            pass  # how newer ASGI servers say that the client has gone
        finally:
            self._ended(self._error)

    async def _events(self, texts: AsyncIterator[str]) -> AsyncIterator[str]:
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
        fields = pydantic_core.from_json(body)
    except ValueError:
        return
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if name.isidentifier() and _has_non_finite(value):
            raise refusal(name[:60], value, "must be finite, since JSON has no NaN or Infinity")


def _has_non_finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_non_finite, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not math.isfinite(value)
