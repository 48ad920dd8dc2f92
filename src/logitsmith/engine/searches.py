"""The engine's side of search: each job of a method runs as a sequence in the batch, like any other."""

import contextlib
import dataclasses
import itertools
import random
from array import array
from collections.abc import Hashable

import torch

from logitsmith.contracts import TokenDetail, Vocabulary
from logitsmith.engine.blocks.tree import Block
from logitsmith.engine.generation import Generation, PromptDetails
from logitsmith.engine.model.cache import BLOCK
from logitsmith.engine.results import Delta, FinishReason, Request
from logitsmith.engine.scheduler import Scheduler
from logitsmith.params import InvalidRequest
from logitsmith.sampler import Sampler, Snapshot, is_dead_end
from logitsmith.search import Expand, Found, Job, Path, Sample, Search
from logitsmith.search.sampling import best_next_tokens, drawn_tokens, with_details

Fault = str | InvalidRequest


class Branch(Generation):
    """The sequence of one job. A path's `state` is the sampler's snapshot of the branch that made it."""

    wants_text = False

    def __init__(
        self, request: Request, index: int, vocabulary: Vocabulary, prompt_details: PromptDetails | None, job: Job
    ) -> None:
        super().__init__(request, index, vocabulary, prompt_details)
        self.job = job
        self.output_ids = request.output_ids + job.path.token_ids
        self.details: list[TokenDetail] = []  # of the tokens that it has drawn
        if isinstance(job, Sample):
            self.max_tokens = len(request.output_ids) + job.length

    @property
    def finish_reason(self) -> FinishReason | None:
        """A beam takes no token here. Its stop rules, which would decode its whole output, are left to the method."""
        return None if isinstance(self.job, Expand) else super().finish_reason

    def _begin(self, sampler: Sampler) -> None:
        if self.job.path.state is None:
            super()._begin(sampler)
        else:
            sampler.restore(self.key, self.job.path.state)
            sampler.sync(self.key, self.output_ids)
        if isinstance(self.job, Sample):
            sampler.rewind(self.key, 0, seed=self.job.seed)

    def append(self, detail: TokenDetail, processor_stop: str | None = None) -> Delta:
        self.details.append(detail)
        self.count_token()
        return super().append(detail, processor_stop)

    def count_token(self) -> None:
        progress = self.request.progress
        progress.search_tokens += 1
        length = len(self.token_ids) + 1 - len(self.request.prompt_ids)
        progress.search_length = max(progress.search_length, length)


class _Running:
    def __init__(self, request: Request, search: Search, prompt_details: PromptDetails | None) -> None:
        self.request, self.search, self.prompt_details = request, search, prompt_details
        self.indices = itertools.count(request.params.n)  # the lower ones are the choices'
        self.branches: dict[int, Branch] = {}  # by index, those of this round that have yet to answer
        self.answers: dict[int, Path] = {}
        self.prompt_ids: array[int] | None = None  # one copy for all its snapshots
        # The last blocks of the beams of this round, and of the one before.
        self.tails: set[Block] = set()
        self.older_tails: set[Block] = set()


class Searches:
    """The searches that are under way. A fault is returned to the engine, which ends the request."""

    def __init__(self, sampler: Sampler, scheduler: Scheduler, seed: int | None) -> None:
        self._sampler, self._scheduler = sampler, scheduler
        self._seeds = random.SystemRandom() if seed in (None, -1) else random.Random(f"search {seed}")
        self._running: dict[Hashable, _Running] = {}
        self.found: dict[Hashable, list[Found]] = {}  # the choices of searches that are over, until `remove`

    def start(self, request: Request, prompt_details: PromptDetails | None) -> None:
        seed = self._seeds.getrandbits(63)
        search = Search(request.params, self._sampler.vocabulary, request.output_ids, request.max_tokens, seed)
        running = self._running[request.id] = _Running(request, search, prompt_details)
        self._queue_round(running, first=False)

    def remove(self, request_id: Hashable) -> None:
        self.found.pop(request_id, None)
        if running := self._running.pop(request_id, None):
            for branch in running.branches.values():
                self._free(branch)

    def sampled(self, branch: Branch, last: Delta) -> Fault | None:
        """Take the last delta of a branch that has drawn its tokens."""
        if last.error and not is_dead_end(last.error):
            return last.error
        snapshot = self._snapshot(branch)
        tokens = (*branch.job.path.tokens, *drawn_tokens(snapshot, branch.details))
        self._answer(branch, Path(tokens, snapshot, last.finish_reason == "stop", branch.processor_stop, last.error))
        return None

    def expand(self, branches: list[Branch], logits: torch.Tensor) -> dict[Hashable, Fault]:
        """Answer the beams that these rows belong to. Returns the fault of each request that has one."""
        counts = [branch.job.best for branch in branches if isinstance(branch.job, Expand)]
        answers = best_next_tokens(self._sampler, logits, [branch.key for branch in branches], counts)
        faults: dict[Hashable, Fault] = {}
        for branch, row, answer in zip(branches, logits, answers, strict=True):
            if isinstance(answer, list):
                candidates = with_details(self._sampler, row, answer, branch.request.params)
                state = self._snapshot(branch)
                path = dataclasses.replace(branch.job.path, state=state, candidates=tuple(candidates))
            elif isinstance(answer, str) and is_dead_end(answer):
                path = dataclasses.replace(branch.job.path, dead_end=answer)
            else:
                faults[branch.request.id] = answer
                continue
            branch.count_token()
            self._running[branch.request.id].tails.update(branch.table.blocks[branch.table.length // BLOCK :])
            self._answer(branch, path)
        return faults

    def _snapshot(self, branch: Branch) -> Snapshot:
        snapshot, running = self._sampler.snapshot(branch.key), self._running[branch.request.id]
        running.prompt_ids = running.prompt_ids or snapshot.prompt_ids
        return dataclasses.replace(snapshot, prompt_ids=running.prompt_ids)

    def _answer(self, branch: Branch, path: Path) -> None:
        self._anchor(branch.request)
        self._free(branch)
        running = self._running[branch.request.id]
        running.answers[branch.index] = path
        del running.branches[branch.index]
        if running.branches:
            return
        # Every step leaves a begun block of each beam that is dropped. Kept, they would push all else out of the cache.
        dropped = running.older_tails - running.tails
        self._scheduler.blocks.forget(block for block in dropped if len(block.token_ids) < BLOCK)
        running.older_tails, running.tails = running.tails, set()
        running.search.answer([running.answers[index] for index in sorted(running.answers)])
        if running.search.jobs:
            self._queue_round(running, first=True)
        else:
            self.found[branch.request.id] = self._running.pop(branch.request.id).search.found

    def _anchor(self, request: Request) -> None:
        """Keep one of the request's sequences in the sampler between rounds, as its first choice, which never runs.

        What they share lives only as long as one of them does, and a grammar's debt of time must not start afresh.
        """
        if (key := (request.id, 0)) not in self._sampler:
            with contextlib.suppress(InvalidRequest):  # then the next round's are refused too
                self._sampler.add(key, request.params, prompt_ids=request.prompt_ids, output_ids=request.output_ids)

    def _queue_round(self, running: _Running, *, first: bool) -> None:
        request, vocabulary = running.request, self._sampler.vocabulary
        branches = [
            Branch(request, next(running.indices), vocabulary, running.prompt_details, job)
            for job in running.search.jobs
        ]
        running.branches, running.answers = {branch.index: branch for branch in branches}, {}
        self._scheduler.enqueue(branches, first=first)

    def _free(self, branch: Branch) -> None:
        self._scheduler.remove(branch)
        self._sampler.remove(branch.key)
