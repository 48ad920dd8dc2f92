"""The routes."""

import functools
import time
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from logitsmith.params import InvalidRequest
from logitsmith.server.inspector.routes import inspector_router
from logitsmith.server.openai import openapi
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.errors import ApiError, internal, no_route
from logitsmith.server.openai.llama_cpp import LlamaCppReply, LlamaCppRequest
from logitsmith.server.openai.protocol import CompletionRequest
from logitsmith.server.openai.replies import ChatReply, CompletionReply
from logitsmith.server.runtime import transport
from logitsmith.server.runtime.service import Service


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages would load their scripts from elsewhere.
    about: dict[str, Any] = {"title": "logitsmith", "version": version("logitsmith")}
    app = FastAPI(**about, docs_url=None, redoc_url=None, responses=openapi.error_responses())
    app.state.service = service
    for router in (_generation(service), _models(service)):
        app.include_router(router, prefix="/v1", dependencies=[Depends(service.authorize)])
    app.include_router(_llama_cpp(service), dependencies=[Depends(service.authorize)])
    app.include_router(_operations(service))
    app.include_router(inspector_router(service), include_in_schema=False)
    for kind in (ApiError, InvalidRequest, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    app.openapi = functools.cache(lambda: openapi.document(app))  # type: ignore[method-assign]
    return app


def _generation(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/completions", openapi_extra=openapi.operation(CompletionRequest))
    async def complete(request: Request) -> Response:
        """Complete one prompt, or each of a list."""
        return await service.answer(request, CompletionRequest, CompletionReply)

    @router.post("/chat/completions", openapi_extra=openapi.operation(ChatRequest))
    async def chat(request: Request) -> Response:
        """Answer a conversation, through the model's chat template."""
        return await service.answer(request, ChatRequest, ChatReply)

    return router


def _llama_cpp(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/completion", openapi_extra=openapi.operation(CompletionRequest))
    async def complete_as_llama_cpp(request: Request) -> Response:
        """As /v1/completions, but `max_tokens` has no default, and the reply also has `content` and `stop`."""
        return await service.answer(request, LlamaCppRequest, LlamaCppReply)

    return router


def _models(service: Service) -> APIRouter:
    router = APIRouter()
    card: dict[str, Any] = {"id": service.model, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "logitsmith", "max_model_len": service.loop.engine.context}

    @router.get("/models")
    async def list_models() -> Response:
        """The one model that is served."""
        return transport.json_response({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        service.check_model(name)
        return transport.json_response(card)

    return router


def _operations(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        """200 while requests are served, however busy; 503 once the engine has died."""
        service.loop.check()
        return transport.json_response({"status": "ok"})

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return service.metrics.response()

    return router


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        body = no_route(error.status_code, error.detail, request.method, request.scope["path"]).body
        return transport.json_response(body, error.status_code, dict(error.headers or {}))
    if isinstance(error, InvalidRequest):
        return transport.error_response(ApiError.from_refusal(error))
    return transport.error_response(error if isinstance(error, ApiError) else internal())
