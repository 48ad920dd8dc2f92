"""From a line to the engine's requests, and from their deltas to the line's result."""

import dataclasses
from typing import Any

from logitsmith.cli import _batch_format as batch_format
from logitsmith.cli._bodies import Chat, LineBody, PlainCompletion, is_batch_line, parse_body
from logitsmith.cli._options import with_req_id
from logitsmith.cli._request_file import RequestLine
from logitsmith.cli._result_file import result_json
from logitsmith.contracts import Vocabulary
from logitsmith.engine import Choice, Delta, Engine, Request, Result
from logitsmith.engine.results import RefusedDelta, add_delta, empty_result
from logitsmith.params import InvalidRequest
from logitsmith.server.openai.protocol import Body, CompletionRequest
from logitsmith.server.openai.replies import ChatReply, CompletionReply, Reply
from logitsmith.server.openai.request_builder import RequestBuilder


class Job:
    """A line that is running. It has a `reply` if it was read as the server reads a body."""

    def __init__(self, line: RequestLine, requests: list[Request], reply: Reply | None = None) -> None:
        self.line, self.requests, self._reply = line, requests, reply
        self.refusal: str | None = None  # of a line that proved to be at fault only once it was prepared or admitted
        self.unfinished = sum(request.params.n for request in requests)
        self._results = {request.id: empty_result(request) for request in requests}

    def add(self, delta: Delta) -> None:
        add_delta(self._results[delta.request_id], delta)
        self.unfinished -= delta.finish_reason is not None
        if isinstance(delta, RefusedDelta):
            self.refusal = _reworded(delta.refusal, self._reply.body) if self._reply else delta.error

    @property
    def error(self) -> str | None:
        errors = (choice.error for result in self._results.values() for choice in result.choices)
        return self.refusal or next(filter(None, errors), None)

    def record(self) -> dict[str, Any]:
        """For `write_json`."""
        if is_batch_line(self.line.fields):
            error = self.error
            return batch_format.failed(self.line, error) if error else batch_format.answered(self.line, self._whole())
        (result,) = self._results.values()
        if isinstance(self._reply, CompletionReply) and self._reply.body.echo and not self.error:
            for choice, echoed in zip(result.choices, self._whole()["choices"], strict=True):
                choice.text = echoed["text"]
        return self.line.labels() | result_json(result, self.requests[0].params)

    def _whole(self) -> dict[str, Any]:
        assert self._reply is not None
        results = enumerate(self._results.values())
        return self._reply.whole([_as_delta(at, result, choice) for at, result in results for choice in result.choices])


class JobBuilder:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model, self._vocabulary = engine, model, engine.sampler.vocabulary
        self._is_logged = engine.sampler.telemetry is not None
        self._builder = RequestBuilder(engine)

    def job(self, line: RequestLine) -> Job:
        """Raises `InvalidRequest`. A line that the engine takes as it stands means what it would to `LLM.generate`.

        The server would change some of those, such as a `developer` message, and refuse others, such as a reply past
        its limit on size. Every other line is the server's to take or refuse.
        """
        if is_batch_line(line.fields):
            return self._from_body(line, batch_format.batch_body(line, self._vocabulary))
        try:
            prompt, params = line.prompt_and_params()
            request = self._engine.request(prompt, with_req_id(params, line.key) if self._is_logged else params)
        except InvalidRequest:
            return self._from_body(line, _plain_body(line, self._vocabulary))
        return Job(line, [request])

    def _from_body(self, line: RequestLine, body: LineBody) -> Job:
        reply = _reply(body, self._model, self._vocabulary)
        body.continue_from(line.fields.get("output_ids"))
        if self._is_logged and len(reply.prompts) == 1:  # a log has one prompt
            body.log_as(line.key)
        try:
            requests = self._builder.requests(body, reply.prompts, reply.id)
        except InvalidRequest as error:
            raise InvalidRequest(_reworded(error, body)) from None
        # With no groups, the lines run in the file's order.
        requests = [dataclasses.replace(request, group=None) for request in requests]
        reply.requests = requests
        return Job(line, requests, reply)


def _plain_body(line: RequestLine, vocabulary: Vocabulary) -> LineBody:
    cells = {name: value for name, value in line.cells().items() if name != "output_ids"}
    if "prompt" not in cells and "messages" not in cells:
        parse_body(PlainCompletion, cells | {"prompt": "a"}, {}, vocabulary)  # it names a misspelt `prompt`
    if ("prompt" in cells) == ("messages" in cells):
        raise InvalidRequest("prompt: give either prompt or messages", "prompt")
    return parse_body(Chat if "messages" in cells else PlainCompletion, cells, line.defaults, vocabulary)


def _reply(body: Body, model: str, vocabulary: Vocabulary) -> Reply:
    if isinstance(body, CompletionRequest):
        return CompletionReply(body, model, vocabulary)
    return ChatReply(body, model, vocabulary)


def _reworded(error: InvalidRequest, body: Body) -> str:
    return body.reworded(str(error), error.field)[0]


def _as_delta(position: int, result: Result, choice: Choice) -> Delta:
    """A whole choice, as a `Reply` takes it."""
    whole = {field.name: getattr(choice, field.name) for field in dataclasses.fields(choice)}
    return Delta(position, prompt_details=result.prompt_details, **whole)
