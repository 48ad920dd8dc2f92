"""What goes into the engine and what comes out."""

from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from logitsmith.chat import ReplyFormat
from logitsmith.chat.reading.calls import join_calls, whole_calls
from logitsmith.contracts import TokenDetail
from logitsmith.contracts.results import Choice, FinishReason, Result, set_fields
from logitsmith.params import InvalidRequest, SamplingParams

# Stored pickles name `Choice` and `Result` in this module.
__all__ = ["Choice", "Delta", "FinishReason", "RefusedDelta", "Request", "Result"]


@dataclass(slots=True)
class Progress:
    """How far a request has come. The engine writes it, and any thread may read it."""

    cached_tokens: int = 0  # of the prompt, which the model did not have to read
    prompt_position: int = 0  # up to which the model has read, or the cache has served
    search_tokens: int = 0  # that its search has generated, kept or not
    search_length: int = 0  # of the longest output that its search has reached

    def count_reading(self, start: int, end: int, prompt_length: int) -> None:
        """The model has read these positions. Those of the prompt that it has passed over came from the cache."""
        self.cached_tokens += max(min(start, prompt_length) - self.prompt_position, 0)
        self.prompt_position = max(self.prompt_position, end)


@dataclass(frozen=True, slots=True)
class Request:
    """A checked, tokenised request, made by `Engine.request`."""

    id: Hashable
    prompt_ids: list[int]
    output_ids: list[int]  # given by the caller, to continue from
    params: SamplingParams
    max_tokens: int  # of the whole output, within the context
    ready: Future[Any]  # the sampler's slow preparation; cancelling it ends work that no other request waits for
    group: Hashable = None  # groups share the batch fairly; within one, requests run in order
    is_slow: bool = False  # each of its rows takes as long as a step, so a step has only one such row
    cache_scope: Hashable = None  # requests share cached tokens only if theirs are equal
    reply_format: ReplyFormat | None = None  # if tool calls or thinking are to be read out of the text
    progress: Progress = field(default_factory=Progress)


@dataclass(slots=True)
class Delta:
    """What one step added to one choice. A choice's last delta, and no other, has a `finish_reason`."""

    request_id: Hashable  # from `LLM.stream`, the prompt's position in the list
    index: int  # which of the request's `n` choices
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    details: list[TokenDetail] = field(default_factory=list)
    prompt_details: list[TokenDetail | None] | None = None  # with `prompt_logprobs`, on the choice's first delta
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    error: str | None = None
    telemetry_lost: int | None = None  # on the last delta of a choice that is logged: records lost, 0 if none
    score: float | None = None  # on the last delta of a choice that a search found
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # pieces of calls, as in OpenAI's chunks
    reasoning: str | None = None

    __setstate__ = set_fields


@dataclass(slots=True)
class RefusedDelta(Delta):
    """The last delta of a choice whose request proved to be at fault only once it was prepared or admitted."""

    refusal: InvalidRequest = field(kw_only=True, repr=False)


def abandon(requests: Iterable[Request]) -> None:
    """End the preparation of requests that will never be submitted."""
    for request in requests:
        request.ready.cancel()


def empty_result(request: Request) -> Result:
    return Result(request.prompt_ids, [Choice(index) for index in range(request.params.n)])


def add_delta(result: Result, delta: Delta) -> None:
    join(result.choices[delta.index], delta)
    result.prompt_details = result.prompt_details or delta.prompt_details


def join(choice: Choice | Delta, delta: Delta) -> None:
    """Add a delta to what has come of its choice so far."""
    choice.text += delta.text
    choice.token_ids += delta.token_ids
    choice.details += delta.details
    choice.finish_reason, choice.stop_reason, choice.error = delta.finish_reason, delta.stop_reason, delta.error
    choice.telemetry_lost, choice.score = delta.telemetry_lost, delta.score
    if delta.reasoning:
        choice.reasoning = (choice.reasoning or "") + delta.reasoning
    join_calls(choice.tool_calls, delta.tool_calls)
    if delta.finish_reason and choice.tool_calls:
        choice.tool_calls = [] if delta.finish_reason in ("error", "abort") else whole_calls(choice.tool_calls)
