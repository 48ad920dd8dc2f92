"""Handles one HTTP request: read, check, queue and reply. Its places and its memory are freed however it ends."""

import asyncio
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING

from fastapi import Request, Response

from logitsmith.engine import Delta
from logitsmith.engine import Request as EngineRequest
from logitsmith.engine.results import abandon
from logitsmith.params import InvalidRequest
from logitsmith.params.turns import on_borrow
from logitsmith.server.openai.errors import ApiError, client_gone, internal
from logitsmith.server.openai.protocol import Body
from logitsmith.server.openai.replies import Reply
from logitsmith.server.runtime import connection, costs, transport
from logitsmith.server.runtime.json_writer import BLOCK_CHARACTERS, blocks, encode, pieces
from logitsmith.server.runtime.stream import Stream

if TYPE_CHECKING:
    from logitsmith.server.runtime.service import Service

# The work of writing, in entries: a top logprob is one. These many take a millisecond or so, on the event loop.
_QUICK_ENTRIES = 512
_CHUNK_ENTRIES = 8
_PLAIN_TOKENS = 128  # to one entry
_MASK_IDS = 16  # to one entry
_SLOW_CHUNKS = 16  # taken at a time from a stream of which one chunk is already too much for the event loop
_SEARCH_SECONDS = 0.05  # between two looks at how much a search holds


class Handler:
    """The state of one HTTP request, from its arrival to the end of its reply."""

    def __init__(self, service: "Service", request: Request) -> None:
        self._service, self._request = service, request
        self._began = time.perf_counter()
        self._account = service.memory.open(self._evict)
        self._body: Body | None = None
        self._stream: Stream | None = None
        self._gone = threading.Event()
        self._watchers: list[asyncio.Task[None]] = []
        self._is_writing_whole = False

    async def answer(self, body_type: type[Body], reply_type: Callable[..., Reply]) -> Response:
        try:
            reply, stream = await self._start(body_type, reply_type)
            await stream.wait()  # no status is sent before the first token, so a late refusal still has its own
            self._service.metrics.first_token(time.perf_counter() - self._began)
            if reply.body.stream:
                return transport.EventStream(self._chunks(reply, stream), self._end)
            return await self._whole(reply, stream)
        except (ApiError, InvalidRequest) as error:
            failure = self._reworded(error)
            _clear_frames(error)
            self._end(failure)
            return transport.error_response(failure)
        except BaseException:
            self._end(internal())
            raise

    async def _start(self, body_type: type[Body], reply_type: Callable[..., Reply]) -> tuple[Reply, Stream]:
        service = self._service
        service.loop.check(1)
        data = await transport.read_body(self._request, self._account, service.threads, service.stall_seconds)
        self._watchers.append(asyncio.create_task(self._watch_client()))
        reply = await service.threads.read(lambda: self._parse(data, body_type, reply_type), len(data), self._gone)
        body = reply.body
        self._account.take(costs.bad_words(body.params))
        self._stream = stream = service.loop.reserve(
            body.params, len(reply.prompts), self._account, streamed=body.stream
        )
        reply.requests = requests = await service.threads.read(lambda: self._build(reply), len(data), self._gone)
        try:
            fixed = costs.prompts(requests) + costs.prediction(requests)
            self._account.take(fixed, reserved=costs.reserved(requests, streamed=body.stream))
            service.loop.submit(stream, requests)
        except ApiError:
            abandon(requests)
            raise
        if body.params.search:
            self._watchers.append(asyncio.create_task(self._watch_searches(requests, stream)))
        return reply, stream

    def _parse(self, data: bytearray, body_type: type[Body], reply_type: Callable[..., Reply]) -> Reply:
        fields = transport.parse_object(data)
        _check_bias_count(fields.get("logit_bias"), self._service.vocabulary.size)
        self._body = body = body_type.parse(fields, self._service.vocabulary)
        self._service.check_model(body.model)
        return reply_type(body, self._service.model, self._service.vocabulary)

    def _build(self, reply: Reply) -> list[EngineRequest]:
        on_borrow.set(self._account.borrow)
        return self._service.request_builder.requests(reply.body, reply.prompts, reply.id)

    async def _whole(self, reply: Reply, stream: Stream) -> Response:
        """A reply of more than one block is written as the client reads it."""
        deltas = await stream.whole()
        if _entries(reply, deltas) <= _QUICK_ENTRIES:
            text = encode(reply.whole(deltas))
        else:
            rest = self._slowly(blocks(pieces(reply.whole(deltas))), stream)
            if len(text := await anext(rest)) >= BLOCK_CHARACTERS:
                self._is_writing_whole = True
                return transport.CountedResponse(_chain(text, rest), self._end)
        return transport.CountedResponse(_chain(text), self._end, {"Content-Length": str(len(text))})  # it is ASCII

    async def _chunks(self, reply: Reply, stream: Stream) -> AsyncIterator[str]:
        most = _QUICK_ENTRIES // (_CHUNK_ENTRIES + _token_entries(reply)) or _SLOW_CHUNKS
        while deltas := await stream.take(most):
            if _entries(reply, deltas) <= _QUICK_ENTRIES:
                yield transport.events(reply.chunks(deltas))
                if len(deltas) == most:  # more may wait, and a write that the socket takes at once lets nobody else run
                    await asyncio.sleep(0)
                continue
            async for block in self._slowly(transport.long_events(reply.chunks(deltas)), stream):
                yield block
        if closing := reply.closing_chunks():
            yield transport.events(closing)

    async def _slowly(self, texts: Iterator[str], stream: Stream) -> AsyncIterator[str]:
        async for text in self._service.threads.write(texts):
            stream.check_kept()
            yield text

    async def _watch_client(self) -> None:
        await transport.wait_for_disconnect(self._request)
        self._gone.set()
        if self._stream:
            self._stream.discard(client_gone())

    async def _watch_searches(self, requests: list[EngineRequest], stream: Stream) -> None:
        """A search gives no delta until it is over, so until then it is charged by its progress."""
        charged, size = 0, self._service.vocabulary.size
        while len(stream.answered) < len(requests):
            await asyncio.sleep(_SEARCH_SECONDS)
            held = sum(costs.search(each, size) for at, each in enumerate(requests) if at not in stream.answered)
            self._account.grow(held - charged)
            charged = held

    def _evict(self, error: ApiError) -> None:
        assert self._stream is not None
        self._stream.discard(error)
        if self._is_writing_whole:  # its status is sent, and JSON has no way to end with an error
            connection.abort(self._request)

    def _end(self, error: ApiError | None) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        self._gone.set()
        if self._stream:
            self._stream.discard(error or client_gone())
            self._service.loop.release(self._stream)
        self._body = self._stream = None
        self._account.close()
        self._service.metrics.ended(error.status if error else 200, time.perf_counter() - self._began)

    def _reworded(self, error: ApiError | InvalidRequest) -> ApiError:
        error = ApiError.from_refusal(error) if isinstance(error, InvalidRequest) else error
        message, param = self._body.reworded(str(error), error.param) if self._body else (str(error), error.param)
        return ApiError(error.status, message, param, error.code)


def _check_bias_count(biases: object, vocabulary_size: int) -> None:
    """The sampler would refuse these too, but only after copies of the dict, each of which holds the GIL to its end."""
    if isinstance(biases, dict) and len(biases) > vocabulary_size:
        message = f"logit_bias: must have at most {vocabulary_size:,} entries, one for each token, got {len(biases):,}"
        raise InvalidRequest(message, "logit_bias")


def _clear_frames(error: BaseException | None) -> None:
    """A traceback can keep a huge body in a cycle. Python collects by count, not by size, so those would pile up."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _token_entries(reply: Reply) -> int:
    params = reply.body.params
    return (params.logprobs or 0) + (2 if costs.wants_details(params) else 0)


def _entries(reply: Reply, deltas: list[Delta]) -> int:
    """Roughly the work of writing these deltas."""
    tokens = sum(len(delta.token_ids) for delta in deltas)
    prompts = sum(map(reply.prompt_entries, deltas))
    masks = sum(map(costs.mask_ids, deltas)) // _MASK_IDS if reply.body.params.return_sampling_mask else 0
    return len(deltas) * _CHUNK_ENTRIES + tokens * _token_entries(reply) + prompts + masks + tokens // _PLAIN_TOKENS


async def _chain(first: str, rest: AsyncIterator[str] | None = None) -> AsyncIterator[str]:
    yield first
    if rest:
        async for text in rest:
            yield text
