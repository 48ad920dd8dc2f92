"""A whole step in place of vLLM's sampler, with the result restated in vLLM's tensors."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from logitsmith.hosts.common.preemption import Saved
from logitsmith.hosts.common.rows import rows_together, to_device, without_placeholders
from logitsmith.hosts.vllm.requests import VllmRequest
from logitsmith.hosts.vllm.searching.jobs import JobRow
from logitsmith.hosts.vllm.shared import SharedSampler, describe, logger
from logitsmith.hosts.vllm.translate import drawn_by_vllm, scored_by_vllm
from logitsmith.sampler import Step
from logitsmith.text.stops import special_stops


class WorkerRequest(VllmRequest):
    """A request whose tokens our sampler draws and commits, so that they need not be read back from vLLM."""

    def __init__(self, shared: SharedSampler, vllm_params: Any, earlier: Saved | None) -> None:
        super().__init__(shared, vllm_params, shared.translator.for_worker)
        self._earlier = earlier
        self.vllm_draws = bool(drawn_by_vllm(vllm_params)) and not self.error
        self.needs_vllm_sampler = self.vllm_draws or scored_by_vllm(vllm_params)
        self.length: int | None = None  # of the output that we know of, once the request is admitted
        # Reading tokens waits for the device. So we watch for a stop only where vLLM's own rules will not do: no
        # record may follow a logged request's last token, and vLLM never stops at the text of a special token.
        unknown_to_vllm = special_stops(vllm_params, shared.stop_vocabulary).keys() - vllm_params.all_stop_token_ids
        self.is_watched = self.req_id is not None or bool(unknown_to_vllm)
        self.output: list[int] = []  # kept up to date only if it is watched
        self.is_stopped = False

    def sync_with_vllm(self, prompt: Sequence[int], output: list[int]) -> None:
        """Admit the request, or follow an output whose length is not the one that our draws gave it."""
        self.length = len(output)
        if self.error or self.vllm_draws or self.ticket is not None:
            return
        if self in self._sampler:
            # Under async scheduling vLLM's list holds placeholders for the tokens that we drew.
            drawn = self._sampler.snapshot(self).output_ids.tolist()
            output = drawn[: len(output)] + output[len(drawn) :]
            self.sync(output)
        else:
            self.admit(without_placeholders(prompt, self._sampler.vocabulary.size), output, self._earlier)
        self.output = list(output) if self.is_watched else []
        self.is_stopped = self.is_stopped_by_processor or (self.is_watched and self.has_stopped(output))

    def _log(self, cause: str) -> None:
        if self._shared.ranks.is_first:
            super()._log(cause)
        else:
            logger.warning("a request has failed on this rank, which goes on with the first rank's tokens: %r", cause)


class _Unchecked(NamedTuple):
    """A step on a device, until its errors have been read."""

    step: Step
    requests: Collection[WorkerRequest]
    end: Any  # a CUDA event


class Draw(NamedTuple):
    tokens: torch.Tensor  # int64 [rows]
    rows: list[int]  # those that `step` holds
    step: Step | None


class WorkerStep:
    def __init__(self, shared: SharedSampler) -> None:
        self._shared, self._sampler = shared, shared.sampler
        self.requests: dict[str, WorkerRequest] = {}  # by vLLM's request id
        self._unchecked: deque[_Unchecked] = deque()
        self.prefills: dict[str, list[int]] = {}  # the tokens that the scheduler sent with each request, until admitted

    def follow(self, scheduler_output: Any) -> None:
        """Take note of the requests that come and go. A forward pass is next, so this must not wait for the device."""
        self._check_errors()
        self._close(scheduler_output.finished_req_ids)
        for new in scheduler_output.scheduled_new_reqs:
            if tokens := getattr(new, "prefill_token_ids", None):  # only the V2 runner is sent them
                self.prefills[new.req_id] = list(tokens)

    def open(self, request_id: str, vllm_params: Any) -> WorkerRequest:
        """Start a request, or start it again if it was preempted or has been given more input."""
        earlier = None
        if previous := self.requests.get(request_id):
            self._check_errors(previous)
            earlier = previous.save()
            self._sampler.remove(previous)
        request = self.requests[request_id] = WorkerRequest(self._shared, vllm_params, earlier)
        return request

    def _close(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self.prefills.pop(request_id, None)
            if request := self.requests.pop(request_id, None):
                self._sampler.remove(request)

    def draw(self, logits: torch.Tensor, requests: Sequence[WorkerRequest | None]) -> Draw:
        """A token for each row. A row with no request is part-way through its prefill, and its token is never used."""
        self._shared.reserve.release()
        ours = {row: request for row, request in enumerate(requests) if request and not request.vllm_draws}
        jobs = {row: JobRow(row, each.ticket, each.length or 0) for row, each in ours.items() if each.ticket}
        running = {row: each for row, each in ours.items() if not (each.error or each.is_stopped or row in jobs)}
        step, rows = self._step(logits, running) if running else (None, [])
        for request in ours.values():
            request.length = (request.length or 0) + 1
        tokens = logits.new_full((len(logits),), -1, dtype=torch.int64) if step is None else step.token_ids
        if step is not None and len(running) < len(logits):
            tokens = tokens.new_full((len(logits),), -1).index_copy_(0, to_device(rows, logits), tokens)
        if jobs:
            chosen = self._shared.search_jobs.choose(logits, list(jobs.values()))
            tokens.index_copy_(0, to_device(list(jobs), logits), to_device(chosen, logits))
        if not tokens.is_cpu or tokens.min() < 0:
            endings = to_device([request.eos if request else 0 for request in requests], logits)
            tokens = torch.where(tokens < 0, endings, tokens)
            if step is not None:
                self._check_when_done(step, running.values())
        self._shared.ranks.follow_first(tokens)
        if watched := {row: request for row, request in running.items() if request.is_watched}:
            drawn = tokens.tolist()
            for row, request in watched.items():
                request.output.append(drawn[row])
                request.is_stopped = request.has_stopped(request.output)
            self._sampler.flush()  # so that the step's records are stored before its tokens reach a client
        for index in step.row_stops if step else ():
            running[rows[index]].is_stopped = True
        return Draw(tokens, rows, step)

    def _step(self, logits: torch.Tensor, requests: dict[int, WorkerRequest]) -> tuple[Step | None, list[int]]:
        """The step, and the row that each of its tokens is for."""
        sampler = self._sampler
        try:
            with rows_together(logits, list(requests), sampler.vocabulary.size, sampler.max_rows_at_once) as together:
                given, rows = together
                return sampler.step(given, map(requests.__getitem__, rows)), rows
        except Exception as error:
            # Lack of memory ends the engine, as in vLLM's own sampler: EOS for a whole batch would pass for its
            # replies. Other ranks go on, since their tokens are not used and the first rank would wait for them.
            if isinstance(error, torch.OutOfMemoryError) and self._shared.ranks.is_first:
                raise
            cause = describe(error)
            for request in requests.values():
                request.fail(cause)
            return None, []

    def _check_when_done(self, step: Step, requests: Collection[WorkerRequest]) -> None:
        """A failed row draws -1 from then on, so the host can learn of it late and need not wait."""
        if step.token_ids.is_cuda:
            end = torch.cuda.current_stream(step.token_ids.device).record_event()
            self._unchecked.append(_Unchecked(step, requests, end))
        else:
            _fail_requests(step)

    def _check_errors(self, needed: WorkerRequest | None = None) -> None:
        """Read those of the steps that the device has finished, and of any with a row of the `needed` request."""
        steps = self._unchecked
        while steps and (steps[0].end.query() or (needed and any(needed in each.requests for each in steps))):
            _fail_requests(steps.popleft().step)


def _fail_requests(step: Step) -> None:
    for request, cause in step.errors.items():
        request.fail(cause)  # type: ignore[attr-defined]


def logprob_columns(draw: Draw) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Token ids and logprobs, the chosen token's first, and its rank. Rows that did not ask hold harmless values."""
    width = 0 if draw.step is None else draw.step.top_token_ids.shape[1]
    ids = draw.tokens.new_full((len(draw.tokens), 1 + width), -1)
    values = torch.full_like(ids, -math.inf, dtype=torch.float32)
    ids[:, 0], values[:, 0], ranks = draw.tokens, 0.0, torch.ones_like(draw.tokens)
    if (step := draw.step) is not None:
        rows = to_device(draw.rows, ids)
        ids[rows, 1:], values[rows, 1:] = step.top_token_ids, step.top_logprobs.float()
        values[rows, 0], ranks[rows] = step.logprobs.nan_to_num(0.0).float(), step.ranks.nan_to_num(1.0).long()
    return torch.where(ids < 0, _lowest_unlisted(ids), ids).int(), values, ranks


def _lowest_unlisted(ids: torch.Tensor) -> torch.Tensor:
    """The lowest id that each row lacks. vLLM decodes padding too, and it would overwrite a listed token's entry."""
    width = ids.shape[1]
    seen = ids.new_zeros((len(ids), width + 2)).scatter_(1, ids.clamp(-1, width) + 1, 1)
    return seen[:, 1:].argmin(1, keepdim=True)
