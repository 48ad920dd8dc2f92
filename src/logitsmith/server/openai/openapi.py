"""The OpenAPI document. A route's body is its own fields and those of `SamplingParams`, from their one declaration."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from logitsmith.params import SamplingParams, StructuredOutputs
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import Body, CompletionRequest

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"
_BODIES = (CompletionRequest, ChatRequest)
_NULLABLE_TEXT = {"type": ["string", "null"]}
_ERROR = {"message": {"type": "string"}, "type": {"type": "string"}, "param": _NULLABLE_TEXT, "code": _NULLABLE_TEXT}


def operation(body: type[Body]) -> Schema:
    """The `openapi_extra` of a route that reads its own body."""
    answer = {"application/json": {"schema": {"type": "object"}}, "text/event-stream": {}}
    return {
        "requestBody": {"required": True, "content": _json(body.__name__)},
        "responses": {"200": {"description": "OpenAI's reply, or its chunks.", "content": answer}},
    }


def error_responses() -> dict[int | str, Schema]:
    return {"default": {"description": "An error, in OpenAI's shape.", "content": _json("ErrorResponse")}}


def document(app: FastAPI) -> Schema:
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    spec.setdefault("components", {}).setdefault("schemas", {}).update(_schemas())
    return spec


def _schemas() -> dict[str, Schema]:
    models: list[Any] = [(model, "validation") for model in (SamplingParams, *_BODIES)]
    schemas: dict[str, Schema] = models_json_schema(models, ref_template=_REFERENCE)[1]["$defs"]
    sampling = schemas.pop(SamplingParams.__name__)["properties"]
    del sampling["prediction"]["anyOf"]  # any value passes
    languages = schemas[StructuredOutputs.__name__]["properties"]
    aliased = sampling | {f"structured_outputs.{name}": schema for name, schema in languages.items()}
    for body in _BODIES:
        schema = schemas[body.__name__]
        own = {name: aliased.get(field.get("x-alias-of"), {}) | field for name, field in schema["properties"].items()}
        fields = own | {name: field for name, field in sampling.items() if name not in own}
        fields["max_tokens"] = fields["max_tokens"] | {"default": body.default_max_tokens}
        schema["properties"] = fields
    return schemas | {"ErrorResponse": _object({"error": _object(_ERROR)})}


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json(model: str) -> Schema:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model)}}}
