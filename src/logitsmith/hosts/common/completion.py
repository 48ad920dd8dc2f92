"""One choice of a request, in a host that leaves both the draw and the stop rules to logitsmith."""

from collections.abc import Iterable, Sequence, Sized
from typing import Any

from logitsmith.contracts.results import Choice, FinishReason
from logitsmith.hosts.common.rows import without_placeholders
from logitsmith.params import SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.finishing import reported_reason
from logitsmith.params.sampling import with_real_limit, with_valid
from logitsmith.sampler import Sampler, Step
from logitsmith.text.prompts import room_for_output
from logitsmith.text.stops import StopChecker


class Completion:
    """It is in the sampler, as its own id, from its creation until `finish_all`."""

    def __init__(
        self,
        sampler: Sampler,
        params: SamplingParams,
        prompt_ids: Sequence[int],
        output_ids: Sequence[int] = (),
        *,
        index: int = 0,
        wants_text: bool = True,
    ) -> None:
        """`output_ids` are tokens to continue from. `max_tokens` counts those too, and `choice` leaves them out."""
        self.sampler, self.prompt_ids, self.given_ids = sampler, list(prompt_ids), list(output_ids)
        self.choice, self.max_tokens = Choice(index), params.max_tokens
        self._stops = StopChecker(params, sampler.vocabulary, output_ids, wants_text=wants_text)
        known_ids = without_placeholders(prompt_ids, sampler.vocabulary.size)
        sampler.add(self, params, prompt_ids=known_ids, output_ids=output_ids, choice=index)
        self._end_if_due(processor_stop=None)

    @property
    def model_input(self) -> list[int]:
        """What the model reads before the first draw."""
        return self.prompt_ids + self.given_ids

    @property
    def has_ended(self) -> bool:
        return self.choice.finish_reason is not None

    def accept(self, step: Step, row: int) -> None:
        """Take the token that a step drew for it, or the failure of that row."""
        if cause := step.row_errors.get(row):
            self.end("error", cause)
            return
        detail = step.detail(row)
        self.choice.token_ids.append(detail.token_id)
        self.choice.details.append(detail)
        self.choice.text += self._stops.push(detail.token_id)
        self._end_if_due(step.row_stops.get(row))

    def end(self, reason: FinishReason, error: str | None = None) -> None:
        """The first reason stands."""
        if not self.has_ended:
            self.choice.finish_reason, self.choice.error = reason, error
            self.choice.text += self._stops.flush()

    def _end_if_due(self, processor_stop: str | None) -> None:
        if self._stops.has_stopped or processor_stop:
            self.choice.stop_reason = reported_reason(self._stops.has_stopped, self._stops.stop_reason, processor_stop)
            self.end("stop")
        elif self.max_tokens is not None and self._stops.length >= self.max_tokens:
            self.end("length")


def finish_all(completions: Iterable[Completion]) -> None:
    """Take them out of their sampler, and wait for their telemetry under one deadline."""
    receipts = []
    for completion in completions:
        completion.end("abort")
        if completion.sampler.telemetry:  # a host may have drawn past the last token that it kept
            completion.sampler.sync(completion, completion.given_ids + completion.choice.token_ids)
        receipts.append((completion.choice, completion.sampler.finish_later(completion)))
    for choice, receipt in receipts:
        if receipt is not None and receipt.wait():
            choice.telemetry_lost = receipt.lost


def within_context(params: SamplingParams, context: int, prompt_ids: Sized, output_ids: Sized = ()) -> SamplingParams:
    """`params` with a `max_tokens` that fits, or a refusal if no token does."""
    room = room_for_output(context, prompt_ids, output_ids, params)
    params = with_real_limit(params, room)
    return (
        params if params.max_tokens is not None and params.max_tokens <= room else with_valid(params, max_tokens=room)
    )


def check_params(params: Any, host: str) -> None:
    """Refuse what no host can do that only lets logitsmith choose each next token."""
    if not isinstance(params, SamplingParams):
        raise refusal("sampling_params", params, "must be logitsmith's SamplingParams")
    if params.search:
        raise refusal("search", params.search.method, f"cannot run in {host} (use logitsmith.LLM or hosts.vllm.search)")
    if params.prompt_logprobs is not None:
        raise refusal("prompt_logprobs", params.prompt_logprobs, f"is not available in {host}")
