"""The inspector page, and the private routes behind it: copies of the public routes that explain each token."""

import functools
import inspect
from importlib.resources import files
from typing import Any

import pydantic
import pydantic_core
from fastapi import APIRouter, Depends, HTTPException, Request, Response

from logitsmith.contracts import Processor, TokenDetail
from logitsmith.contracts.chat import has_chat_template
from logitsmith.engine import Delta
from logitsmith.params import SamplingParams
from logitsmith.sampler.observers.explained import NOTE
from logitsmith.server.inspector.requests import InspectedChat, InspectedCompletion
from logitsmith.server.openai.replies import Json, Reply
from logitsmith.server.runtime.service import Service

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def inspector_router(service: Service) -> APIRouter:
    """The page's files are the same everywhere and need no key. The page asks for one when the rest refuses it."""
    whole = _page()
    whole.include_router(_data(service), prefix="/inspector", dependencies=[Depends(service.authorize)])
    return whole


def _page() -> APIRouter:
    router = APIRouter()
    contents = {
        file.name: file.read_bytes() for file in files(__package__).joinpath("static").iterdir() if file.is_file()
    }

    @router.get("/inspector/static/{name}")
    async def static(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=_HEADERS, media_type=_TYPES.get(name.rpartition(".")[2]))

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await static("index.html")

    return router


def _data(service: Service) -> APIRouter:
    router = APIRouter()
    described = functools.cache(lambda: pydantic_core.to_json(_describe(service), inf_nan_mode="null"))

    @router.get("/schema")
    def schema() -> Response:
        return Response(described(), media_type="application/json")

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await service.answer(request, InspectedCompletion, _Reply)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await service.answer(request, InspectedChat, _Reply)

    return router


def _describe(service: Service) -> Json:
    """The schemas from which the page builds its forms. A processor's `Settings` are the operator's, and stay out."""
    return {
        "model": service.model,
        "chat": has_chat_template(service.vocabulary),
        "params": SamplingParams.model_json_schema(),
        "processors": [_processor(each) for each in service.loop.engine.sampler.processors.values()],
    }


def _processor(processor: type[Processor]) -> Json:
    try:
        config = processor.Config.model_json_schema()
    except pydantic.PydanticUserError:  # a field that JSON Schema cannot describe: the page takes the config as JSON
        config = {}
    summary = inspect.cleandoc(processor.__doc__ or "").partition("\n\n")[0]
    return {"name": processor.name, "description": summary, "always": processor.always, "config": config}


class _Reply(Reply):
    id_prefix = whole_object = chunk_object = "inspection"

    def _content(self, delta: Delta, index: int, position: int, first: bool) -> Json:
        explained = [detail for detail in delta.details if NOTE in detail.notes]
        return {"token_ids": delta.token_ids, "tokens": map(_token, explained), "score": delta.score}

    def _extras(self, delta: Delta) -> Json:
        return {}


def _token(detail: TokenDetail) -> dict[str, Any]:
    return {**detail.notes[NOTE], "notes": {name: note for name, note in detail.notes.items() if name != NOTE}}
