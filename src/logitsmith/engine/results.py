"""What goes into the engine and what comes out."""

from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from logitsmith.contracts import TokenDetail
from logitsmith.params import InvalidRequest, SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]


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


@dataclass(slots=True)
class RefusedDelta(Delta):
    """The last delta of a choice whose request proved to be at fault only once it was prepared or admitted."""

    refusal: InvalidRequest = field(kw_only=True, repr=False)


@dataclass(slots=True)
class Choice:
    """One completion. `token_ids` and `details` hold every generated token; only `text` is trimmed."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    details: list[TokenDetail] = field(default_factory=list, repr=False)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string, the stop token or a processor's reason; None for EOS
    error: str | None = None
    telemetry_lost: int | None = None  # records lost, 0 if none; None if the choice is not logged


@dataclass(slots=True)
class Result:
    """The completions of one prompt."""

    prompt_token_ids: list[int]
    choices: list[Choice]
    prompt_details: list[TokenDetail | None] | None = field(default=None, repr=False)  # the first token has none


def abandon(requests: Iterable[Request]) -> None:
    """End the preparation of requests that will never be submitted."""
    for request in requests:
        request.ready.cancel()


def empty_result(request: Request) -> Result:
    return Result(request.prompt_ids, [Choice(index) for index in range(request.params.n)])


def add_delta(result: Result, delta: Delta) -> None:
    choice = result.choices[delta.index]
    choice.text += delta.text
    choice.token_ids += delta.token_ids
    choice.details += delta.details
    choice.finish_reason, choice.stop_reason, choice.error = delta.finish_reason, delta.stop_reason, delta.error
    choice.telemetry_lost = delta.telemetry_lost
    result.prompt_details = result.prompt_details or delta.prompt_details
