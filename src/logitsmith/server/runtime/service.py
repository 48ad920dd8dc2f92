"""Handles one HTTP request: read, check, queue and reply. Its place in the queue is freed however it ends."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Callable

from fastapi import Request, Response

from logitsmith.engine import Delta
from logitsmith.params import InvalidRequest
from logitsmith.params.errors import brief
from logitsmith.server.openai.errors import ApiError, client_gone, internal
from logitsmith.server.openai.protocol import Body
from logitsmith.server.openai.replies import Reply
from logitsmith.server.openai.request_builder import RequestBuilder
from logitsmith.server.runtime import transport
from logitsmith.server.runtime.loop import EngineLoop, Stream
from logitsmith.server.runtime.metrics import Metrics

_QUICK_LOGPROBS = 2048  # few enough to write on the event loop


class Service:
    """What the routes share. It is `app.state.service`."""

    def __init__(self, loop: EngineLoop, model: str, api_key: str | None = None) -> None:
        self.loop = loop
        self.model = model
        self.vocabulary = loop.engine.sampler.vocabulary
        self.request_builder = RequestBuilder(loop.engine)
        self.metrics = Metrics(loop)
        self._api_key = api_key

    async def authorize(self, request: Request) -> None:
        """A dependency of every route that the API key guards."""
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode()):
            raise ApiError(401, "send the server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    def check_model(self, name: str | None) -> None:
        if name and name != self.model:
            message = f"model: this server has only {self.model!r}, got {brief(name)}"
            raise ApiError(404, message, "model", "model_not_found")

    async def answer(self, request: Request, body_type: type[Body], reply_type: Callable[..., Reply]) -> Response:
        """Serve a request whose body is a `body_type`, streamed or whole."""
        handler = _Handler(self, request)
        try:
            return await handler.run(body_type, reply_type)
        except (ApiError, InvalidRequest) as error:
            failure = handler.reworded(error)
            handler.end(failure)
            return transport.error_response(failure)
        except BaseException:
            handler.end(internal())
            raise


class _Handler:
    """The state of one HTTP request, from its arrival to the end of its reply."""

    def __init__(self, service: Service, request: Request) -> None:
        self._service, self._request = service, request
        self._began = time.perf_counter()
        self._body: Body | None = None
        self._stream: Stream | None = None
        self._disconnect_task: asyncio.Task[None] | None = None

    async def run(self, body_type: type[Body], reply_type: Callable[..., Reply]) -> Response:
        self._service.loop.check(1)
        data = await transport.read_body(self._request)
        reply = await asyncio.to_thread(self._parse, data, body_type, reply_type)
        stream = await self._start(reply)
        await stream.wait()  # no status is sent before the first token, so a late refusal is still a 400
        self._service.metrics.first_token(time.perf_counter() - self._began)
        if reply.body.stream:
            return transport.EventStream(self._chunks(reply, stream), self.end)
        deltas = [delta async for batch in stream for delta in batch]
        response = await asyncio.to_thread(_whole, reply, deltas)
        self.end(None)
        return response

    def end(self, error: ApiError | None) -> None:
        if self._disconnect_task:
            self._disconnect_task.cancel()
        if self._stream:
            self._stream.close()
        self._service.metrics.ended(error.status if error else 200, time.perf_counter() - self._began)

    def reworded(self, error: ApiError | InvalidRequest) -> ApiError:
        error = ApiError.from_refusal(error) if isinstance(error, InvalidRequest) else error
        message, param = self._body.reworded(str(error), error.param) if self._body else (str(error), error.param)
        return ApiError(error.status, message, param, error.code)

    def _parse(self, data: bytes, body_type: type[Body], reply_type: Callable[..., Reply]) -> Reply:
        self._body = body = body_type.parse(transport.parse_object(data))
        self._service.check_model(body.model)
        return reply_type(body, self._service.model, self._service.vocabulary)

    async def _start(self, reply: Reply) -> Stream:
        self._stream = stream = self._service.loop.reserve(len(reply.prompts) * reply.body.params.n)
        self._disconnect_task = asyncio.create_task(self._fail_on_disconnect(stream))
        reply.requests = await asyncio.to_thread(
            self._service.request_builder.requests, reply.body, reply.prompts, reply.id
        )
        stream.start(reply.requests)
        return stream

    async def _fail_on_disconnect(self, stream: Stream) -> None:
        await transport.wait_for_disconnect(self._request)
        stream.fail(client_gone())

    async def _chunks(self, reply: Reply, stream: Stream) -> AsyncIterator[str]:
        async for deltas in stream:
            if _is_quick(reply, deltas):
                yield transport.events(reply.chunks(deltas))
                continue
            blocks = transport.long_events(reply.chunks(deltas))
            while block := await asyncio.to_thread(next, blocks, ""):
                if self._disconnect_task and self._disconnect_task.done():
                    raise client_gone()
                yield block
        if closing := reply.closing_chunks():
            yield transport.events(closing)


def _is_quick(reply: Reply, deltas: list[Delta]) -> bool:
    logprobs = len(deltas) * (reply.body.params.logprobs or 0)
    return logprobs <= _QUICK_LOGPROBS and not any(delta.prompt_details for delta in deltas)


def _whole(reply: Reply, deltas: list[Delta]) -> Response:
    return transport.long_json_response(reply.whole(deltas))
