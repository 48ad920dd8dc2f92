"""One of vLLM's requests, as both routes hold it."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from logitsmith.hosts.common.preemption import Saved
from logitsmith.hosts.vllm.searching.messages import ticket_of
from logitsmith.hosts.vllm.shared import SharedSampler, describe, logger
from logitsmith.params import SamplingParams
from logitsmith.params.sampling import with_valid
from logitsmith.text.stops import StopChecker


class VllmRequest:
    """The object is its own id in the sampler, since vLLM tells a plug-in of no other.

    No method raises, since that would end vLLM's engine. A fault sets `error`, and the request is forced to EOS.
    """

    def __init__(self, shared: SharedSampler, vllm_params: Any, translate: Callable[[Any], SamplingParams]) -> None:
        self._shared, self._sampler, self.vllm_params = shared, shared.sampler, vllm_params
        endings = [vllm_params.eos_token_id, *self._sampler.vocabulary.eos_token_ids, *vllm_params.stop_token_ids]
        self.eos = next((token for token in endings if token is not None), 0)  # the token that we end it with
        # Drawn before anything can fail, or a fault on one rank would shift that rank's seeds for all later requests.
        seed = shared.seeds.getrandbits(63)
        self.error: str | None = None
        self._logged_error: str | None = None
        self._stops: StopChecker | None = None
        self.digest = b""  # needed only where vLLM does not say which request has come back
        self.params = self._seeded_params = SamplingParams()
        self.ticket = ticket_of(vllm_params)  # of a search's job, which then draws its tokens and holds its state
        if self.ticket is None:
            with self._failing_on_error():
                self.params = translate(vllm_params)
                self._seeded_params = with_valid(self.params, seed=seed) if self.params.seed is None else self.params
                self._sampler.prepare(self._seeded_params)
        self.req_id = (self.params.extra_args or {}).get("req_id")  # not None if the request is logged

    def admit(self, prompt: list[int], output: list[int], saved: Saved | None) -> None:
        """Put the request in the sampler, once its tokens can be read. `saved` is from before a preemption."""
        with self._failing_on_error():
            tokens: dict[str, Any] = {"prompt_ids": prompt, "output_ids": output}
            if saved is None:
                self._sampler.add(self, self._seeded_params, **tokens)
                if output and self._sampler.snapshot(self).records:
                    self.fail("its processors' records were lost while vLLM had preempted it")
                return
            snapshot = dataclasses.replace(saved.stream, params=self._seeded_params, **tokens)
            # One that comes back has a new seed too, as a false match with its twin would otherwise draw the same.
            self._sampler.restore(self, snapshot, seed=self._seeded_params.seed)
            if output[-1:] == [self.eos]:
                self.error = saved.error

    @property
    def is_stopped_by_processor(self) -> bool:
        return self in self._sampler and self._sampler.stop_reason(self) is not None

    def save(self) -> Saved | None:
        """What it needs if vLLM preempts it. None if it was never admitted."""
        return Saved.of(self._sampler.snapshot(self), self.digest, self.error) if self in self._sampler else None

    def sync(self, output: list[int], unchanged: int = 0) -> None:
        with self._failing_on_error():
            if cause := self._sampler.sync(self, output, unchanged=unchanged):
                self.fail(cause)

    def has_stopped(self, output: list[int]) -> bool:
        """Whether the stop rules end this output. vLLM may run the request for some more steps before it knows."""
        with self._failing_on_error():
            if self._stops is None or len(output) < self._stops.length:
                params, vocabulary = self.vllm_params, self._shared.stop_vocabulary
                # Only under `ignore_eos` does vLLM run on long after a stop string, so only then are all tokens read.
                earlier = [] if params.ignore_eos and params.stop else output[:-1]
                self._stops = StopChecker(params, vocabulary, earlier, eos_token_ids=[params.eos_token_id])
            for token in output[self._stops.length :]:
                self._stops.push(token)
            return self._stops.has_stopped and len(output) >= self.vllm_params.min_tokens  # as vLLM's own rule
        return True

    def fail(self, cause: str) -> None:
        self.error = cause
        self.log_error(cause)

    def log_error(self, cause: str) -> None:
        if cause != self._logged_error:
            self._log(cause)
        self._logged_error = cause

    def _log(self, cause: str) -> None:
        logger.error("a request is forced to EOS: %r", cause)

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(describe(error))
