"""One choice of one request while it is generated: its tokens, how far the model has read them, and its deltas."""

import copy
from functools import cached_property

from logitsmith.chat import ReplyReader
from logitsmith.contracts import TokenDetail, Vocabulary
from logitsmith.engine.blocks.manager import BlockTable
from logitsmith.engine.results import Delta, FinishReason, RefusedDelta, Request
from logitsmith.engine.speculation.drafter import Drafter
from logitsmith.params import InvalidRequest
from logitsmith.params.finishing import reported_reason
from logitsmith.sampler import Sampler, Snapshot
from logitsmith.text.stops import StopChecker

PromptDetails = list[TokenDetail | None]


class Generation:
    """A choice that waits holds nothing as large as its prompt, since there may be a thousand of them."""

    wants_text = True

    def __init__(
        self, request: Request, index: int, vocabulary: Vocabulary, prompt_details: PromptDetails | None
    ) -> None:
        self.request = request
        self.index = index
        self.key = (request.id, index)  # its id in the sampler
        self.output_ids = request.output_ids  # that it starts from
        self.max_tokens = request.max_tokens
        self.table = BlockTable(request.cache_scope)
        # A slow request's rows are rationed. A search's sequences are too short-lived to measure their acceptance.
        self.takes_drafts = not request.is_slow and not request.params.search
        self.skipped_steps = 0  # since it last ran, if its request is slow
        self.snapshot: Snapshot | None = None  # its state in the sampler, while it is preempted
        # One list for all of a request's choices. It is filled during prefill, and handed over with the first delta.
        self.prompt_details = prompt_details
        self._vocabulary = vocabulary
        self.processor_stop: str | None = None  # the reason, once a processor has ended the choice

    @cached_property
    def token_ids(self) -> list[int]:
        return self.request.prompt_ids + self.output_ids

    @cached_property
    def drafter(self) -> Drafter:
        prediction = self.request.params.prediction or ()
        assert not isinstance(prediction, str)  # `Engine.request` has tokenised it
        return Drafter(self.request.prompt_ids, prediction)

    @cached_property
    def _stops(self) -> StopChecker:
        kept_ids = self.request.reply_format.kept_ids if self.request.reply_format else frozenset()
        params = self.request.params
        return StopChecker(params, self._vocabulary, self.output_ids, wants_text=self.wants_text, kept_ids=kept_ids)

    @cached_property
    def _reader(self) -> ReplyReader | None:
        return ReplyReader(self.request.reply_format) if self.request.reply_format and self.wants_text else None

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.table.length

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the cache: those before the first whose logits it needs."""
        return self.unscored.start if self.unscored else len(self.token_ids) - 1

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it takes no more tokens, if it does not. The request's own `output_ids` may already be the reason."""
        if self._stops.has_stopped or self.processor_stop:
            return "stop"
        return "length" if self._stops.length >= self.max_tokens else None

    @property
    def unscored(self) -> range:
        """The positions whose logits `prompt_logprobs` still needs."""
        if self.prompt_details is None:
            return range(0)
        return range(len(self.prompt_details) - 1, len(self.request.prompt_ids) - 1)

    def start(self, sampler: Sampler) -> None:
        """Enter the sampler, for the first time or after a preemption."""
        snapshot, self.snapshot = self.snapshot, None
        if snapshot is None:
            self._begin(sampler)
        else:
            sampler.restore(self.key, snapshot)

    def _begin(self, sampler: Sampler) -> None:
        tokens = {"prompt_ids": self.request.prompt_ids, "output_ids": self.output_ids}
        sampler.add(self.key, self.request.params, choice=self.index, **tokens)

    def usable_drafts(self, drafts: list[int]) -> list[int]:
        """Those that a token may follow. The sampler knows no stop strings, and would commit and log past one."""
        stops = copy.copy(self._stops)
        for count, token_id in enumerate(drafts):
            stops.push(token_id)
            if stops.has_stopped or stops.length == self.max_tokens:
                return drafts[:count]
        return drafts

    def extend(self, details: list[TokenDetail], processor_stop: str | None, error: str | None) -> list[Delta]:
        """A delta for each token. A processor's stop goes with the last of them, and an error comes after it."""
        deltas = [self.append(detail) for detail in details[:-1]]
        deltas += [self.append(detail, processor_stop) for detail in details[-1:]]
        return [*deltas, self.end("error", error)] if error else deltas

    def append(self, detail: TokenDetail, processor_stop: str | None = None) -> Delta:
        """Take a sampled token. The delta is the last one if a stop rule, a processor or the length limit says so."""
        self.processor_stop = processor_stop
        self.token_ids.append(detail.token_id)
        text = self._stops.push(detail.token_id)
        delta = self.end(reason, text=text) if (reason := self.finish_reason) else self._delta(text)
        delta.token_ids, delta.details = [detail.token_id], [detail]
        return delta

    def end(self, reason: FinishReason, error: str | BaseException | None = None, text: str = "") -> Delta:
        delta = self._delta(text + self._stops.flush(), is_last=True)
        if isinstance(error, InvalidRequest):
            error = self.request.reply_format.reworded(error) if self.request.reply_format else error
            delta = RefusedDelta(delta.request_id, delta.index, delta.text, refusal=error)
        if self._reader and reason in ("stop", "length"):
            reason, error = self._reader.outcome(reason)
        delta.finish_reason, delta.error = reason, None if error is None else str(error)
        if reason in ("stop", "tool_calls"):
            delta.stop_reason = reported_reason(self._stops.has_stopped, self._stops.stop_reason, self.processor_stop)
        return delta

    def _delta(self, text: str, *, is_last: bool = False) -> Delta:
        delta = Delta(self.request.id, self.index, text, prompt_details=None if self.unscored else self.prompt_details)
        self.prompt_details = None
        if self._reader:
            delta.text, delta.reasoning, delta.tool_calls = self._reader.push(text, is_last=is_last)
        return delta
