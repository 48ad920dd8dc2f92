"""Who runs in each step, and when a request ends. It is short of room, so that prompts are read in chunks."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

from tests.hosts.fake_vllm import stages
from tests.hosts.fake_vllm.api import MAX_NUM_SEQS, SamplingParams

TOKENS_PER_STEP = 24


@dataclass(eq=False)
class Request:
    id: str
    params: SamplingParams
    prompt: list[int]
    preempt_at: list[int]  # the lengths of output at which it has yet to be preempted
    token_ids: list[int] = field(default_factory=list)  # the output, with any token that is still on its way
    logprobs: list[dict[int, float]] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    computed: int = 0  # how many tokens the model has read
    preemptions: int = 0

    @property
    def all_ids(self):
        return self.prompt + self.token_ids

    def row(self, drafts=()):
        return stages.Row(self.params, self.prompt, [*self.token_ids, *drafts])

    def take(self, output, row):
        """Add the token that a sampler gave in this row."""
        self.token_ids.append(int(output.sampled_token_ids[row, 0]))
        if stages.wants_logprobs(self.params):
            ids, values, rank = (each[row].tolist() for each in output.logprobs_tensors)
            self.logprobs.append(dict(list(zip(ids, values, strict=True))[: 1 + stages.listed_count(self.params)]))
            self.ranks.append(rank)


class SchedulerOutput(NamedTuple):
    ends: dict[Request, int]  # each request that runs, and how far the model reads it
    finished_req_ids: set[str]
    preempted_req_ids: set[str]
    scheduled_new_reqs: list  # on the V2 runner, a preempted request comes back as a new one


class Scheduler:
    def __init__(self, worker, tokenizer, is_async):
        self._worker, self._tokenizer, self._is_async = worker, tokenizer, is_async
        self._running, self._waiting, self._finished = [], [], set()

    def run(self, requests):
        """Under async scheduling a token is looked at one step late, so a request runs a step past its stop."""
        self._waiting += requests
        while self._running or self._waiting:
            before = {request: len(request.token_ids) for request in requests}
            step = self._schedule()
            self._worker.execute_model(step)
            for request, end in step.ends.items():
                request.computed = len(request.all_ids) - 1 if len(request.token_ids) > before[request] else end
            for request in [*self._running, *self._waiting]:
                self._check_stop(request, before[request] if self._is_async else len(request.token_ids))
        self._worker.execute_model(self._schedule())  # with no rows, to tell the worker of the last to finish

    def _schedule(self):
        preempted = [request for request in self._running if self._is_due_for_preemption(request)]
        for request in preempted:
            self._preempt(request)
        ends, budget = {}, TOKENS_PER_STEP
        for request in self._running + ([] if preempted else self._waiting[: MAX_NUM_SEQS - len(self._running)]):
            if budget and len(request.token_ids) < request.params.max_tokens:
                ends[request] = min(len(request.all_ids), request.computed + budget)
                budget -= ends[request] - request.computed
        admitted = [request for request in ends if request in self._waiting]
        self._running += admitted
        self._waiting = [request for request in self._waiting if request not in ends]
        finished, self._finished = self._finished, set()
        new = [SimpleNamespace(req_id=request.id, prefill_token_ids=request.all_ids) for request in admitted]
        return SchedulerOutput(ends, finished, {request.id for request in preempted}, new)

    def _is_due_for_preemption(self, request):
        return request.preempt_at and request.preempt_at[0] <= len(request.token_ids) < request.params.max_tokens

    def _preempt(self, request):
        """It goes to the back of the queue, as under priority scheduling, so others may take its row or slot."""
        self._running.remove(request)
        self._waiting.append(request)
        del request.preempt_at[0]
        request.computed = 0
        request.preemptions += 1

    def _check_stop(self, request, known):
        for length in range(1, known + 1):
            if reason := self._finish_reason(request.params, request.token_ids[:length]):
                del request.token_ids[length:], request.logprobs[length:], request.ranks[length:]
                request.finish_reason = reason
                (self._running if request in self._running else self._waiting).remove(request)
                self._finished.add(request.id)
                return

    def _finish_reason(self, params, output):
        """Stop strings are looked for in the text alone, which by default has no special tokens."""
        if output[-1] in (params.eos_token_id, *params.stop_token_ids):
            return "stop"
        if params.stop and len(output) > params.min_tokens:
            texts = self._tokenizer.batch_decode([output[:-1], output], skip_special_tokens=params.skip_special_tokens)
            if any(texts[1].rfind(stop) > texts[0].rfind(stop) for stop in params.stop):
                return "stop"
        return "length" if len(output) == params.max_tokens else None
