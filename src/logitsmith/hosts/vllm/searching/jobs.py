"""The worker's side of a search: it holds the jobs, and chooses the token of each row that has a job's ticket."""

import dataclasses
import json
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from logitsmith.contracts import TokenDetail
from logitsmith.hosts.common.rows import select_rows
from logitsmith.hosts.vllm.searching.messages import Order, Report, end_token, packed
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.sampler import Sampler, Snapshot
from logitsmith.search import Token
from logitsmith.search.sampling import best_next_tokens, drawn_tokens, with_details
from logitsmith.text.stops import StopChecker


class JobRow(NamedTuple):
    row: int
    ticket: str
    position: int  # how many tokens vLLM has taken for the request


class _Job:
    """Its own id in the sampler, where it is from its first row until it is done."""

    def __init__(self, sampler: Sampler, order: Order, earlier: Snapshot) -> None:
        self._sampler, self.order, self.snapshot = sampler, order, earlier
        self.details: list[TokenDetail] = []  # of the tokens that it has drawn
        self.handed_ids: list[int] = []
        self.candidates: list[Token] = []
        self.stop_reason: str | None = None  # a processor's
        self.error: str | InvalidRequest | None = None
        self.has_stopped = self.is_done = False

    def move_to(self, position: int) -> None:
        """Get ready to draw at this position. vLLM asks again if it threw the row away, as in a chunked prefill."""
        if position == len(self.handed_ids) and (self.is_done or self in self._sampler):
            return
        self.leave()
        del self.details[position:], self.handed_ids[position:]
        self.stop_reason, self.error, self.has_stopped, self.is_done = None, None, False, False
        output = array("i", [*self.order.output_ids, *(detail.token_id for detail in self.details)])
        self._sampler.restore(self, dataclasses.replace(self.snapshot, output_ids=output), seed=self.order.seed)
        self._stops = StopChecker(self.snapshot.params, self._sampler.vocabulary, output)

    def take(self, detail: TokenDetail, stop_reason: str | None) -> None:
        self.details.append(detail)
        self._stops.push(detail.token_id)
        self.stop_reason, self.has_stopped = stop_reason, self._stops.has_stopped or stop_reason is not None
        self.is_done = self.has_stopped or self._stops.length == self.order.length

    def fail(self, cause: str | InvalidRequest) -> None:
        self.error, self.is_done = cause, True

    def hand_over(self, end: int) -> int:
        """The token for vLLM. The job's last token is never read by the model, so `end` can stand in its place."""
        self.handed_ids.append(end if self.is_done else self.details[-1].token_id)
        if self.handed_ids[-1] == end:  # also if it was drawn: vLLM keeps nothing after it
            self.is_done = True
            self.leave()
        return self.handed_ids[-1]

    def leave(self) -> None:
        if self in self._sampler:
            self.snapshot = self._sampler.snapshot(self)
            self._sampler.remove(self)

    def report(self) -> Report:
        self.leave()
        tokens = drawn_tokens(self.snapshot, self.details) if self.details else self.candidates
        error, is_refusal = str(self.error) if self.error else None, isinstance(self.error, InvalidRequest)
        return Report([*map(packed, tokens)], self.handed_ids, self.has_stopped, self.stop_reason, error, is_refusal)


class SearchJobs:
    """It serves one call of `search` at a time, and holds nothing between calls."""

    def __init__(self, sampler: Sampler, describe: Callable[[Exception], str]) -> None:
        self._sampler, self._describe = sampler, describe
        self._end = end_token(sampler.vocabulary.size)
        self._starts: list[Snapshot] = []  # each prompt's sequence, before it has an output
        self._jobs: dict[str, _Job] = {}  # by ticket
        self._states: dict[str, Snapshot] = {}  # what finished jobs have left for later ones, by ticket

    def __len__(self) -> int:
        return len(self._starts) + len(self._jobs) + len(self._states)

    def answer(self, message: bytes) -> bytes:
        """Run one of the four calls below."""
        if not isinstance(message, bytes):
            raise TypeError("only logitsmith.hosts.vllm.search can call this")
        name, *arguments = json.loads(message)
        calls: dict[str, Any] = {"open": self._open, "submit": self._submit, "collect": self._collect}
        with torch.inference_mode():  # as in vLLM's steps
            return json.dumps((calls | {"close": self._close})[name](*arguments)).encode()

    def _open(self, requests: list[tuple[list[int], str]]) -> tuple[int, str, str | None] | None:
        """Take each prompt with its parameters. Returns the first refusal, after its prompt's position."""
        self._close()
        parsed: dict[str, SamplingParams] = {}  # so that equal parameters share a plan and a grammar
        for position, (prompt, text) in enumerate(requests):
            try:
                if text not in parsed:
                    parsed[text] = SamplingParams.model_validate_json(text)
                self._sampler.add(self, parsed[text], prompt_ids=prompt)
            except InvalidRequest as error:
                return position, str(error), error.field
            self._starts.append(self._sampler.snapshot(self))  # a first job's seed replaces its whole random stream
            self._sampler.remove(self)
        return None

    def _submit(self, orders: list[list[Any]], kept: list[str]) -> None:
        """Take a round of jobs, and forget every state but those `kept`."""
        self._states = {ticket: self._states[ticket] for ticket in kept}
        for order in map(Order._make, orders):
            earlier = self._states[order.earlier] if order.earlier else self._starts[order.search]
            self._jobs[order.ticket] = _Job(self._sampler, order, earlier)

    def _collect(self) -> list[Report]:
        reports = [job.report() for job in self._jobs.values()]
        self._states |= {ticket: job.snapshot for ticket, job in self._jobs.items()}
        self._jobs = {}
        return reports

    def _close(self) -> None:
        for request_id in (self, *self._jobs.values()):
            self._sampler.remove(request_id)
        self._starts, self._jobs, self._states = [], {}, {}

    def choose(self, logits: torch.Tensor, rows: Sequence[JobRow]) -> list[int]:
        """The token that vLLM must take in each row. It never raises, since that would end the engine."""
        jobs = {each.row: self._jobs[each.ticket] for each in rows if each.ticket in self._jobs}
        for row, _, position in rows:
            try:
                if row in jobs:
                    jobs[row].move_to(position)
            except Exception as error:
                jobs[row].fail(self._describe(error))
        for run, expands in ((self._draw, False), (self._expand, True)):
            chosen = [(row, job) for row, job in jobs.items() if not job.is_done and bool(job.order.best) == expands]
            for start in range(0, len(chosen), self._sampler.max_rows_at_once):
                group = dict(chosen[start : start + self._sampler.max_rows_at_once])
                try:
                    run(select_rows(logits, list(group), self._sampler.vocabulary.size), list(group.values()))
                except Exception as error:
                    cause = self._describe(error)
                    for job in group.values():
                        job.fail(cause)
        return [jobs[each.row].hand_over(self._end) if each.row in jobs else self._end for each in rows]

    def _draw(self, logits: torch.Tensor, jobs: list[_Job]) -> None:
        step = self._sampler.step(logits, jobs)
        errors, stops = step.row_errors, step.row_stops
        for row, job in enumerate(jobs):
            if row in errors:
                job.fail(errors[row])
            else:
                job.take(step.detail(row), stops.get(row))

    def _expand(self, logits: torch.Tensor, jobs: list[_Job]) -> None:
        answers = best_next_tokens(self._sampler, logits, jobs, [job.order.best for job in jobs])
        for row, job, answer in zip(logits, jobs, answers, strict=True):
            job.candidates, job.is_done = [], True
            if not isinstance(answer, list):
                job.fail(answer)
            else:
                job.candidates = with_details(self._sampler, row, answer, job.snapshot.params)
