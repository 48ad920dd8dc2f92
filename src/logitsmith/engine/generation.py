"""One choice of one request while it is generated: its tokens, how far the model has read them, and its deltas."""

from functools import cached_property

from logitsmith.contracts import TokenDetail, Vocabulary
from logitsmith.engine.results import Delta, FinishReason, RefusedDelta, Request
from logitsmith.params import InvalidRequest
from logitsmith.sampler import Snapshot
from logitsmith.text.stops import StopChecker

PromptDetails = list[TokenDetail | None]


class Generation:
    """A choice that waits holds nothing as large as its prompt, since there may be a thousand of them."""

    def __init__(
        self, request: Request, index: int, vocabulary: Vocabulary, prompt_details: PromptDetails | None
    ) -> None:
        self.request = request
        self.index = index
        self.key = (request.id, index)  # its id in the sampler
        self.cached = 0  # how many of the tokens are in the KV cache
        self.blocks: list[int] = []
        self.skipped_steps = 0  # since it last ran, if its request is slow
        self.snapshot: Snapshot | None = None  # its state in the sampler, while it is preempted
        # How many tokens it may take from another choice's cache: all but the one whose logits it samples from.
        self.copyable = len(request.prompt_ids) + len(request.output_ids) - 1
        # One list for all of a request's choices. It is filled during prefill, and handed over with the first delta.
        self.prompt_details = prompt_details
        self._vocabulary = vocabulary
        self._processor_stop: str | None = None  # the reason, once a processor has ended the choice

    @cached_property
    def token_ids(self) -> list[int]:
        return self.request.prompt_ids + self.request.output_ids

    @cached_property
    def _stops(self) -> StopChecker:
        return StopChecker(self.request.params, self._vocabulary, self.request.output_ids, wants_text=True)

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.cached

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it takes no more tokens, if it does not. The request's own `output_ids` may already be the reason."""
        if self._stops.has_stopped or self._processor_stop:
            return "stop"
        return "length" if self._stops.length >= self.request.max_tokens else None

    @property
    def unscored(self) -> range:
        """The positions whose logits `prompt_logprobs` still needs."""
        if self.prompt_details is None:
            return range(0)
        return range(len(self.prompt_details) - 1, len(self.request.prompt_ids) - 1)

    def append(self, detail: TokenDetail, processor_stop: str | None = None) -> Delta:
        """Take a sampled token. The delta is the last one if a stop rule, a processor or the length limit says so."""
        self._processor_stop = processor_stop
        self.token_ids.append(detail.token_id)
        text = self._stops.push(detail.token_id)
        delta = self.end(reason) if (reason := self.finish_reason) else self._delta("")
        delta.text, delta.token_ids, delta.details = text + delta.text, [detail.token_id], [detail]
        return delta

    def end(self, reason: FinishReason, error: str | BaseException | None = None) -> Delta:
        delta = self._delta(self._stops.flush())
        if isinstance(error, InvalidRequest):
            delta = RefusedDelta(delta.request_id, delta.index, delta.text, refusal=error)
        delta.finish_reason, delta.error = reason, None if error is None else str(error)
        if reason == "stop":
            delta.stop_reason = self._stops.stop_reason if self._stops.has_stopped else self._processor_stop
        return delta

    def _delta(self, text: str) -> Delta:
        delta = Delta(self.request.id, self.index, text, prompt_details=None if self.unscored else self.prompt_details)
        self.prompt_details = None
        return delta
