"""The step loop: schedule, run the model, sample, finish."""

import concurrent.futures
import functools
import itertools
import logging
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from logitsmith.chat import ReplyFormat, Turn
from logitsmith.engine.generation import Generation, PromptDetails
from logitsmith.engine.model.loading import Model
from logitsmith.engine.pending_finishes import PendingFinishes
from logitsmith.engine.results import Delta, FinishReason, Request, abandon
from logitsmith.engine.runner import Pass, Runner
from logitsmith.engine.scheduler import Scheduler
from logitsmith.engine.searches import Branch, Searches
from logitsmith.params import InvalidRequest, SamplingParams
from logitsmith.params.errors import refusal
from logitsmith.params.sampling import sequence_count, with_real_limit, with_valid
from logitsmith.params.search import BestOf
from logitsmith.sampler import Sampler
from logitsmith.search import Expand, Found, longest_output, proposal
from logitsmith.text.calls import with_position
from logitsmith.text.prompts import Prompt, PromptEncoder, cache_salt_of, room_for_output
from logitsmith.text.stops import StopChecker

IDLE_WAIT_SECONDS = 0.005  # how long a step with nothing to run waits for a preparation or for telemetry
ADMISSION_SECONDS = 0.02  # of CPU time in one step, to start the sequences of groups; one always starts
DELIVERED_TOKENS = 2048  # after this many of what searches have found, a step hands over no further choice


@dataclass(frozen=True, slots=True)
class Counts:
    """The engine's load, in sequences, and its totals since it started."""

    running: int
    waiting: int  # queued, preempted or being prepared
    cache_usage: float  # from 0 to 1; what only the prefix cache keeps does not count
    prompt_tokens: int
    generated_tokens: int  # also those that a search has thrown away
    preemptions: int
    draft_tokens: int
    accepted_draft_tokens: int


class Engine:
    """Continuous batching, one `step` at a time.

    `request` and `counts` may be called on any thread; everything else belongs to one thread at a time. A fault in
    a request ends that request alone. If `step` itself raises (an interrupt, no memory), call `reset`.
    """

    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        scheduler: Scheduler,
        context: int,
        *,
        seed: int | None,
        speculation: bool,
        prefix_cache: bool,
        recommended: Mapping[str, Any],
    ) -> None:
        self.model = model
        self.sampler = sampler
        self.context = context
        self._scheduler = scheduler
        self._prompts = PromptEncoder(sampler.vocabulary, context)
        self._runner = Runner(model, sampler, scheduler, speculation=speculation)
        self._searches = Searches(sampler, scheduler, seed)
        self._prefix_cache = prefix_cache
        self._recommended = recommended
        self._new_ids = itertools.count()
        self._live: dict[Hashable, dict[int, Generation]] = {}  # each request's unfinished choices
        self._preparing: dict[Hashable, Request] = {}
        self._pending_finishes = PendingFinishes()
        self._prompt_tokens = self._generated_tokens = self._preemptions = self._drafts = self._accepted_drafts = 0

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
        reply_format: ReplyFormat | None = None,
    ) -> Request:
        """Check and tokenise a request and start its slow preparation, or raise `InvalidRequest`.

        Requests that have the same `params`, and are aborted together, may share the first one's `ready`. A caller that
        has tokenised a chat itself gives the `reply_format` of its `Turn`.
        """
        if not isinstance(params, SamplingParams):
            raise refusal("params", params, "must be SamplingParams")
        turn = Turn.of(prompt, params, self.sampler.vocabulary)
        prompt = turn.prompt if turn else prompt
        prompt_ids, output_ids = self._prompts.encode(prompt)
        if turn:
            params, reply_format = turn.reply_to(prompt_ids)
        params = self.params_for(prompt, params)
        room = room_for_output(self.context, prompt_ids, output_ids, params)
        max_tokens = longest_output(params, room)
        params = with_real_limit(params, max_tokens)
        if self.sampler.telemetry is None and "req_id" in (params.extra_args or ()):
            _warn_of_no_sink()
        salt = cache_salt_of(prompt)
        scope = salt if self._prefix_cache else object()  # a request's own sequences always share their tokens
        request_id = next(self._new_ids) if request_id is None else request_id
        ready = ready or self.sampler.prepare(params)
        StopChecker(params, self.sampler.vocabulary)  # builds the tables that all choices share, off the step loop
        details: dict[str, Any] = {"cache_scope": scope, "reply_format": reply_format}
        return Request(request_id, prompt_ids, output_ids, params, max_tokens, ready, group, **details)

    def params_for(self, prompt: Prompt, params: SamplingParams) -> SamplingParams:
        """The parameters that a request runs with. Given its own result, this returns that same object."""
        unset = {name: value for name, value in self._recommended.items() if name not in params.model_fields_set}
        # The other searches promise a distribution, which a temperature or a cut that nobody asked for would change.
        if unset and isinstance(params.search, BestOf | None):
            params = with_valid(params, **unset)
        return proposal(self._prompts.params_for(prompt, params))

    def requests(self, batch: Sequence[tuple[Prompt, SamplingParams]]) -> list[Request]:
        """A `request` for each prompt and its parameters, or none if one of them is refused."""
        requests: list[Request] = []
        try:
            for prompt, params in batch:
                requests.append(self.request(prompt, params))
        except InvalidRequest as error:
            abandon(requests)
            raise with_position(error, len(requests), len(batch)) from None
        return requests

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
        if ran := self._runner.run():
            deltas += self._score(ran) + self._expand(ran) + self._sample(ran)
        deltas += self._deliver_found()
        if not ran and not deltas:
            self._wait()
        return self._pending_finishes.without_held(deltas)

    def reset(self, error: str) -> list[Delta]:
        """Fail every request and free everything, whatever state an exception in `step` left behind."""
        self._scheduler.clear()  # first, so that ending the requests does not depend on the state of its blocks
        deltas = [delta for request_id in list(self._live) for delta in self._end_request(request_id, "error", error)]
        return self._pending_finishes.release(deltas)

    def counts(self) -> Counts:
        scheduler = self._scheduler
        preparing = sum(sequence_count(request.params) for request in list(self._preparing.values()))
        load = len(scheduler.running), scheduler.waiting + preparing, scheduler.blocks.usage
        tokens = self._prompt_tokens, self._generated_tokens
        return Counts(*load, *tokens, self._preemptions, self._drafts, self._accepted_drafts)

    def _wait(self) -> None:
        if pending := [request.ready for request in self._preparing.values()]:
            concurrent.futures.wait(pending, IDLE_WAIT_SECONDS, concurrent.futures.FIRST_COMPLETED)
        else:
            self._pending_finishes.wait(IDLE_WAIT_SECONDS)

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
        if request.params.search and not reason:
            self._searches.start(request, generations[0].prompt_details)
        else:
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
        try:
            generation.start(self.sampler)
        except InvalidRequest as error:
            return self._end_request(generation.request.id, "error", error)
        return []

    def _score(self, ran: Pass) -> list[Delta]:
        """Extend `prompt_details`. Returns the last deltas of a request if that fails or is all that it wanted."""
        deltas = []
        for generation, rows in ran.scored.items():
            details, request = generation.prompt_details, generation.request
            assert details is not None
            logits = ran.logits[rows.start : rows.stop]
            targets = request.prompt_ids[len(details) : len(details) + len(rows)]
            try:
                details += self.sampler.score(logits, targets, logprobs=request.params.prompt_logprobs or 0)
            except ValueError as error:
                deltas += self._end_request(request.id, "error", f"prompt_logprobs: {error}")
                continue
            if (reason := generation.finish_reason) and not generation.unscored:
                deltas += self._end_request(request.id, reason)
        return deltas

    def _expand(self, ran: Pass) -> list[Delta]:
        """Beams draw no token. Returns the last deltas of the requests that have failed."""
        branches = [each for each in ran.sampled if isinstance(each, Branch) and each.key in self.sampler]
        if not (beams := [branch for branch in branches if isinstance(branch.job, Expand)]):
            return []
        self._generated_tokens += len(beams)
        faults = self._searches.expand(beams, ran.rows_of(beams))
        return [delta for request_id in faults for delta in self._end_request(request_id, "error", faults[request_id])]

    def _sample(self, ran: Pass) -> list[Delta]:
        # Beams have left the sampler by now, and so has a request whose prompt could not be scored.
        if not (generations := [generation for generation in ran.sampled if generation.key in self.sampler]):
            return []
        drafts = {generation.key: own for generation, own in ran.drafts.items()}
        verified = self.sampler.verify(ran.rows_of(generations), [each.key for each in generations], drafts)
        deltas = []
        for generation, details in zip(generations, verified.details, strict=True):
            if generation.key not in self.sampler:  # another branch's fault has ended the search
                continue
            own = generation.extend(details, verified.stopped.get(generation.key), verified.errors.get(generation.key))
            self._generated_tokens += len(details)
            if generation.key in drafts and generation in ran.readers:
                self._keep_drafts(generation, len(drafts[generation.key]), max(len(details) - 1, 0))
            if not isinstance(generation, Branch):
                deltas += [self._emit(generation, delta) for delta in own]
            elif own[-1].finish_reason and (fault := self._searches.sampled(generation, own[-1])):
                deltas += self._end_request(generation.request.id, "error", fault)
        return deltas

    def _keep_drafts(self, generation: Generation, offered: int, accepted: int) -> None:
        self._drafts += offered
        self._accepted_drafts += accepted
        self._scheduler.advance(generation, generation.table.length + accepted)

    def _deliver_found(self) -> list[Delta]:
        """The choices of the searches that are over, with one delta for each token as from any other request."""
        deltas: list[Delta] = []
        for request_id, found in list(self._searches.found.items()):
            for generation in list(self._live[request_id].values()):
                if len(deltas) >= DELIVERED_TOKENS:
                    return deltas
                deltas += [self._emit(generation, delta) for delta in _replay(generation, found[generation.index])]
        return deltas

    def _end_request(
        self, request_id: Hashable, reason: FinishReason, error: str | BaseException | None = None
    ) -> list[Delta]:
        if request := self._preparing.pop(request_id, None):
            request.ready.cancel()
        self._searches.remove(request_id)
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
                self._close(generation.request)
            if receipt:
                self._pending_finishes.hold(delta, receipt)
        return delta

    def _close(self, request: Request) -> None:
        del self._live[request.id]
        self._searches.remove(request.id)
        if not self._prefix_cache:
            self._scheduler.blocks.forget_scope(request.cache_scope)


@functools.cache
def _warn_of_no_sink() -> None:
    logging.getLogger("logitsmith.telemetry").warning("a request has a req_id, but no telemetry sink is configured")


def _replay(generation: Generation, found: Found) -> list[Delta]:
    deltas = generation.extend(found.path.details, found.path.stop_reason, found.path.dead_end)
    deltas[-1].score = found.score
    return deltas
