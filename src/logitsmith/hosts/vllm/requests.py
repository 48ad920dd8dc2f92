"""One of vLLM's requests, as both routes hold it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from logitsmith.hosts.common.preemption import Saved
from logitsmith.hosts.common.rows import without_placeholders
from logitsmith.hosts.vllm.shared import SharedSampler, logger
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.text.stops import StopChecker


class VllmRequest:
    """The object is its own id in the sampler, since vLLM tells a plug-in of no other.

    No method raises, since that would end vLLM's engine. A fault sets `error`, and the request is forced to EOS.
    """

    def __init__(self, shared: SharedSampler, vllm_params: Any, translate: Callable[[Any], SamplingParams]) -> None:
        self._shared, self._sampler, self.vllm_params = shared, shared.sampler, vllm_params
        endings = (
            vllm_params.eos_token_id,
            *self._sampler.vocabulary.eos_token_ids,
            *(vllm_params.stop_token_ids or ()),
        )
        self.eos = next((token for token in endings if token is not None), 0)  # the token that we end it with
        self.error: str | None = None
        self._logged_error: str | None = None
        self._saved: Saved | None = None  # of a request that had failed before it was preempted
        self._stops: StopChecker | None = None
        self.params = SamplingParams()
        try:
            self.params = translate(vllm_params)
            self._sampler.prepare(self.params)
        except Exception as error:
            self.fail(describe(error))
        self.req_id = (self.params.extra_args or {}).get("req_id")  # not None if the request is logged

    def admit(self, prompt: Sequence[int], output: list[int]) -> None:
        """Put the request in the sampler, which can be done only once its tokens can be read."""
        try:
            prompt = without_placeholders(prompt, self._sampler.vocabulary.size)
            saved = self._before_preemption(prompt, output) if output else None
            if saved and saved.error and output[-1] == self.eos:
                self.error, self._saved = saved.error, saved
            elif saved and self.params.seed is None:
                # Its past keeps its random numbers. The new seed is in case `saved` is of a twin that still runs.
                now: dict[str, Any] = {"params": self.params, "prompt_ids": prompt, "output_ids": output}
                snapshot = dataclasses.replace(saved.snapshot, **now)
                self._sampler.restore(self, snapshot, seed=self._shared.seeds.getrandbits(63))
            else:
                self._sampler.add(self, self.params, prompt_ids=prompt, output_ids=output)
        except Exception as error:
            self.fail(describe(error))

    def save(self) -> Saved | None:
        """What it needs if vLLM preempts it. None if it was never admitted."""
        return Saved(self._sampler.snapshot(self), self.error) if self in self._sampler else self._saved

    def sync(self, output: list[int]) -> None:
        try:
            cause = self._sampler.sync(self, output)
        except Exception as error:
            cause = describe(error)
        if cause:
            self.fail(cause)

    def has_stopped(self, output: list[int]) -> bool:
        """Whether the stop rules end this output. vLLM may run the request for some more steps before it knows."""
        try:
            if self._stops is None or len(output) < self._stops.length:
                eos = [self.vllm_params.eos_token_id]
                self._stops = StopChecker(self.vllm_params, self._sampler.vocabulary, eos_token_ids=eos)
            for token in output[self._stops.length :]:
                self._stops.push(token)
        except Exception as error:
            self.fail(describe(error))
            return True
        return self._stops.has_stopped and len(output) >= self.vllm_params.min_tokens  # vLLM never stops before that

    def fail(self, cause: str) -> None:
        self.error = cause
        self.log_error(cause)

    def log_error(self, cause: str) -> None:
        if cause != self._logged_error:
            logger.error("a request is forced to EOS: %r", cause)
        self._logged_error = cause

    def _before_preemption(self, prompt: list[int], output: list[int]) -> Saved | None:
        """What `save` gave before vLLM preempted the request. Each route has its own way to find that."""
        raise NotImplementedError


def describe(error: Exception) -> str:
    """The cause to report. Anything but a refusal is a fault of ours, whose traceback goes to the log."""
    if isinstance(error, InvalidRequest):
        return str(error)
    logger.error("logitsmith has met a fault", exc_info=error)
    return f"{type(error).__name__}: {error}"
