"""A line's fields as the body of a request to the server, whose classes hold every rule and every other name."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from logitsmith.cli._options import with_req_id
from logitsmith.contracts import Vocabulary
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.server.openai.chat_request import ChatRequest
from logitsmith.server.openai.protocol import Body, CompletionRequest

NAMES = ("id", "custom_id")  # by which a user knows a line
ENVELOPE = ("method", "url", "body")  # of a line in OpenAI's batch format
_STREAMING = ("stream", "stream_options")  # a result is always written whole


class LineBody(Body):
    _req_id: str | None = None
    _output_ids: Any = None

    def continue_from(self, output_ids: Any) -> None:
        """A line may have `output_ids`, though no body of an HTTP request can."""
        self._output_ids = output_ids

    def output_ids(self) -> Any:
        return self._output_ids

    def log_as(self, req_id: str) -> None:
        """The name must be in the parameters before they are prepared, or the preparation would be done twice."""
        self._req_id = req_id

    def engine_params(self) -> SamplingParams:
        params = super().engine_params()
        return params if self._req_id is None else with_req_id(params, self._req_id)


class Chat(LineBody, ChatRequest):
    pass


class Completion(LineBody, CompletionRequest):
    pass


class PlainCompletion(Completion):
    """A line that is not in OpenAI's batch format has no default limit of 16 tokens."""

    default_max_tokens: ClassVar[Any] = None


def parse_body(
    kind: type[LineBody], fields: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: Vocabulary
) -> LineBody:
    """`defaults` give the parameters that `fields` set under none of their names."""
    if defaults:
        own = {**fields, "best_of": None}  # it is checked against `n`, which may be a default
        alone = _parse(PlainCompletion if kind is Completion else kind, own, vocabulary).params
        defaults = {name: value for name, value in defaults.items() if name not in alone.model_fields_set}
    return _parse(kind, with_defaults(fields, defaults), vocabulary)


def with_defaults(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A null that no default replaces stays, since it is part of the key that earlier results were stored under."""
    return {**fields, **{name: value for name, value in defaults.items() if fields.get(name) is None}}


def is_batch_line(fields: Mapping[str, Any]) -> bool:
    return fields.get("body") is not None and fields.get("prompt") is None and fields.get("messages") is None


def is_request_field(name: str) -> bool:
    """Whether the name acts on a result. A data set may well have a column `model`, `user` or `stream`."""
    return name in _request_fields()


def accepts(name: str, value: Any) -> bool:
    """Whether either route takes this value for the field."""
    chat = {"messages": [{"role": "user", "content": "a"}]}
    return _is_valid(CompletionRequest, {"prompt": "a", name: value}) or _is_valid(ChatRequest, {**chat, name: value})


def _parse(kind: type[LineBody], fields: Mapping[str, Any], vocabulary: Vocabulary) -> LineBody:
    body = {name: value for name, value in fields.items() if name not in _STREAMING}
    if kind is Chat and type(body.get("logprobs")) is int and body.get("top_logprobs") is None:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}  # the count, as `--logprobs` gives it
    return kind.parse(body, vocabulary)


def _is_valid(kind: type[Body], body: dict[str, Any]) -> bool:
    try:
        kind.parse(body).prompts()
    except InvalidRequest:
        return False
    return True


@functools.cache
def _request_fields() -> frozenset[str]:
    declared = {*SamplingParams.model_fields, *CompletionRequest.model_fields, *ChatRequest.model_fields}
    return frozenset(declared - {"model", *_STREAMING} | {*NAMES, "output_ids"})
