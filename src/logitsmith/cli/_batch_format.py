"""OpenAI's batch format: a line wraps the body of an HTTP request, and its result wraps the server's reply."""

from typing import Any

from logitsmith.cli._bodies import Chat, Completion, LineBody, parse_body
from logitsmith.cli._request_file import RequestLine
from logitsmith.contracts import Vocabulary
from logitsmith.params.errors import refusal
from logitsmith.server.openai.errors import ApiError

_ROUTES: dict[str, type[LineBody]] = {"/chat/completions": Chat, "/completions": Completion}


def batch_body(line: RequestLine, vocabulary: Vocabulary) -> LineBody:
    cells = line.cells()
    body, method, url = cells.pop("body"), cells.pop("method", "POST"), cells.pop("url", None)
    for name, value in cells.items():
        raise refusal(name, value, "unknown field (parameters go inside body)")
    if not isinstance(body, dict):
        raise refusal("body", body, "must be an object")
    if str(method).upper() != "POST":
        raise refusal("method", method, "must be POST")
    return parse_body(_route(url, body), body, line.defaults, vocabulary)


def answered(line: RequestLine, reply: dict[str, Any]) -> dict[str, Any]:
    return _result(line, 200, reply) | {"error": None}


def failed(line: RequestLine, message: str) -> dict[str, Any]:
    """Readers look for a failure in either place, the response or `error`."""
    error = ApiError(422, message, code="generation_failed")
    return _result(line, error.status, error.body) | {"error": {"code": error.code, "message": message}}


def _route(url: Any, body: dict[str, Any]) -> type[LineBody]:
    if url is None:
        return Chat if "messages" in body else Completion
    if (kind := _ROUTES.get(str(url).removeprefix("/v1"))) is None:  # Azure's files have no /v1
        raise refusal("url", url, "must be /v1/chat/completions or /v1/completions")
    return kind


def _result(line: RequestLine, status: int, body: dict[str, Any]) -> dict[str, Any]:
    labels = line.labels()
    names = {"id": line.fields.get("id") or f"batch_req_{line.key}", "custom_id": labels.get("custom_id")}
    return labels | names | {"response": {"status_code": status, "request_id": line.key, "body": body}}
