"""What the routes share."""

import hmac
from collections.abc import Callable

from fastapi import Request, Response

from logitsmith import defaults
from logitsmith.params.errors import brief
from logitsmith.server.openai.errors import ApiError
from logitsmith.server.openai.protocol import Body
from logitsmith.server.openai.replies import Reply
from logitsmith.server.openai.request_builder import RequestBuilder
from logitsmith.server.runtime.handler import Handler
from logitsmith.server.runtime.loop import EngineLoop
from logitsmith.server.runtime.memory import Memory
from logitsmith.server.runtime.metrics import Metrics
from logitsmith.server.runtime.threads import Threads


class Service:
    """It is `app.state.service`."""

    def __init__(
        self,
        loop: EngineLoop,
        model: str,
        api_key: str | None = None,
        *,
        request_memory_mib: int = defaults.REQUEST_MEMORY_MIB,
        stall_seconds: float = defaults.STALL_SECONDS,
    ) -> None:
        self.loop = loop
        self.model = model
        self.stall_seconds = stall_seconds
        self.vocabulary = loop.engine.sampler.vocabulary
        self.request_builder = RequestBuilder(loop.engine)
        self.memory = Memory(request_memory_mib * 2**20)
        self.threads = Threads(lambda: loop.engine.busy, loop.cores)
        self.metrics = Metrics(loop, self.memory)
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
        return await Handler(self, request).answer(body_type, reply_type)
