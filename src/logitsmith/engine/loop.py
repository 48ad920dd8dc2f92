"""The step loop: schedule, run the model, sample, finish."""

import concurrent.futures
import functools
import itertools
import logging
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from logitsmith.engine.generation import Generation, PromptDetails
from logitsmith.engine.model.attention import PackedBatch
from logitsmith.engine.model.loading import Model
from logitsmith.engine.pending_finishes import PendingFinishes
from logitsmith.engine.prompts import Prompt, PromptEncoder
from logitsmith.engine.results import Delta, FinishReason, Request
from logitsmith.engine.scheduler import Chunk, Scheduler
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.sampler import Sampler
from logitsmith.text.stops import StopChecker

IDLE_WAIT_SECONDS = 0.005  # how long a step with nothing to run waits for a preparation or for telemetry
ADMISSION_SECONDS = 0.02  # of CPU time in one step, to start the sequences of groups; one always starts
_SCORED_LOGITS = 2**18  # that one step may always score for `prompt_logprobs`
_WEIGHTS_PER_LOGIT = 1000  # scoring one logit takes about as long as passing a token through this many weights


@dataclass(frozen=True, slots=True)
class Counts:
    """The engine's load, in choices, and its totals since it started."""

    running: int
    waiting: int  # queued, preempted or being prepared
    cache_usage: float  # from 0 to 1
    prompt_tokens: int
    generated_tokens: int
    preemptions: int


class Engine:
    """Continuous batching, one `step` at a time.

    `request` and `counts` may be called on any thread; everything else belongs to one thread at a time. A fault in
    a request ends that request alone. If `step` itself raises (an interrupt, no memory), call `reset`.
    """

    def __init__(self, model: Model, sampler: Sampler, scheduler: Scheduler, context: int) -> None:
        self.model = model
        self.sampler = sampler
        self.context = context
        self._scheduler = scheduler
        self._prompts = PromptEncoder(sampler.vocabulary, context)
        self._scored_tokens = _scored_tokens(model, scheduler.prefill_tokens)
        self._new_ids = itertools.count()
        self._live: dict[Hashable, dict[int, Generation]] = {}  # each request's unfinished choices
        self._preparing: dict[Hashable, Request] = {}
        self._pending_finishes = PendingFinishes()
        self._prompt_tokens = self._generated_tokens = self._preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self._live or self._pending_finishes)

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        request_id: Hashable = None,
        group: Hashable = None,
        ready: concurrent.futures.Future[Any] | None = None,
    ) -> Request:
        """Check and tokenise a request and start its slow preparation, or raise `InvalidRequest`.

        Requests that have the same `params`, and are aborted together, may share the first one's `ready`.
        """
        if not isinstance(params, SamplingParams):
            raise refusal("params", params, "must be SamplingParams")
        prompt_ids, output_ids = self._prompts.encode(prompt)
        params = self._prompts.params_for(prompt, params)
        room = self.context - len(prompt_ids)
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        if len(output_ids) + (params.max_tokens != 0) > room:
            length = len(prompt_ids) + len(output_ids)
            message = f"prompt: {length:,} tokens leave no room for output in the context of {self.context:,}"
            raise InvalidRequest(message, "prompt")
        if self.sampler.telemetry is None and "req_id" in (params.extra_args or ()):
            _warn_of_no_sink()
        request_id = next(self._new_ids) if request_id is None else request_id
        ready = ready or self.sampler.prepare(params)
        StopChecker(params, self.sampler.vocabulary)  # builds the tables that all choices share, off the step loop
        return Request(request_id, prompt_ids, output_ids, params, max_tokens, ready, group)

    def submit(self, request: Request) -> None:
        if request.id in self._live:
            raise ValueError(f"request {request.id!r} is already in the engine")
        details: PromptDetails | None = None if request.params.prompt_logprobs is None else [None]
        self._live[request.id] = {
            index: Generation(request, index, self.sampler.vocabulary, details) for index in range(request.params.n)
        }
        self._preparing[request.id] = request
        self._prompt_tokens += len(request.prompt_ids)

    def abort(self, request_id: Hashable) -> list[Delta]:
        """End a request now, and return its choices' last deltas. An unknown or finished one gives none."""
        return self._pending_finishes.release(self._end_request(request_id, "abort"), {request_id})

    def step(self) -> list[Delta]:
        """Advance the batch by one pass of the model. A step that only prefills or waits returns nothing.

        The last delta of a logged choice comes from a later step, once its records are stored or their deadline passes.
        """
        if ready := self._pending_finishes.ready():  # they need not wait for the model as well
            return ready
        deltas = self._queue_prepared() + self._schedule()
        if chunks := self._scheduler.chunks(self._scored_tokens):
            deltas += self._run(chunks)
        elif self._preparing and not deltas:
            pending = [request.ready for request in self._preparing.values()]
            concurrent.futures.wait(pending, IDLE_WAIT_SECONDS, concurrent.futures.FIRST_COMPLETED)
        elif not deltas:
            self._pending_finishes.wait(IDLE_WAIT_SECONDS)
        return self._pending_finishes.without_held(deltas)

    def reset(self, error: str) -> list[Delta]:
        """Fail every request and free everything, whatever state an exception in `step` left behind."""
        deltas = [delta for request_id in list(self._live) for delta in self._end_request(request_id, "error", error)]
        self._scheduler.clear()
        return self._pending_finishes.release(deltas)

    def counts(self) -> Counts:
        scheduler = self._scheduler
        preparing = sum(request.params.n for request in list(self._preparing.values()))
        load = len(scheduler.running), scheduler.waiting + preparing, scheduler.cache.used / scheduler.cache.size
        return Counts(*load, self._prompt_tokens, self._generated_tokens, self._preemptions)

    def _queue_prepared(self) -> list[Delta]:
        deltas = []
        for request in [request for request in self._preparing.values() if request.ready.done()]:
            del self._preparing[request.id]
            deltas += self._queue(request)
        return deltas

    def _queue(self, request: Request) -> list[Delta]:
        if request.ready.cancelled():
            return self.abort(request.id)
        if error := request.ready.exception():
            return self._end_request(request.id, "error", error)
        generations = list(self._live[request.id].values())
        if (reason := generations[0].finish_reason) and not generations[0].unscored:  # nothing to ask of the model
            return self._end_request(request.id, reason)
        self._scheduler.enqueue(generations)
        return []

    def _schedule(self) -> list[Delta]:
        for generation in self._scheduler.make_room():
            generation.snapshot = self.sampler.snapshot(generation.key)
            self.sampler.remove(generation.key)
            self._preemptions += 1
        deltas, deadline = [], None
        for generation in self._scheduler.admit():
            deadline = deadline or time.thread_time() + ADMISSION_SECONDS
            deltas += self._start(generation)
            # Requests without a group have no others to be fair to, and their batches must not depend on a clock.
            if generation.request.group is not None and time.thread_time() > deadline:
                break
        return deltas

    def _start(self, generation: Generation) -> list[Delta]:
        request, snapshot, generation.snapshot = generation.request, generation.snapshot, None
        try:
            if snapshot is None:
                tokens = {"prompt_ids": request.prompt_ids, "output_ids": request.output_ids}
                self.sampler.add(generation.key, request.params, choice=generation.index, **tokens)
            else:
                self.sampler.restore(generation.key, snapshot)
        except InvalidRequest as error:
            return self._end_request(request.id, "error", error)
        return []

    def _run(self, chunks: list[Chunk]) -> list[Delta]:
        chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
        sampled, scored = _wanted_rows(chunks)
        rows = [*sampled.values(), *itertools.chain.from_iterable(scored.values())]
        logits = self.model.logits(PackedBatch(chunks, self._scheduler.cache), rows)
        to_sample, *to_score = logits.split_with_sizes([len(sampled), *map(len, scored.values())])
        self._scheduler.advance(chunks)
        deltas = [delta for pair in zip(scored, to_score, strict=True) for delta in self._score(*pair)]
        kept = {generation: row for row, generation in enumerate(sampled) if generation.key in self.sampler}
        if len(kept) < len(sampled):  # a prompt that could not be scored has ended its sequence
            to_sample = to_sample[list(kept.values())]
        return deltas + self._sample(list(kept), to_sample)

    def _score(self, generation: Generation, logits: torch.Tensor) -> list[Delta]:
        """Extend `prompt_details`. Returns the request's last deltas, if that fails or is all that it wanted."""
        details, request = generation.prompt_details, generation.request
        if details is None:  # an earlier choice has ended the request
            return []
        targets = request.prompt_ids[len(details) : len(details) + len(logits)]
        try:
            details += self.sampler.score(logits, targets, logprobs=request.params.prompt_logprobs or 0)
        except ValueError as error:
            return self._end_request(request.id, "error", f"prompt_logprobs: {error}")
        if (reason := generation.finish_reason) and not generation.unscored:
            return self._end_request(request.id, reason)
        return []

    def _sample(self, generations: list[Generation], logits: torch.Tensor) -> list[Delta]:
        if not generations:
            return []
        step = self.sampler.step(logits, [generation.key for generation in generations])
        errors, stops, deltas = step.errors, step.row_stops, []
        self._generated_tokens += len(generations) - len(errors)
        for row, generation in enumerate(generations):
            if generation.key in errors:
                delta = generation.end("error", errors[generation.key])
            else:
                delta = generation.append(step.detail(row), stops.get(row))
            deltas.append(self._emit(generation, delta))
        return deltas

    def _end_request(
        self, request_id: Hashable, reason: FinishReason, error: str | BaseException | None = None
    ) -> list[Delta]:
        if request := self._preparing.pop(request_id, None):
            request.ready.cancel()
        generations = list(self._live.get(request_id, {}).values())
        deltas = [self._emit(generation, generation.end(reason, error)) for generation in generations]
        self._live.pop(request_id, None)
        return deltas

    def _emit(self, generation: Generation, delta: Delta) -> Delta:
        """Every delta passes here, and a sequence's last one frees all that it held."""
        if delta.finish_reason:
            self._scheduler.remove(generation)
            receipt = self.sampler.finish_later(generation.key)
            del self._live[delta.request_id][delta.index]
            if not self._live[delta.request_id]:
                del self._live[delta.request_id]
            if receipt:
                self._pending_finishes.hold(delta, receipt)
        return delta


@functools.cache
def _warn_of_no_sink() -> None:
    logging.getLogger("logitsmith.telemetry").warning("a request has a req_id, but no telemetry sink is configured")


def _scored_tokens(model: Model, prefill_tokens: int) -> int:
    """How many prompt tokens a step may score: those that take about as long as the model's own full prefill."""
    config = model.config
    weights = 12 * config.num_hidden_layers * config.hidden_size**2  # the usual estimate for a transformer
    logits = max(_SCORED_LOGITS, prefill_tokens * weights // _WEIGHTS_PER_LOGIT)
    return max(int(logits // config.vocab_size), 1)


def _wanted_rows(chunks: list[Chunk]) -> tuple[dict[Generation, int], dict[Generation, range]]:
    """Which packed tokens need logits: a sequence's newest to sample from, and its prompt's to score."""
    sampled, scored, offset = {}, {}, 0
    reached: dict[Hashable, int] = {}  # how far this step's earlier chunks score each request's prompt
    for generation, start, end in chunks:
        if end == len(generation.token_ids) and not generation.finish_reason:
            sampled[generation] = offset + end - start - 1
        if unscored := generation.unscored:  # after a preemption, the start of the prompt is scored already
            first, last = reached.get(generation.request.id, unscored.start), min(end, unscored.stop)
            if first < last:
                scored[generation] = range(offset + first - start, offset + last - start)
                reached[generation.request.id] = last
        offset += end - start
    return sampled, scored
