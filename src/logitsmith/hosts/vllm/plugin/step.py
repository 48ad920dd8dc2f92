"""A step's work from inside a logits processor, where vLLM has yet to apply its last stages and to draw."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from logitsmith.hosts.common.handover import Handed, Handover, choose_handover, start_hand_over
from logitsmith.hosts.common.preemption import Saved, request_digest
from logitsmith.hosts.common.rows import force_tokens, rows_together, to_device, without_placeholders
from logitsmith.hosts.vllm.plugin.agreement import RowFindings, agree
from logitsmith.hosts.vllm.requests import VllmRequest
from logitsmith.hosts.vllm.searching.jobs import JobRow
from logitsmith.hosts.vllm.shared import SharedSampler, describe

_LOSES_WATERMARK = "vLLM's watermark would be lost, as logitsmith must draw this token"
_ON_ANOTHER_RANK = "it has failed on another rank, whose log has the cause"
_RANKS_DIFFER = "its ranks have drawn different tokens, as they do if a processor is not deterministic"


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
            self.sync(output, unchanged=max(min(self.synced_length, len(output)) - 1, 0))  # vLLM changes only the end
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
        """Change the requests' rows in place. An exception ends the engine, so only lack of memory raises one."""
        if not batch:
            return
        self.shared.reserve.release()
        try:
            found = self._apply_here(logits, batch)
        except torch.OutOfMemoryError:
            if self.shared.ranks.are_several:  # the others would otherwise wait for this rank
                agree(self.shared.ranks, len(logits), RowFindings(set(), {}, is_out_of_memory=True), {})
            raise
        if self.shared.ranks.are_several:
            found = self._agree(len(logits), batch, found)
        if found.job_tokens:
            force_tokens(logits, list(found.job_tokens), to_device(list(found.job_tokens.values()), logits))
        for each in batch if found.failed else ():
            force_tokens(logits, [row for row in each.rows if row in found.failed], each.request.eos)

    def _apply_here(self, logits: torch.Tensor, batch: list[RequestRows]) -> RowFindings:
        """This rank's work. The rows that it reports have yet to be forced to their tokens."""
        running, jobs, failed = [], [], set()
        for each in batch:
            if each.request.ticket is not None:
                jobs.append(JobRow(each.first, each.request.ticket, len(each.request.known_output())))
            elif each.request.sync_with_vllm():
                each.request.provisional_error = None
                running.append(each)
            elif each.request.error:
                failed.update(each.rows)
            else:
                force_tokens(logits, each.rows, each.request.eos)
        tokens = self.shared.search_jobs.choose(logits, jobs) if jobs else []
        if logged := {each.first: each.request for each in running if each.request.req_id is not None}:
            self._log(logits, logged)
        groups = {handover: [each for each in running if each.request.handover is handover] for handover in Handover}
        started = [(group, self._start(logits, group, handover)) for handover, group in groups.items() if group]
        for group, finish in reversed(started):
            failed.update(self._finish(logits, group, finish))
        return RowFindings(failed, {job.row: token for job, token in zip(jobs, tokens, strict=True)})

    def _agree(self, rows: int, batch: list[RequestRows], own: RowFindings) -> RowFindings:
        requests = {each.first: each for each in batch if each.request.ticket is None}
        outputs = {row: each.request.known_output() for row, each in requests.items()}
        found, differing = agree(self.shared.ranks, rows, own, outputs)
        if found.is_out_of_memory:
            raise torch.OutOfMemoryError("logitsmith has run out of device memory on another rank")
        for row in differing:
            requests[row].request.fail(_RANKS_DIFFER)
            found.failed.update(requests[row].rows)
        for row in requests.keys() & found.failed - own.failed - differing:
            requests[row].request.provisional_error = _ON_ANOTHER_RANK
            requests[row].request.log_error(_ON_ANOTHER_RANK)
        return found

    def _log(self, logits: torch.Tensor, logged: dict[int, PluginRequest]) -> None:
        """Record the rows before vLLM draws from them, since it never tells a plug-in of a request's last token."""
        sampler = self._sampler
        with rows_together(logits, list(logged), sampler.vocabulary.size, sampler.max_rows_at_once) as (given, rows):
            try:
                sampler.write_telemetry(given, [logged[row] for row in rows])
                sampler.flush()
            except Exception as error:
                describe(error)  # the records are lost, but the tokens need not be

    def _start(self, logits: torch.Tensor, group: list[RequestRows], handover: Handover) -> Callable[[], Handed]:
        rows = [row for each in group for row in each.rows]
        temperatures = [each.request.params.temperature for each in group for _ in each.rows]
        requests = [each.request for each in group]
        drafts = {each.request: each.drafts for each in group if each.drafts}
        try:
            return start_hand_over(self._sampler, handover, logits, rows, requests, drafts, temperatures)
        except Exception as error:
            handed = _all_failed(group, error)
            return lambda: handed

    def _finish(self, logits: torch.Tensor, group: list[RequestRows], finish: Callable[[], Handed]) -> list[int]:
        """Returns the rows that have failed."""
        try:
            causes, stops, drawn_rows = finish()
        except Exception as error:
            causes, stops, drawn_rows = _all_failed(group, error)
        if drawn_rows:
            causes = dict.fromkeys(self._watermarked_rows(group).intersection(drawn_rows), _LOSES_WATERMARK) | causes
        for each in group if causes or stops else ():
            each.request.provisional_error = causes.get(each.first)
            if failed := [row for row in each.rows if row in causes]:
                each.request.log_error(causes.get(each.first) or f"should its drafts be accepted: {causes[failed[0]]}")
            force_tokens(logits, [row + 1 for row in each.rows[:-1] if row in stops], each.request.eos)
        return list(causes)

    def _watermarked_rows(self, group: list[RequestRows]) -> set[int]:
        is_watermarked = self.shared.translator.is_watermarked
        marked = (each for each in group if is_watermarked(each.request.vllm_params, each.request.params))
        return {row for each in marked for row in each.rows}


def _all_failed(group: list[RequestRows], error: Exception) -> Handed:
    """Lack of memory is raised again, as by vLLM's own sampler. EOS for a whole group would pass for its replies."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return Handed(dict.fromkeys((row for each in group for row in each.rows), describe(error)), {}, [])
