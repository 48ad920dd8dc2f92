"""One choice of one request: its tokens, how far the model has read them, and the rules that end it."""

from collections.abc import Container

from logitsmith.contracts import TokenDetail
from logitsmith.engine.results import Delta, FinishReason, RefusedDelta, Request
from logitsmith.params import InvalidRequest
from logitsmith.text.detokenizer import Detokenizer, StopStrings


class Sequence:
    def __init__(self, request: Request, index: int, detokenizer: Detokenizer, eos_ids: Container[int]) -> None:
        params = request.params
        self.request = request
        self.index = index
        self.key = (request.id, index)  # its id in the sampler
        self.token_ids = request.prompt_ids + request.output_ids
        self.cached = 0  # how many of the tokens are in the KV cache
        self.blocks: list[int] = []
        # How many it may take from another choice's cache: all but those whose logits it needs.
        self.copyable = len(self.token_ids) - 1 if params.prompt_logprobs is None else 0
        # Filled during prefill, and handed over with the first delta.
        self.prompt_details: list[TokenDetail | None] | None = None if params.prompt_logprobs is None else [None]
        self._eos_ids = () if params.ignore_eos else eos_ids
        self._stop_ids = frozenset(params.stop_token_ids)
        self._detokenizer = detokenizer
        self._stops = StopStrings(params.stop, include=params.include_stop_str_in_output)
        self._stops.push("".join(map(detokenizer.push, request.output_ids)), armed=False)
        self._stops.flush()

    @property
    def output_length(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.cached

    @property
    def full(self) -> bool:
        return self.output_length >= self.request.max_tokens

    @property
    def unscored(self) -> range:
        """The positions whose logits `prompt_logprobs` still needs."""
        if self.prompt_details is None:
            return range(0)
        return range(len(self.prompt_details) - 1, len(self.request.prompt_ids) - 1)

    def append(self, detail: TokenDetail) -> Delta:
        """Take a sampled token, and end the sequence if a rule says so."""
        token_id, params = detail.token_id, self.request.params
        self.token_ids.append(token_id)
        is_eos = token_id in self._eos_ids
        if is_eos or token_id in self._stop_ids:
            delta = self.end("stop")
            delta.stop_reason = None if is_eos else token_id
            delta.text += self._detokenizer.push(token_id) if params.include_stop_str_in_output else ""
        else:
            delta = self._write(self._detokenizer.push(token_id))
        delta.token_ids, delta.details = [token_id], [detail]
        return delta

    def end(self, reason: FinishReason, error: str | BaseException | None = None) -> Delta:
        delta = self._delta(self._stops.flush())
        if isinstance(error, InvalidRequest):
            delta = RefusedDelta(delta.request_id, delta.index, delta.text, refusal=error)
        delta.finish_reason, delta.error = reason, None if error is None else str(error)
        return delta

    def _write(self, piece: str) -> Delta:
        text, stop = self._stops.push(piece, armed=self.output_length > self.request.params.min_tokens)
        delta = self.end("stop" if stop else "length") if stop or self.full else self._delta("")
        delta.text, delta.stop_reason = text + delta.text, stop
        return delta

    def _delta(self, text: str) -> Delta:
        delta = Delta(self.request.id, self.index, text, prompt_details=None if self.unscored else self.prompt_details)
        self.prompt_details = None
        return delta
