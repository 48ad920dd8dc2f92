"""A step's work from inside a logits processor, where vLLM has yet to apply its last stages and to draw."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from logitsmith.hosts.common.handover import Handover, choose_handover, hand_over
from logitsmith.hosts.common.preemption import Saved, request_digest
from logitsmith.hosts.common.rows import force_tokens, select_rows, to_device, without_placeholders
from logitsmith.hosts.vllm.requests import VllmRequest
from logitsmith.hosts.vllm.searching.jobs import JobRow
from logitsmith.hosts.vllm.shared import SharedSampler, describe


class PluginRequest(VllmRequest):
    """A request whose tokens vLLM draws, so that the sampler must be synced with them before each step."""

    def __init__(self, step: "PluginStep", vllm_params: Any, prompt: Sequence[int], output: list[int]) -> None:
        translator = step.shared.translator
        super().__init__(step.shared, vllm_params, lambda given: translator.for_processors(given, step.host_fields))
        self._open_requests, self.prompt = step.requests, prompt
        self.output = output  # vLLM's list, which may grow, shrink or end in placeholders
        self.handover: Handover | None = None  # None if the request is only logged, or is a search's job
        if not self.error and self.ticket is None and translator.changes_tokens(vllm_params):
            self.handover = choose_handover(self._sampler, self.params, step.host_fields)
        self.synced_length = 0
        # Why the last call forced it to EOS. vLLM throws some rows away, as in a chunked prefill, so it may yet go on.
        self.provisional_error: str | None = None

    def known_output(self) -> list[int]:
        """vLLM's output, without the placeholders of async scheduling."""
        if self.output and self.output[-1] < 0:
            return list(itertools.takewhile(lambda token: token >= 0, self.output))
        return self.output

    def sync_with_vllm(self) -> bool:
        """Bring the sampler to vLLM's output. False if the request has stopped or failed."""
        output = self.known_output()
        if self.provisional_error and len(output) > self.synced_length:  # vLLM kept our EOS, but ignores it
            self.error = self.provisional_error
        if self.error or self.has_stopped(output):
            return False
        if self in self._sampler:
            self.sync(output, start=max(min(self.synced_length, len(output)) - 1, 0))  # vLLM changes only the end
        else:
            # The V2 interface never says that a request has left, so its old object may still be open.
            others = (saved for each in self._open_requests if each.may_lead_to(output) and (saved := each.save()))
            prompt = without_placeholders(self.prompt, self._sampler.vocabulary.size)
            self.digest = request_digest(self.params, prompt)
            saved = self._shared.removed.claim(self.digest, output, others) if output else None
            self.admit(prompt, output, saved)
        self.synced_length = len(output)
        return not self.error and not self.is_stopped_by_processor

    def may_lead_to(self, output: list[int]) -> bool:
        """A quick test, which spares most requests a snapshot when another comes back with this output."""
        last = slice(max(self.synced_length - 1, 0), self.synced_length)
        return self.synced_length < len(output) and self.output[last] == output[last]

    def save(self) -> Saved | None:
        saved = super().save()
        return saved and saved._replace(error=saved.error or self.provisional_error)

    def remove(self) -> None:
        """Take it out of the sampler. vLLM does not say whether it has finished or will come back."""
        if self.handover and (saved := self.save()):
            self._shared.removed.add(saved)
        self._sampler.remove(self)


class RequestRows(NamedTuple):
    """A request's rows in one call: `first`, and after it one for each draft."""

    request: PluginRequest
    first: int
    drafts: Sequence[int] = ()

    @property
    def rows(self) -> list[int]:
        return list(range(self.first, self.first + len(self.drafts) + 1))


class PluginStep:
    def __init__(self, shared: SharedSampler, host_fields: tuple[str, ...]) -> None:
        self.shared, self._sampler = shared, shared.sampler
        self.host_fields = host_fields  # what vLLM applies after it has called us
        self.requests: list[PluginRequest] = []

    def open(self, vllm_params: Any, prompt: Sequence[int] | None, output: list[int]) -> PluginRequest | None:
        """None for a request that has no use for us."""
        if self.shared.worker_draws or vllm_params is None or not self.shared.translator.is_used_by(vllm_params):
            return None
        self.requests.append(PluginRequest(self, vllm_params, prompt or (), output))
        return self.requests[-1]

    def close(self, request: PluginRequest) -> None:
        request.remove()
        self.requests.remove(request)

    def apply(self, logits: torch.Tensor, batch: list[RequestRows]) -> None:
        """Change the requests' rows in place. It never raises, since that would end the engine."""
        running, jobs = [], []
        for each in batch:
            if each.request.ticket is not None:
                jobs.append(JobRow(each.first, each.request.ticket, len(each.request.known_output())))
            elif each.request.sync_with_vllm():
                running.append(each)
            else:
                force_tokens(logits, each.rows, each.request.eos)
        if jobs:
            tokens = to_device(self.shared.search_jobs.choose(logits, jobs), logits)
            force_tokens(logits, [job.row for job in jobs], tokens)
        if logged := [each for each in running if each.request.req_id is not None]:
            self._log(logits, logged)
        for handover in Handover:
            if group := [each for each in running if each.request.handover is handover]:
                self._hand_over(logits, group, handover)

    def _log(self, logits: torch.Tensor, logged: list[RequestRows]) -> None:
        """Record the rows before vLLM draws from them, since it never tells a plug-in of a request's last token."""
        try:
            given = select_rows(logits, [each.first for each in logged], self._sampler.vocabulary.size)
            self._sampler.log_logits(given, [each.request for each in logged])
            self._sampler.flush()
        except Exception as error:
            describe(error)  # only one rank logs, so failing a request here would make the ranks disagree

    def _hand_over(self, logits: torch.Tensor, group: list[RequestRows], handover: Handover) -> None:
        rows = [row for each in group for row in each.rows]
        temperatures = [each.request.params.temperature for each in group for _ in each.rows]
        requests = [each.request for each in group]
        drafts = {each.request: each.drafts for each in group if each.drafts}
        try:
            causes, stops, _ = hand_over(self._sampler, handover, logits, rows, requests, drafts, temperatures)
        except Exception as error:
            causes, stops = dict.fromkeys(rows, describe(error)), {}
        for each in group:
            each.request.provisional_error = causes.get(each.first)
            if failed := [row for row in each.rows if row in causes]:
                each.request.log_error(causes.get(each.first) or f"should its drafts be accepted: {causes[failed[0]]}")
                force_tokens(logits, failed, each.request.eos)
            if stops and (past_the_end := [row + 1 for row in each.rows[:-1] if row in stops]):
                force_tokens(logits, past_the_end, each.request.eos)
